// Speaking to the server. The password is kept in this tab's memory alone.

import { $, showError } from "./dom.js";

const RETRY_MS = 1000;
/** A server that takes longer than this to say anything counts as gone. */
const SILENCE_MS = 5000;
/** The SQLSTATEs of a server that is stopping, or cannot take statements yet. */
const AWAY = ["57P01", "57P03"];
/** It is aborted when the server is found to be gone, which ends the live queries' connections. */
let link = new AbortController();
let credentials = {};
let signingIn = null;

export const pause = (ms) => new Promise((done) => setTimeout(done, ms));

function setConnected(isUp) {
  $("connection").textContent = isUp ? "Connected" : "Reconnecting";
  $("connection").classList.toggle("up", isUp);
}

/** Keeps the digits of an integer that a JavaScript number would round. */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) => (Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source) ? context.source : value));

/** The header that says who is asking, for requests that a library makes. */
export const loginHeaders = () => credentials;

function signIn(error) {
  const dialog = $("login");
  showError($("login-error"), credentials.Authorization && error);
  // A browser lets a second Escape close any dialog.
  dialog.onclose = () => signingIn && dialog.showModal();
  dialog.showModal();
  return new Promise((done) => {
    dialog.onsubmit = (event) => {
      event.preventDefault();
      const { user, password } = event.target.elements;
      const bytes = new TextEncoder().encode(`${user.value}:${password.value}`);
      credentials = { Authorization: `Basic ${btoa(String.fromCharCode(...bytes))}` };
      password.value = "";
      signingIn = null;
      dialog.close();
      done();
    };
  });
}

export async function request(path, options = {}) {
  for (;;) {
    await signingIn;
    const used = credentials;
    const response = await fetch(path, { ...options, headers: { ...options.headers, ...used }, credentials: "omit" });
    setConnected(true);
    if (response.ok) return response;
    const { error } = await response.json();
    if (response.status !== 401) throw error;
    if (used === credentials) signingIn ??= signIn(error);
  }
}

/** The server's reports on some SQL. An error from the server has a `code`, and a lost connection has none. */
async function* run(sql, signal) {
  try {
    const response = await request("sql", { method: "POST", headers: { "Content-Type": "application/sql" }, body: sql, signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = piece.value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const report of lines.map(parse)) {
        if (report.error) throw report.error;
        yield report;
      }
    }
  } catch (error) {
    if (error instanceof TypeError) setConnected(false);
    throw error;
  }
}

/** The result of the last of some statements. */
export async function resultOf(sql) {
  let last;
  for await (const { result } of run(sql)) last = result ?? last;
  if (!last) throw new TypeError("the answer is cut off");
  return last;
}

/** The rows of a query, as arrays. */
export const ask = async (sql) => (await resultOf(sql)).rows ?? [];

/** Up to `most` names of continuous queries that have some text in them, from the first one after a name. */
export async function queryNames(most, search = "", after = "") {
  const response = await request(`queries?${new URLSearchParams({ most, search, after })}`);
  return response.json();
}

/** Runs SQL, and again after a lost connection if it was live. Anything else is never run twice. */
export async function* follow(sql, signal) {
  for (let isLive = false; ; await pause(RETRY_MS)) {
    const attempt = new AbortController();
    try {
      for await (const report of run(sql, AbortSignal.any([signal, attempt.signal]))) {
        if (report.live) link.signal.addEventListener("abort", () => attempt.abort(), { signal: attempt.signal });
        isLive ||= report.live;
        yield report;
      }
      if (!isLive) return;
    } catch (error) {
      const isLost = error instanceof TypeError || AWAY.includes(error.code) || attempt.signal.aborted;
      if (!isLive || !isLost || signal.aborted) throw error;
    } finally {
      attempt.abort();
    }
    yield { lost: true };
  }
}

/** Notices a server that has stopped answering, which a quiet live query would not. */
export function watchServer() {
  const probe = () => fetch("health", { signal: AbortSignal.timeout(SILENCE_MS) });
  repeat(RETRY_MS, probe, (error) => {
    setConnected(!error);
    if (!error) return;
    link.abort();
    link = new AbortController();
  });
}

/** Does something every so often while the tab is in view, and hands on each outcome: an error, or nothing. */
export async function repeat(ms, task, report) {
  for (;;) {
    const start = performance.now();
    if (!document.hidden) await task().then(() => report(), report);
    // A slow server is given more time.
    await pause(Math.max(ms, Math.min(3 * (performance.now() - start), 10_000)));
  }
}
