// The page of continuous queries.

import { ask, queryNames } from "./api.js";
import { $, button, element, empty, showError, table, update } from "./dom.js";
import { Editor } from "./editor.js";
import { keptMessages } from "./messages.js";
import { Pager } from "./pager.js";
import { literal, name, typedName } from "./sql.js";

const SHOWN_MESSAGES = 100;
const SHOWN_ROWS = 200;
const HEADINGS = ["Name", "State", "Method", "Messages", "Lag, ms", "State, bytes", ""];
const refresh = () => refreshQueries().catch((error) => showError($("queries-error"), error));
const pager = new Pager($("query-pager"), "queries", refresh);
const editor = new Editor($("new-sql"), { submit: () => $("create").requestSubmit() });
let chosen = null;

export const chosenQuery = () => chosen;

/** Gives the form for a new query some SQL, unless it has its own. */
export function suggestSql(sql) {
  editor.sql ||= sql;
}

async function drop(query) {
  if (!confirm(`Drop the query ${query}, with its messages?`)) return;
  await ask(`DROP CONTINUOUS QUERY ${name(query)}`).then(refresh, (error) => alert(error.message));
}

function choose(query) {
  chosen = query;
  refresh();
}

/** The rows of the chosen query's latest messages, newest first. */
async function showChosen() {
  const query = chosen;
  const [[definition] = []] = query === null ? [] : await ask(`SELECT definition FROM star.queries WHERE name = ${literal(query)}`);
  const messages = definition === undefined ? [] : await keptMessages(query, SHOWN_MESSAGES);
  if (query !== chosen) return;
  $("chosen").hidden = definition === undefined;
  if (definition === undefined) return void (chosen = null);
  const inOrder = ({ op, rows }) => (op === "rstream" ? rows : rows.toReversed());
  const events = messages.toReversed().flatMap((message) => inOrder(message).map((row) => ({ message, row }))).slice(0, SHOWN_ROWS);
  const keys = [...new Set(events.flatMap(({ row }) => Object.keys(row)))];
  const rows = events.map(({ message, row }) => [message.seq, message.time, ...keys.map((key) => row[key])]);
  update($("messages-title"), new Text(`Latest rows of ${query}`));
  update($("definition"), new Text(definition));
  update($("messages"), rows.length ? table(["Message", "Sent for", ...keys], rows) : empty("None yet."));
}

export async function refreshQueries() {
  const read = async (search, after, most) => {
    const names = await queryNames(most, search, after);
    if (!names.length) return [];
    const figures = "name, error, method, seq, round(extract(epoch FROM lag) * 1000), state_bytes";
    const rows = await ask(`SELECT ${figures} FROM star.queries WHERE name IN (${names.map(literal)})`);
    return rows.sort((a, b) => names.indexOf(a[0]) - names.indexOf(b[0]));
  };
  const rows = await pager.read(read, (last) => last?.[0]);
  if (!rows) return;
  chosen ??= rows[0]?.[0] ?? null;
  const cells = rows.map(([query, error, ...figures]) => [
    button(query, () => choose(query), { ariaPressed: query === chosen }),
    error === null ? "running" : element("span", { className: "fault" }, error),
    ...figures,
    button("Drop", () => drop(query), { ariaLabel: `Drop ${query}` }),
  ]);
  const none = pager.search ? "No query has that in its name." : "No continuous queries yet. Create one below.";
  update($("query-list"), rows.length ? table(HEADINGS, cells) : empty(none));
  await showChosen();
}

$("create").onsubmit = async (event) => {
  event.preventDefault();
  const { title } = event.target.elements;
  const query = typedName(title.value);
  const start = `CREATE CONTINUOUS QUERY ${name(query)} AS `;
  $("created").textContent = "";
  try {
    await ask(start + editor.sql);
  } catch (error) {
    editor.mark(error.position - [...start].length);
    return showError($("create-error"), error);
  }
  title.value = "";
  showError($("create-error"));
  $("created").textContent = `Created. To hear it in psql: LISTEN ${name(query)};`;
  choose(query);
};
