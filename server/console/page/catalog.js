// What the database holds, as the console needs it.

import { ask, queryNames } from "./api.js";
import { literal, name } from "./sql.js";

/** So many named queries have a button of their own. */
const SHOWN_QUERIES = 8;
const ID_NAME = /(^|_)(id|key|code|no|nr|vehicle|van|bus|taxi|cab|truck|car|ship|device|sensor|tracker|unit|asset|mmsi|icao(24)?|callsign|imei|plate|user|track)(id)?$/i;

export const TEXTS = ["text", "varchar"];
export const INTEGERS = ["int2", "int4", "int8"];
export const FRACTIONS = ["float4", "float8", "numeric"];

/** `relations` has the columns of each stream and table. `tables` are those tables that have shapes. */
export const catalog = { relations: new Map(), streams: [], tables: [], queries: [], region: null };

export const isIdName = (text) => ID_NAME.test(text);

/** The columns that may say whose a stream's row is, the likeliest first. */
export function keysOf(stream) {
  const isCandidate = (column) => [...TEXTS, ...INTEGERS, "uuid"].includes(column.type) && (column.name !== stream.keywords || isIdName(column.name));
  const rank = (text) => (!isIdName(text) ? 2 : /^id$|^(trip|route|stop|line|post|event)/i.test(text) ? 1 : 0);
  return stream.columns.filter(isCandidate).map((column) => column.name).sort((a, b) => rank(a) - rank(b));
}

/** `shape` writes the SQL for its shapes in longitude and latitude, after a prefix such as `z.`. `labels` may name its rows. */
function tableWithShapes(table, columns, projected) {
  const spatial = columns.find(({ type }) => type.startsWith("geo"));
  if (!spatial) return [];
  const isProjected = projected.some(([own, column]) => own === table && column === spatial.name);
  const shape = (prefix = "") => {
    const column = prefix + name(spatial.name);
    if (spatial.type === "geography") return `${column}::geometry`;
    return isProjected ? `ST_Transform(${column}, 4326)` : column;
  };
  const rank = (column) => (column.name === "name" ? 0 : !TEXTS.includes(column.type) ? 3 : column.name.includes("name") ? 1 : 2);
  const labels = columns.filter(({ type }) => [...TEXTS, ...INTEGERS].includes(type)).sort((a, b) => rank(a) - rank(b));
  return [{ name: table, spatial: spatial.name, shape, labels }];
}

/** The columns of the streams and tables, and which of them are projected. With a list of names, the server passes over its queries. */
async function readColumns() {
  const names = (await ask("SELECT tablename::text FROM pg_tables WHERE schemaname = 'public'")).map(([table]) => literal(table));
  if (!names.length) return [[], []];
  return Promise.all([
    ask(`SELECT table_name::text, column_name::text, udt_name::text FROM information_schema.columns
      WHERE table_schema = 'public' AND table_name IN (${names}) ORDER BY 1, ordinal_position`),
    ask(`SELECT f_table_name::text, f_geometry_column::text FROM geometry_columns WHERE srid NOT IN (0, 4326) AND f_table_name IN (${names})`),
  ]);
}

/** Reads the catalog again, and says whether it has changed. */
export async function readCatalog() {
  const before = JSON.stringify([catalog, [...catalog.relations]]);
  const [streams, [columns, projected], queries, regions] = await Promise.all([
    ask("SELECT name, time_column, location_column, keywords_column FROM star.streams ORDER BY 1"),
    readColumns(),
    queryNames(SHOWN_QUERIES),
    ask("SELECT geom FROM star.regions WHERE name = 'r'"),
  ]);
  const relations = Map.groupBy(columns.map(([relation, name, type]) => ({ relation, name, type })), (column) => column.relation);
  const isStream = (relation) => streams.some(([name]) => name === relation);
  catalog.relations = relations;
  catalog.streams = streams.map(([name, time, location, keywords]) => ({ name, time, location, keywords, columns: relations.get(name) ?? [] }));
  catalog.tables = [...relations].flatMap(([table, own]) => (isStream(table) ? [] : tableWithShapes(table, own, projected)));
  catalog.queries = queries;
  catalog.region = regions[0]?.[0] ?? null;
  return before !== JSON.stringify([catalog, [...catalog.relations]]);
}
