// The time slider: a histogram of the chosen stream's rows, and the moment that the map shows.

import { ask, pause } from "./api.js";
import { $, element, update } from "./dom.js";
import { instant, literal, name } from "./sql.js";

const MAX_BUCKETS = 120;
const BUCKET_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400, 604_800];
const STEP_MS = 350;
/** The buckets: where the first starts, how long each is, and their counts. */
let buckets = { start: 0, ms: 1000, counts: [] };
let windowMs = 0;
let newest = 0;
let playing = null;

/** The end of the time that is shown, in milliseconds since 1970. `null` is now. */
export let until = null;

const endOf = (position) => buckets.start + position * buckets.ms;

/** How long the stream's rows span, in seconds. */
export const spanSeconds = () => (buckets.counts.length * buckets.ms) / 1000;

export const stepSeconds = () => buckets.ms / 1000;

function periodText() {
  if (until === null) return windowMs ? "Up to now" : "All times";
  const [from, to] = [until - windowMs, until].map((ms) => instant(ms).replace("+00", ""));
  return windowMs ? `From ${from}\nto ${to} UTC` : `Before ${to} UTC`;
}

/** `seconds` is how long the time shown is, or 0 for all before its end. */
export function showTimeline(seconds = windowMs / 1000) {
  const { counts } = buckets;
  windowMs = seconds * 1000;
  const end = until ?? (windowMs ? Date.now() : Infinity);
  const most = Math.max(1, ...counts);
  const bar = (count, at) => {
    const isShown = endOf(at) < end && (!windowMs || endOf(at + 1) > end - windowMs);
    return element("i", { className: isShown ? "shown" : "", style: { height: count ? `max(1px, ${Math.round((100 * count) / most)}%)` : "0" } });
  };
  $("timeline").hidden = counts.length < 2;
  update($("histogram"), ...counts.map(bar));
  $("moment").max = counts.length;
  $("moment").value = until === null ? counts.length : Math.round((until - buckets.start) / buckets.ms);
  $("moment").ariaValueText = $("period").textContent = periodText();
  $("now").disabled = until === null;
  $("play").textContent = playing ? "Pause" : "Play";
}

/** Counts a stream's rows that have some keywords, over all of its time. */
export async function readTimeline(stream, keywords) {
  const turn = ++newest;
  let read = { start: 0, ms: 1000, counts: [] };
  const time = stream && name(stream.time);
  const [[first, last] = []] = stream ? await ask(`SELECT extract(epoch FROM min(${time}))::float8, extract(epoch FROM max(${time}))::float8 FROM ${name(stream.name)}`) : [];
  if (typeof first === "number" && typeof last === "number") {
    const least = (last - first) / MAX_BUCKETS;
    const seconds = BUCKET_SECONDS.find((size) => size >= least) ?? 604_800 * Math.ceil(least / 604_800);
    const where = keywords ? `WHERE ${name(stream.keywords)} CONTAINS ${literal(keywords)}` : "";
    const bins = `SELECT date_bin('${seconds} seconds', ${time}, '1970-01-01 00:00+00') AS bin, count(*) AS n FROM ${name(stream.name)} ${where} GROUP BY 1`;
    const counts = new Map(await ask(`SELECT extract(epoch FROM bin)::float8, n FROM (${bins}) bins`));
    const start = Math.floor(first / seconds) * seconds;
    const length = Math.floor((last - start) / seconds) + 1;
    read = { start: start * 1000, ms: seconds * 1000, counts: Array.from({ length }, (_, at) => counts.get(start + at * seconds) ?? 0) };
  }
  if (turn !== newest) return;
  buckets = read;
  showTimeline();
}

export function goToNow() {
  until = playing = null;
  showTimeline();
}

/** `moved` shows the new time, and is done once that is drawn. `starting` is called before history is played. */
export function enableTimeline({ moved, starting }) {
  const moveTo = (end) => {
    until = end;
    showTimeline();
    return moved();
  };
  const play = async () => {
    const own = (playing = {});
    starting();
    const last = () => endOf(buckets.counts.length);
    let end = until === null || until >= last() ? buckets.start : until;
    while (playing === own && end < last()) {
      // Time without rows is passed over.
      const next = buckets.counts.findIndex((count, at) => count > 0 && endOf(at + 1) > end);
      end = next < 0 ? last() : endOf(next + 1);
      await Promise.all([moveTo(end), pause(STEP_MS)]);
    }
    if (playing === own) playing = null;
    showTimeline();
  };
  $("moment").oninput = () => {
    playing = null;
    moveTo(endOf(Number($("moment").value)));
  };
  $("play").onclick = () => {
    if (!playing) return play();
    playing = null;
    showTimeline();
  };
  $("now").onclick = () => {
    goToNow();
    $("play").focus();
    moved();
  };
}
