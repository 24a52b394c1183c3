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

/** The name that SQL would make of some typed text: a plain word is in lower case, and anything else is as it is. */
export const typedName = (text) => (/^[A-Za-z_]\w*$/.test(text.trim()) ? text.trim().toLowerCase() : text.trim());

export const constant = (value) => (typeof value === "number" ? String(value) : literal(String(value)));

/** Milliseconds since 1970 as a time that means the same in every time zone. */
export const instant = (ms) => new Date(ms).toISOString().replace("T", " ").replace(/(\.000)?Z/, "+00");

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

/** Puts a shape after each INSIDE that has the region R, or the shape that was drawn before. */
export function withShape(sql, before, shape) {
  const earlier = before ? `|${before.replace(/[^\w\s]/g, "\\$&")}` : "";
  const pattern = new RegExp(`${PASSED_OVER.source}|\\b(INSIDE\\s+)(?:R\\b(?![.(])${earlier})`, "gis");
  return sql.replace(pattern, (match, _, inside) => (inside ? inside + shape : match));
}
