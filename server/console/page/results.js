// A result as a table, a chart and shapes on the map.

import { catalog } from "./catalog.js";
import { drawChart } from "./chart.js";
import { $, asText, empty, figure, legend, table } from "./dom.js";
import { download, toCsv, toGeoJson } from "./export.js";
import { RESULT, feature, setFeatures } from "./map.js";

const SHOWN_ROWS = 500;

/** Each row with its shape: its own, or the one that it names on the base map. */
function placed({ columns, rows }) {
  const own = columns.findIndex(({ type }) => type.startsWith("geo"));
  if (own >= 0) return rows.filter((row) => row[own]).map((row) => [row[own], row, own]);
  const pairs = columns.flatMap(({ name }, at) =>
    catalog.namings.map(({ column, shapes }) => ({ at, shapes, isNamesake: column === name, found: rows.filter((row) => shapes.has(row[at])) })),
  );
  // A column that has the name of the table's goes first, and then the one with the most shapes, which is the finest.
  const fitting = pairs.filter(({ found }) => 2 * found.length > rows.length);
  const [best] = fitting.sort((a, b) => b.isNamesake - a.isNamesake || b.found.length - a.found.length || b.shapes.size - a.shapes.size);
  return best?.found.map((row) => [best.shapes.get(row[best.at]), row, -1]) ?? [];
}

function drawShapes(columns, shapes) {
  const measure = columns.findLastIndex((_, at) => shapes.some(([, row]) => typeof row[at] === "number"));
  // Of several rows for one shape, the first is drawn.
  const drawn = [...Map.groupBy(shapes, ([geometry]) => geometry).values()].map(([first]) => first);
  const values = drawn.map(([, row]) => Number(row[measure]) || 0);
  const [least, most] = [Math.min, Math.max].map((extreme) => values.reduce((a, b) => extreme(a, b), values[0]));
  const describe = (row, own) => columns.flatMap(({ name }, at) => (at === own ? [] : `${name}: ${asText(row[at])}`)).join("\n");
  const share = (value) => (most > least ? (value - least) / (most - least) : 0.5);
  setFeatures("result", drawn.map(([geometry, row, own], at) => feature(geometry, { share: share(values[at]), text: describe(row, own) })));
  $("result-legend").hidden = measure < 0;
  if (measure >= 0) legend($("result-legend"), `Result: ${columns[measure].name}`, RESULT, least, most);
}

export function showResult(given, state) {
  const result = { columns: given?.columns ?? [], rows: given?.rows ?? [] };
  const [{ columns, rows }, shapes] = [result, placed(result)];
  const size = `${given?.cut ? "the first " : ""}${figure(rows.length)} ${rows.length === 1 ? "row" : "rows"}`;
  $("summary").textContent = [given?.columns ? size : given?.tag, state].filter(Boolean).join(" · ");
  const none = given?.columns ? "No rows match. Try a longer time or another region." : "Run a query to see its rows.";
  $("table").replaceChildren(rows.length ? table(columns.map(({ name }) => name), rows.slice(0, SHOWN_ROWS)) : empty(none));
  if (rows.length > SHOWN_ROWS) $("table").append(empty(`The first ${SHOWN_ROWS} rows are shown. An export has the rest.`));
  drawChart($("chart"), result);
  drawShapes(columns, shapes);
  Object.assign($("csv"), { disabled: !rows.length, onclick: () => download("result.csv", toCsv(result)) });
  Object.assign($("geojson"), { disabled: !shapes.length, onclick: () => download("result.geojson", toGeoJson(columns, shapes)) });
}
