// Which columns of a result are worth charting.

import { FRACTIONS, catalog, isIdName } from "./catalog.js";

const COORDINATE = /^(lon|lng|lat|longitude|latitude|st_x|st_y|x|y)$|_(lon|lng|lat|longitude|latitude)$/i;
const RANKS = { computed: 0, storedFraction: 1, storedInteger: 2, never: 3 };

/** A column that no stream or table has is computed by the query, which is what the user has asked for. */
function rankOf(name) {
  if (isIdName(name) || COORDINATE.test(name)) return RANKS.never;
  if (/^(count|sum|avg|min|max)/i.test(name)) return RANKS.computed;
  const stored = [...catalog.relations.values()].flat().find((column) => column.name === name);
  if (!stored) return RANKS.computed;
  return FRACTIONS.includes(stored.type) ? RANKS.storedFraction : RANKS.storedInteger;
}

/** The positions of a result's `numbers`, of the `best` one to chart if any, and of the `figures`, which do not say what a row is about. */
export function measuresOf({ columns, rows }) {
  const numbers = columns.map((_, at) => at).filter((at) => rows.some((row) => typeof row[at] === "number"));
  const ranks = new Map(numbers.map((at) => [at, rankOf(columns[at].name)]));
  const [best] = numbers.filter((at) => ranks.get(at) < RANKS.never).sort((a, b) => ranks.get(a) - ranks.get(b));
  const figures = numbers.filter((at) => ranks.get(at) <= RANKS.storedFraction || COORDINATE.test(columns[at].name));
  return { numbers, best, figures };
}
