// A result as a table, a chart and shapes on the map.

import { drawChart } from "./chart.js";
import { $, counted, empty, figure, legend, offer, table, update } from "./dom.js";
import { download, toCsv, toGeoJson } from "./export.js";
import { RESULT, feature, frame, isWellInView, setFeatures } from "./map.js";
import { measuresOf } from "./measures.js";
import { Places } from "./places.js";
import { distinctNames } from "./sql.js";

const SHOWN_ROWS = 500;
const NO_MEASURE = "";
let places = new Places("");
let mayFrame = false;
/** The name of the measure that the user has chosen. */
let chosenMeasure = null;
let shown = { columns: [], rows: [] };
/** The rows that are on the map, in the order of their features. */
let drawn = { columns: [], rows: [] };

/** Starts on the results of some SQL. `frames` lets the first one with shapes move the map. */
export function beginResult(sql, frames) {
  places = new Places(sql);
  mayFrame = frames;
  if (frames) chosenMeasure = null;
}

/** The names and values of the row behind one of the result's features. */
export const rowOnMap = (number) => drawn.columns.map(({ name }, at) => [name, drawn.rows[number]?.[at] ?? null]);

/** Gives the position of the measure, which is -1 for none. */
function chooseMeasure({ numbers, best }) {
  const names = distinctNames(shown.columns);
  const offered = numbers.map((at) => names[at]);
  const usual = shown.isEvents || best === undefined ? NO_MEASURE : names[best];
  offer($("measure"), [...offered, [NO_MEASURE, "none"]]);
  $("measure").value = [...offered, NO_MEASURE].includes(chosenMeasure) ? chosenMeasure : usual;
  $("measure-label").hidden = !numbers.length;
  return names.indexOf($("measure").value);
}

function drawShapes(columns, shapes, measure) {
  // Of several rows for one shape, the first is drawn.
  const firsts = [...Map.groupBy(shapes, ([geometry]) => geometry).values()].map(([first]) => first);
  // Without a measure, newer events are brighter.
  const values = firsts.map(([, row], at) => (measure < 0 && shown.isEvents ? -at : Number(row[measure]) || 0));
  const [least, most] = [Math.min, Math.max].map((extreme) => values.reduce((a, b) => extreme(a, b), values[0]));
  const share = (value) => (most > least ? (value - least) / (most - least) : 0.5);
  const features = firsts.map(([geometry], at) => feature(geometry, { share: share(values[at]), row: at }));
  drawn = { columns, rows: firsts.map(([, row]) => row) };
  setFeatures("result", features);
  $("result-legend").hidden = measure < 0 || !(most > least);
  if (!$("result-legend").hidden) legend($("result-legend"), `Result: ${columns[measure].name}`, RESULT, least, most);
  Object.assign($("geojson"), { disabled: !shapes.length, onclick: () => download("result.geojson", toGeoJson(columns, shapes)) });
  Object.assign($("frame"), { disabled: !shapes.length, onclick: () => frame(features) });
  if (mayFrame && features.length) {
    mayFrame = false;
    // The first events are few, and their fence should stay in view.
    if (!isWellInView(features, shown.isEvents)) frame(features);
  }
}

async function drawResult() {
  const result = shown;
  const measures = measuresOf(result);
  const measure = chooseMeasure(measures);
  drawChart($("chart"), result, measure, measures.figures);
  const shapes = await places.of(result).catch(() => []);
  if (result === shown) drawShapes(result.columns, shapes, measure);
}

function emptyText(result) {
  if (!result?.columns) return "Run a query to see its rows.";
  return result.isEvents ? "No new events yet. To ask the query about the stored rows, SELECT from it." : "No rows match. Try a longer time or another region.";
}

export function showResult(given, state) {
  shown = { columns: [], rows: [], ...given };
  const { columns, rows, cut, isEvents } = shown;
  const size = `${cut ? "the first " : ""}${counted(rows.length, isEvents ? "event" : "row")}`;
  $("summary").textContent = [given?.columns ? size : given?.tag, state].filter(Boolean).join(" · ");
  const parts = [rows.length ? table(columns.map(({ name }) => name), rows.slice(0, SHOWN_ROWS)) : empty(emptyText(given))];
  if (rows.length > SHOWN_ROWS) parts.push(empty(`The first ${SHOWN_ROWS} rows are shown. An export has ${figure(rows.length)}.`));
  if (cut) parts.push(empty("The result has more rows than the console takes. psql's \\copy gives all of them."));
  update($("table"), ...parts);
  Object.assign($("csv"), { disabled: !rows.length, onclick: () => download("result.csv", toCsv(shown)) });
  drawResult();
}

$("measure").onchange = () => {
  chosenMeasure = $("measure").value;
  drawResult();
};
