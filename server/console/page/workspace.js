// The main editor: whose SQL it has, running that, and the history.

import { $, button, empty, showError } from "./dom.js";
import { Editor } from "./editor.js";
import { liveSql, runSql, stop } from "./runner.js";
import { withShape } from "./sql.js";
import { addToHistory, history, keepSql, recall } from "./stored.js";

/** The SQL that the console has put in the editor, and who wrote it: "form", "track", "upload", or `{ query }` for a named query. */
let offered = { sql: "", author: "form" };
let afterOwnRun = () => {};
const editor = new Editor($("sql"), { submit: runEditor, changed: showAuthor });

export const editorSql = () => editor.sql;

/** Who has written the editor's SQL. That is "user" once it has been changed, and "form" if there is none. */
export function author() {
  if (!editor.sql.trim()) return "form";
  return editor.sql === offered.sql ? offered.author : "user";
}

function showAuthor() {
  keepSql(author() === "user" ? editor.sql : "");
  $("own-sql").hidden = author() !== "user" || $("form").hidden;
  [...$("scenarios").children].forEach((scenario) => (scenario.ariaPressed = scenario.textContent === author().query));
}

async function run(sql, frames) {
  editor.mark();
  const error = await runSql(sql, frames);
  if (!error) return;
  const line = editor.sql === sql && editor.mark(error.position);
  showError($("error"), line && sql.includes("\n") ? { ...error, message: `Line ${line}: ${error.message}` } : error);
}

async function runEditor() {
  addToHistory(editor.sql);
  await run(editor.sql, true);
  afterOwnRun();
}

/** Puts SQL in the editor and runs it. The user's own goes to the history. It is done when the SQL has ended. */
export function offerSql(sql, writer, frames = true) {
  if (author() === "user") addToHistory(editor.sql);
  offered = { sql, author: writer };
  editor.sql = sql;
  showAuthor();
  return run(sql, frames);
}

/** Writes a shape into the editor's SQL, and starts a live query again with it. Edits that have not been run stay out of that. */
export function applyShape(before, shape) {
  const live = liveSql;
  const changed = withShape(editor.sql, before, shape);
  if (author() !== "user") offered.sql = changed;
  editor.sql = changed;
  if (live !== null && withShape(live, before, shape) !== live) run(withShape(live, before, shape), false);
}

function showHistory() {
  const take = (sql) => {
    if (author() === "user") addToHistory(editor.sql);
    editor.sql = sql;
    $("history").close();
    editor.focus();
  };
  const entries = history().map((sql) => button(sql, () => take(sql)));
  $("history-list").replaceChildren(...(entries.length ? entries : [empty("The SQL that you run is kept here, in this browser.")]));
  $("history").showModal();
  entries[0]?.focus();
}

/** Brings back the user's SQL, which is not run. `ran` is called after each run of theirs that has ended. */
export function enableWorkspace(ran) {
  afterOwnRun = ran;
  editor.sql ||= recall("sql") ?? "";
  $("run").onclick = runEditor;
  $("stop").onclick = stop;
  $("show-history").onclick = showHistory;
}

/** Lists the named queries that are a click away. */
export function listScenarios(names, choose) {
  $("scenarios").replaceChildren(...names.map((query) => button(query, () => choose(query))));
  $("running").hidden = !names.length;
  showAuthor();
}
