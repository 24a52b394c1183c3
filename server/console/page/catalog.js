// What the database holds, as the console needs it.

import { ask } from "./api.js";
import { quoted } from "./sql.js";

const MAX_TABLES = 12;
const MAX_SHAPES = 20_000;
/** A result can name shapes by this many of their table's text columns, with values up to this length. */
const MAX_NAME_COLUMNS = 32;
const MAX_NAME_LENGTH = 200;
const COLUMNS = `SELECT table_name::text, column_name::text, udt_name::text FROM information_schema.columns
  WHERE table_schema = 'public' AND table_name::text IN (SELECT tablename::text FROM pg_tables) ORDER BY 1, ordinal_position`;

/** `namings` has, for each text column of the base map's tables, its `column` name and its `shapes` by value. */
export const catalog = { streams: [], queries: [], region: null, shapes: [], namings: [] };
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
  const tables = [...relations].flatMap(([table, own]) => {
    const shape = own.find(({ type }) => type.startsWith("geo"));
    const texts = own.filter(({ type }) => ["text", "varchar"].includes(type)).map(({ name }) => name).slice(0, MAX_NAME_COLUMNS);
    if (!shape) return [];
    const selected = [quoted(shape.name), ...texts.map((name) => `left(${quoted(name)}, ${MAX_NAME_LENGTH})`)];
    return { texts, sql: `SELECT ${selected} FROM ${quoted(table)} WHERE ${quoted(shape.name)} IS NOT NULL LIMIT ${MAX_SHAPES}` };
  });
  if (JSON.stringify(tables) === tablesRead) return false;
  const read = await Promise.all(tables.slice(0, MAX_TABLES).map(async ({ texts, sql }) => ({ texts, rows: await ask(sql) })));
  catalog.shapes = read.flatMap(labelledShapes);
  catalog.namings = read.flatMap(({ texts, rows }) => texts.map((column, at) => ({ column, shapes: shapesByValue(rows, 1 + at) })));
  tablesRead = JSON.stringify(tables);
  return true;
}

function labelledShapes({ texts, rows }) {
  const label = texts.includes("name") ? texts.indexOf("name") : texts.findIndex((name) => name.includes("name"));
  return rows.map(([geometry, ...values]) => ({ type: "Feature", geometry, properties: { name: values[label] ?? null } }));
}

/** One geometry for each value of a column, made of all the shapes that have it. */
function shapesByValue(rows, at) {
  const groups = Map.groupBy(rows.filter((row) => row[at] !== null), (row) => row[at]);
  return new Map([...groups].map(([value, group]) => [value, collected(group.map(([geometry]) => geometry))]));
}

function collected(geometries) {
  if (geometries.length === 1) return geometries[0];
  const kinds = new Set(geometries.map(({ type }) => type.replace("Multi", "")));
  if (kinds.size > 1 || kinds.has("GeometryCollection")) return { type: "GeometryCollection", geometries };
  const parts = geometries.flatMap(({ type, coordinates }) => (type.startsWith("Multi") ? coordinates : [coordinates]));
  return { type: `Multi${[...kinds][0]}`, coordinates: parts };
}
