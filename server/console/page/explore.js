// The page with the map. It ties the form, the editor, the timeline and the layers together.

import { ask, pause } from "./api.js";
import { catalog, readCatalog } from "./catalog.js";
import { $, showError } from "./dom.js";
import { enableDrawing, region, showRegion } from "./draw.js";
import { chooseStream, chooseWindow, chosenKeywords, chosenStream, fillForm, tileFilters, windowSeconds, writtenSql } from "./form.js";
import { enableInspection } from "./inspect.js";
import { drawTables, showLayers } from "./layers.js";
import { feature, frame } from "./map.js";
import { showResult } from "./results.js";
import { areRowsLoaded, drawRows, watchRows } from "./rows.js";
import { enableSaving } from "./save.js";
import { literal, name, withShape } from "./sql.js";
import { enableTimeline, goToNow, readTimeline, showTimeline, spanSeconds, stepSeconds, until } from "./timeline.js";
import { enableUpload } from "./upload.js";
import { applyShape, author, enableWorkspace, listScenarios, offerSql } from "./workspace.js";

const SAMPLE_ROWS = 2000;
/** History is played through a window of at least this share of all its time. */
const PLAYED_SHARE = 1 / 50;
const TOLD_MS = 12_000;
let hasStarted = false;
/** The form's time before Play changed it. */
let windowBeforePlay = null;
/** Writes the SQL of the latest track, for the form's time. */
let writeTrack = null;

const showFailure = (error) => error?.code && showError($("error"), error);

/** Says something over the map for a while. */
function tell(text) {
  $("hint").textContent = text;
  setTimeout(() => $("hint").textContent === text && $("hint").replaceChildren(), TOLD_MS);
}

export function refreshRows() {
  drawRows(chosenStream(), chosenStream() && tileFilters());
  showLayers();
}

export const refreshTimeline = () => readTimeline(chosenStream(), chosenKeywords());

/** Shows what the form asks for. SQL that is not the form's stays, unless `replaces`. */
function fromForm({ replaces = false, frames = true } = {}) {
  fillForm();
  showTimeline(windowSeconds());
  refreshRows();
  if (chosenStream() && (replaces || author() === "form")) return offerSql(writtenSql(), "form", frames);
  if (chosenStream() && author() === "track") return offerSql(writeTrack(), "track", frames);
}

/** Frames the newest rows of a stream, less the few that lie far out, or all of a table. */
async function frameRelation(relation) {
  const stream = catalog.streams.find((own) => own.name === relation);
  const table = catalog.tables.find((own) => own.name === relation);
  if (table) {
    const [[extent]] = await ask(`SELECT ST_Extent(${table.shape()})::geometry FROM ${name(table.name)}`);
    if (extent) frame([feature(extent)]);
  } else if (stream?.location) {
    const sample = await ask(`SELECT ${name(stream.location)} FROM ${name(stream.name)} [ROWS ${SAMPLE_ROWS}]`);
    const points = sample.map(([point]) => point?.coordinates ?? []).filter(([x, y]) => typeof x === "number" && (x || y));
    const strays = Math.floor(points.length / 200);
    const [xs, ys] = [0, 1].map((axis) => points.map((point) => point[axis]).sort((a, b) => a - b));
    if (points.length) frame([strays, points.length - 1 - strays].map((at) => feature({ type: "Point", coordinates: [xs[at], ys[at]] })));
  }
}

/** Shows a stream where its rows are, with a time that has some. A stream of long ago is shown whole. */
async function showStream(stream, replaces) {
  chooseStream(stream);
  goToNow();
  const [[age] = []] = await ask(`SELECT extract(epoch FROM now() - max(${name(chosenStream().time)}))::float8 FROM ${name(stream)}`);
  chooseWindow(age > 86_400 ? Infinity : Math.max(2 * age, 60));
  await Promise.all([frameRelation(stream), refreshTimeline()]);
  fromForm({ replaces, frames: false });
}

/** A query that sends whole results is shown as its SQL, to be changed, and a roll-up by what it has stored. Any other is listened to. */
function sqlOfQuery(query, definition, target) {
  const hasResults = !/\b[ID]stream\b/i.test(definition);
  const stored = catalog.streams.find((stream) => stream.name === target);
  if (hasResults && /\bSYNC\b/i.test(definition)) return region ? withShape(definition, null, region.sql) : definition;
  if (hasResults && stored && /\bSLIDE\b/i.test(definition)) return `SELECT * FROM ${name(target)} [ROWS 500]\nORDER BY ${name(stored.time)} DESC\nSYNC 2 seconds`;
  return `LISTEN ${name(query)}`;
}

export async function showQuery(query) {
  const [[definition, target] = []] = await ask(`SELECT definition, target FROM star.queries WHERE name = ${literal(query)}`);
  if (definition === undefined) return;
  chooseStream(definition.match(/\bFROM\s+(?:crossings\s*\(\s*')?(\w+)/i)?.[1].toLowerCase());
  goToNow();
  refreshRows();
  refreshTimeline().catch(showFailure);
  offerSql(sqlOfQuery(query, definition, target), { query });
}

async function readAndShowCatalog() {
  if (await readCatalog()) {
    fillForm();
    showRegion();
    drawTables();
    listScenarios(catalog.queries, (query) => showQuery(query).catch(showFailure));
  }
  $("welcome").hidden = catalog.relations.size > 0;
}

/** The first time that there is anything to show, it is shown. */
export async function refreshCatalog() {
  await readAndShowCatalog();
  const stream = catalog.streams.find(({ location }) => location) ?? catalog.streams[0];
  if (hasStarted || !(stream || catalog.tables.length)) return;
  hasStarted = true;
  if (stream) await showStream(stream.name, false);
  else await frameRelation(catalog.tables[0].name);
}

async function showLoaded(relation, summary) {
  hasStarted = true;
  location.hash = "#explore";
  await readAndShowCatalog();
  drawTables(true);
  tell(summary);
  if (catalog.streams.some((stream) => stream.name === relation)) return showStream(relation, true);
  if (!catalog.tables.some((table) => table.name === relation)) offerSql(`SELECT * FROM ${name(relation)} LIMIT 500`, "upload");
  await frameRelation(relation);
}

async function showSaved(geofence) {
  await readAndShowCatalog();
  drawTables(true);
  tell(geofence ? `The geofence ${geofence} is running.` : "Saved.");
  if (geofence) await showQuery(geofence);
}

function showShape(before) {
  if (author() === "form") fromForm({ frames: false });
  else if (region || catalog.region) applyShape(before, region?.sql ?? "R");
}

/** A window that is shorter than a step would miss rows. */
function chooseWindowToPlay() {
  if (windowSeconds() >= stepSeconds()) return;
  windowBeforePlay ??= $("form").elements.window.value;
  chooseWindow(Math.max(spanSeconds() * PLAYED_SHARE, stepSeconds()));
}

/** It is done once the map and the result show the new time. */
async function showMoment() {
  if (until === null && windowBeforePlay !== null) {
    $("form").elements.window.value = windowBeforePlay;
    windowBeforePlay = null;
  }
  await Promise.race([fromForm({ frames: false }), pause(2000)]);
  for (let waited = 0; waited < 50 && !areRowsLoaded(); waited++) await pause(100);
}

export function startExploring() {
  showResult();
  fillForm();
  drawTables();
  watchRows();
  enableWorkspace(() => refreshCatalog().then(() => drawTables(true), showFailure));
  enableInspection((write) => {
    writeTrack = write;
    offerSql(write(), "track");
  });
  enableDrawing(showShape);
  enableSaving((geofence) => showSaved(geofence).catch(showFailure));
  enableUpload((relation, summary) => showLoaded(relation, summary).catch(showFailure));
  enableTimeline({ moved: showMoment, starting: chooseWindowToPlay });
  $("use-form").onclick = () => fromForm({ replaces: true });
  $("form").onsubmit = (event) => event.preventDefault();
  $("form").onchange = ({ target }) => {
    const replaces = author() !== "user";
    if (target.name === "stream") return showStream(target.value, replaces).catch(showFailure);
    if (target.name === "window") windowBeforePlay = null;
    if (target.name === "window" && author() === "track") return fromForm();
    if (target.name === "keywords") refreshTimeline().catch(showFailure);
    fromForm({ replaces });
  };
}
