// Writing SQL, and finding places in it.

export const literal = (text) => `'${text.replaceAll("'", "''")}'`;

export const quoted = (name) => `"${name.replaceAll('"', '""')}"`;

const KEYWORDS = new Set(
  `after all and any array as asc before between both by case cast check collate column constraint contains create cross
  current_date current_time current_user default desc distinct do else end except exists extract false fetch for foreign from
  full grant group having in inner inside intersect interval into is join lateral left like limit natural not null offset on
  only or order outer position primary references right select session_user some sync table then to top true union unique user
  using values when where window with`.split(/\s+/),
);

/** A name, in quotes only if it needs them. */
export const name = (text) => (/^[a-z_][a-z0-9_]*$/.test(text) && !KEYWORDS.has(text) ? text : quoted(text));

/** The columns' names as a message's keys, where a repeated one has a suffix: `a`, `a_2`. */
export function distinctNames(columns) {
  const written = new Set(columns.map((column) => column.name));
  const taken = new Set();
  for (const column of columns) {
    let key = column.name;
    for (let number = 2; taken.has(key) || (key !== column.name && written.has(key)); number++) key = `${column.name}_${number}`;
    taken.add(key);
  }
  return [...taken];
}

const PASSED_OVER = /\b[eE]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|(\$\w*\$).*?\1|--[^\n]*|\/\*.*?\*\//s;

/** Puts a shape in the place of the region R. */
export function withRegion(sql, shape) {
  const pattern = new RegExp(`${PASSED_OVER.source}|\\b(INSIDE\\s+)R\\b(?![.(])`, "gis");
  return shape ? sql.replace(pattern, (match, _, inside) => (inside ? inside + shape : match)) : sql;
}

/** Where in some SQL an error is, as a start, an end and how many places fit. `sent` is the same SQL with its region written out. */
export function locate({ message }, sql, sent) {
  const [, line, column] = message.match(/Line: (\d+), Column: (\d+)/i) ?? [];
  if (line) {
    const lines = sent.split("\n");
    const offset = lines.slice(0, line - 1).join("\n").length + (line > 1) + Number(column) - 1;
    const start = sent.slice(0, offset) === sql.slice(0, offset) ? offset : offset - (sent.length - sql.length);
    return [start, start + (sql.slice(start).match(/^\w+|^./s)?.[0].length ?? 0)];
  }
  if (/end of input|EOF/.test(message)) return [Math.max(sql.trimEnd().length - 1, 0), sql.trimEnd().length];
  const word = message.match(/"([^"]+)"|function (\w+)/)?.slice(1).find(Boolean);
  const escaped = word?.replace(/[^\w\s]/g, "\\$&");
  const found = word ? [...sql.matchAll(new RegExp(`(?<!\\w)${escaped}(?!\\w)`, "gi"))] : [];
  return found.length ? [found[0].index, found[0].index + word.length, found.length] : null;
}
