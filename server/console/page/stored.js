// What the browser keeps for a user over a reload: the editor's SQL, the history and the drawn shape.

const MAX_HISTORY = 100;
const MAX_CHARACTERS = 20_000;
/** SQL that may have a secret in it is never kept. */
const SECRET = /password|secret|\b(CREATE|ALTER)\s+(SOURCE|SINK|USER|ROLE)\b/i;
let prefix = null;

export function storeFor(user) {
  prefix = `stardb ${user} `;
}

export function recall(key) {
  try {
    return JSON.parse(localStorage.getItem(prefix + key));
  } catch {
    return null;
  }
}

export function keep(key, value) {
  try {
    localStorage.setItem(prefix + key, JSON.stringify(value));
  } catch {
    // The browser's storage is full, or switched off.
  }
}

export const keepSql = (sql) => keep("sql", SECRET.test(sql) ? null : sql);

/** Newest first. */
export const history = () => recall("history") ?? [];

export function addToHistory(sql) {
  if (!sql.trim() || SECRET.test(sql) || sql.length > MAX_CHARACTERS) return;
  keep("history", [sql, ...history().filter((earlier) => earlier !== sql)].slice(0, MAX_HISTORY));
}
