// The page of continuous queries.

import { ask } from "./api.js";
import { $, element, empty, showError, table } from "./dom.js";
import { region } from "./draw.js";
import { literal, quoted, withRegion } from "./sql.js";

const SHOWN_QUERIES = 200;
const SHOWN_CHARACTERS = 280;
const LIST = `SELECT name, definition, coalesce(error, 'running'), method, seq, round(extract(epoch FROM lag) * 1000), state_bytes
  FROM star.queries WHERE name NOT LIKE 'sync\\_%' ORDER BY 1 LIMIT ${SHOWN_QUERIES}`;
let chosen = null;

async function drop(name) {
  if (confirm(`Drop the query ${name}, with its messages?`)) {
    await ask(`DROP CONTINUOUS QUERY ${quoted(name)}`).then(refreshQueries, (error) => alert(error.message));
  }
}

export async function refreshQueries() {
  const rows = await ask(LIST);
  if (!rows.some(([name]) => name === chosen)) chosen = rows[0]?.[0];
  const button = (name, text, onclick, more) => element("button", { id: `${text}:${name}`, onclick, ...more }, text);
  const choose = (name) => () => ((chosen = name), refreshQueries());
  const cells = rows.map(([name, definition, ...figures]) => [
    button(name, name, choose(name), { title: definition, ariaPressed: name === chosen }),
    ...figures,
    button(name, "Drop", () => drop(name), { ariaLabel: `Drop ${name}` }),
  ]);
  const focused = document.activeElement.id;
  const names = ["Name", "State", "Method", "Messages", "Lag, ms", "State, bytes", ""];
  $("query-list").replaceChildren(rows.length ? table(names, cells) : empty("No continuous queries yet. Create one below."));
  if (rows.length === SHOWN_QUERIES) $("query-list").append(empty(`The first ${SHOWN_QUERIES} are shown. star.queries has all.`));
  $(focused)?.focus({ preventScroll: true });
  const latest = chosen ? await ask(`SELECT payload FROM star.messages WHERE query = ${literal(chosen)} ORDER BY seq DESC, part LIMIT 10`) : [];
  $("messages-title").textContent = chosen ? `Latest messages of ${chosen}` : "Latest messages";
  $("messages").textContent = latest.map(([text]) => (text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}…` : text)).join("\n\n") || "None yet.";
}

$("create").onsubmit = async (event) => {
  event.preventDefault();
  const { title, sql } = event.target.elements;
  try {
    await ask(`CREATE CONTINUOUS QUERY ${quoted(title.value)} AS ${withRegion(sql.value, region?.sql)}`);
    [chosen, title.value] = [title.value, ""];
    showError($("create-error"));
    await refreshQueries();
  } catch (error) {
    showError($("create-error"), error);
  }
};
