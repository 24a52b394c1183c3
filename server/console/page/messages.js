// A continuous query's messages as rows.

import { ask, parse } from "./api.js";
import { distinctNames, literal } from "./sql.js";

/** How many rows of an Istream or a Dstream are kept. */
export const MAX_EVENTS = 1000;
const RFC_3339 = /^\d{4}-\d\d-\d\dT[\d:.]+(Z|[-+][\d:]+)$/;

/** A notification as a part of a continuous query's message. Any other becomes a row of its own. */
export function asPart(payload) {
  try {
    const part = parse(payload);
    if (part.op && (part.parts || part.query)) return part;
  } catch {
    // NOTIFY can send any text.
  }
  return { op: "notify", part: 1, parts: 1, rows: [{ payload }] };
}

/** The latest messages that a named query has kept, each whole, and oldest first. */
export async function keptMessages(query, most) {
  const [[seq] = []] = await ask(`SELECT seq FROM star.queries WHERE name = ${literal(query)}`);
  if (seq === undefined) return [];
  const payloads = await ask(`SELECT payload FROM star.messages WHERE query = ${literal(query)} AND seq > ${seq - most} ORDER BY seq DESC, part LIMIT 2000`);
  const parts = Map.groupBy(payloads.map(([payload]) => asPart(payload)).filter(({ rows }) => rows), (part) => part.seq);
  return [...parts.values()].map((own) => ({ ...own[0], rows: own.flatMap(({ rows }) => rows) })).reverse();
}

/** The columns of a message's rows. Their keys are in the order of the known columns, unless they are numbers. */
function columnsOf(objects, known) {
  const keys = Object.keys(objects[0] ?? {});
  const names = distinctNames(known);
  if (!objects.length || (names.length === keys.length && names.every((name) => keys.includes(name)))) return known;
  return keys.map((name) => ({ name, type: RFC_3339.test(objects[0][name]) ? "timestamp with time zone" : "" }));
}

/** A result once a message has been taken in. An Rstream's replaces the rows, and events go before them, newest first. */
export function withMessage(result, { op, rows: objects }) {
  const columns = columnsOf(objects, result.columns ?? []);
  const names = distinctNames(columns);
  const rows = objects.map((object) => names.map((name) => object[name]));
  if (op === "rstream") return { columns, rows };
  const earlier = columns === result.columns ? result.rows : [];
  return { columns, rows: rows.reverse().concat(earlier).slice(0, MAX_EVENTS), isEvents: true };
}
