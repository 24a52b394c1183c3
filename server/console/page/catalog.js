// What the database holds, as the console needs it.

import { ask } from "./api.js";
import { quoted } from "./sql.js";

const MAX_TABLES = 12;
const MAX_SHAPES = 20_000;
const COLUMNS = `SELECT table_name::text, column_name::text, udt_name::text FROM information_schema.columns
  WHERE table_schema = 'public' AND table_name::text IN (SELECT tablename::text FROM pg_tables) ORDER BY 1, ordinal_position`;

export const catalog = { streams: [], queries: [], region: null, shapes: [] };
let tablesRead = "";

/** Reads the catalog again, and says whether the base map's shapes have changed. */
export async function readCatalog() {
  const [streams, columns, queries, regions] = await Promise.all([
    ask("SELECT name, time_column, location_column, keywords_column FROM star.streams ORDER BY 1"),
    ask(COLUMNS),
    ask("SELECT name, definition FROM star.queries WHERE name NOT LIKE 'sync\\_%' ORDER BY 1 LIMIT 8"),
    ask("SELECT geom FROM star.regions WHERE name = 'r'"),
  ]);
  const relations = Map.groupBy(columns.map(([relation, name, type]) => ({ relation, name, type })), (column) => column.relation);
  catalog.streams = streams.map(([name, time, location, keywords]) => ({ name, time, location, keywords, columns: relations.get(name) ?? [] }));
  catalog.queries = queries;
  catalog.region = regions[0]?.[0];
  streams.forEach(([name]) => relations.delete(name));
  const selects = [...relations].flatMap(([table, own]) => {
    const shape = own.find(({ type }) => type.startsWith("geo"));
    const texts = own.filter(({ type }) => ["text", "varchar"].includes(type));
    const label = texts.find(({ name }) => name === "name") ?? texts.find(({ name }) => name.includes("name"));
    if (!shape) return [];
    return `SELECT ${quoted(shape.name)}, ${label ? quoted(label.name) : "NULL::text"} FROM ${quoted(table)}
      WHERE ${quoted(shape.name)} IS NOT NULL LIMIT ${MAX_SHAPES}`;
  });
  if (selects.join() === tablesRead) return false;
  const rows = await Promise.all(selects.slice(0, MAX_TABLES).map(ask));
  catalog.shapes = rows.flat().map(([geometry, name]) => ({ type: "Feature", geometry, properties: { name } }));
  tablesRead = selects.join();
  return true;
}
