// Runs SQL, shows its result, and follows it while it is live.

import { follow } from "./api.js";
import { $, showError } from "./dom.js";
import { MAX_EVENTS, asPart, keptMessages, withMessage } from "./messages.js";
import { beginResult, showResult } from "./results.js";

const LISTEN = /^\s*LISTEN\s+(?:(\w+)|"((?:[^"]|"")+)")\s*;?\s*$/i;
let running = null;

/** The SQL that is live. */
export let liveSql = null;

export const stop = () => running?.abort();

/** The name in a lone LISTEN. */
function channelOf(sql) {
  const [, plain, inQuotes] = sql.match(LISTEN) ?? [];
  return plain?.toLowerCase() ?? inQuotes?.replaceAll('""', '"');
}

/** Shows each report on some SQL. A lone LISTEN starts with what its query has kept, also after a lost connection. */
async function showReports(sql, signal, state) {
  const start = performance.now();
  const channel = channelOf(sql);
  const notices = [];
  let objects = [];
  let seen = -1;
  for await (const report of follow(sql, signal)) {
    if (report.notice) notices.push(report.notice);
    if (report.result) {
      state.result = report.result;
      showResult(state.result, [`${Math.round(performance.now() - start)} ms`, ...notices.splice(0)].join(" · "));
    }
    if (report.live) {
      liveSql = sql;
      const kept = channel ? await keptMessages(channel, MAX_EVENTS).catch(() => []) : [];
      signal.throwIfAborted();
      seen = kept.at(-1)?.seq ?? -1;
      state.result = kept.reduce(withMessage, channel ? { columns: [], rows: [], isEvents: true } : state.result);
      showResult(state.result, "live");
    }
    if (report.lost) showResult(state.result, "out of date, reconnecting");
    if (report.message === undefined) continue;
    const part = asPart(report.message);
    if (part.op === "error") throw part;
    if (part.op === "dropped") throw { message: `The query "${part.query}" has been dropped.` };
    objects = part.part === 1 ? part.rows : objects.concat(part.rows);
    if (part.part !== part.parts || part.seq <= seen) continue;
    state.result = withMessage(state.result, { op: part.op, rows: objects });
    showResult(state.result, `live, ${new Date().toLocaleTimeString("en-GB")}`);
  }
}

/** Runs some SQL in the place of what is running, and gives its error if it fails. `frames` lets its result move the map. */
export async function runSql(sql, frames) {
  stop();
  const own = new AbortController();
  const state = { result: null };
  running = own;
  liveSql = null;
  $("stop").disabled = false;
  $("summary").textContent = "Running";
  showError($("error"));
  beginResult(sql, frames);
  try {
    await showReports(sql, own.signal, state);
  } catch (error) {
    if (running !== own) return;
    showResult(state.result, own.signal.aborted ? "stopped" : "failed");
    if (!own.signal.aborted) return error;
  } finally {
    own.abort();
    if (running === own) {
      running = liveSql = null;
      $("stop").disabled = true;
    }
  }
}
