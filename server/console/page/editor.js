// Runs the editor's SQL, and follows it while it is live.

import { follow, parse } from "./api.js";
import { $, element, showError } from "./dom.js";
import { region } from "./draw.js";
import { showResult } from "./results.js";
import { distinctNames, locate, withRegion } from "./sql.js";

/** How many rows of an Istream or a Dstream are kept. */
const MAX_EVENTS = 1000;
let running = null;
/** The SQL that is live, as it was written. */
let liveSql = null;

export const stop = () => running?.abort();

function pointAt(error, sql, sent) {
  showError($("error"), error instanceof TypeError ? { message: "The server cannot be reached." } : error);
  const [start, end, places] = locate(error, sql, sent) ?? [];
  if (start === undefined) return;
  const [before, after] = [sql.slice(0, start).split("\n"), sql.slice(end).split("\n")];
  $("error").append(element("pre", {}, `Line ${before.length}${places > 1 ? `, the first of ${places} places` : ""}: ${before.at(-1)}`, element("mark", {}, sql.slice(start, end)), after[0]));
  $("sql").setSelectionRange(start, end);
}

/** A notification as a continuous query's message. Any other becomes a row of its own. */
function asMessage(payload) {
  try {
    const message = parse(payload);
    if (message.op && message.parts) return message;
  } catch {
    // NOTIFY can send any text.
  }
  return { op: "notify", part: 1, parts: 1, rows: [{ payload }] };
}

/** The result once a message has been taken in. Its rows' keys are in the order of the columns, unless they are numbers. */
function updated(result, { op }, objects) {
  const keys = Object.keys(objects[0] ?? {});
  const known = distinctNames(result.columns ?? []);
  const isSame = !objects.length || (known.length === keys.length && known.every((name) => keys.includes(name)));
  const columns = isSame ? (result.columns ?? []) : keys.map((name) => ({ name, type: "" }));
  const rows = objects.map((object) => (isSame ? known : keys).map((name) => object[name]));
  const earlier = op === "rstream" || columns !== result.columns ? [] : result.rows;
  return { columns, rows: earlier.length ? [...rows, ...earlier].slice(0, MAX_EVENTS) : rows };
}

export const runEditor = () => runSql($("sql").value);

/** Starts the live query again for another region. Edits that have not been run stay out of it. */
export function restartIfLive() {
  if (liveSql !== null && withRegion(liveSql, "?") !== liveSql) runSql(liveSql);
}

async function runSql(sql) {
  stop();
  const own = new AbortController();
  const [sent, start] = [withRegion(sql, region?.sql), performance.now()];
  let [result, objects, notices] = [null, [], []];
  running = own;
  if (sql !== liveSql) liveSql = null;
  $("stop").disabled = false;
  $("summary").textContent = "Running";
  showError($("error"));
  try {
    for await (const report of follow(sent, own.signal)) {
      if (report.notice) notices.push(report.notice);
      if (report.result) showResult((result = report.result), [`${Math.round(performance.now() - start)} ms`, ...notices.splice(0)].join(" · "));
      if (report.live) {
        liveSql = sql;
        showResult(result, "live");
      }
      if (report.lost) showResult(result, "out of date, reconnecting");
      if (report.message === undefined) continue;
      const message = asMessage(report.message);
      if (message.op === "error") throw message;
      if (message.op === "dropped") throw { message: `The query "${message.query}" has been dropped.` };
      objects = message.part === 1 ? message.rows : objects.concat(message.rows);
      if (message.part === message.parts) showResult((result = updated(result, message, objects)), `live, ${new Date().toLocaleTimeString("en-GB")}`);
    }
  } catch (error) {
    if (running === own) showResult(result, own.signal.aborted ? "stopped" : "failed");
    if (!own.signal.aborted) pointAt(error, sql, sent);
  }
  own.abort();
  if (running === own) [running, liveSql, $("stop").disabled] = [null, null, true];
}
