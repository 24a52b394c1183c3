// The heat layer. The server counts rows in a grid of the quadtree's own cells, which it does from its indexes.

import { ask } from "./api.js";
import { $, legend, figure } from "./dom.js";
import { HEAT, feature, map, setFeatures } from "./map.js";
import { quoted } from "./sql.js";

/** The most boxes that the server joins with from its indexes. */
const MAX_CELLS = 2000;
let newest = 0;

function grid() {
  const [[west, south], [east, north]] = map.getBounds().toArray();
  const span = (low, high, size, bound) => [Math.floor(Math.max(low, -bound) / size), Math.ceil(Math.min(high, bound) / size)];
  for (let size = 360 / 2 ** 24; ; size *= 2) {
    const [[left, right], [bottom, top]] = [span(west, east, size, 180), span(south, north, size, 90)];
    const [columns, rows] = [right - left, top - bottom];
    if (columns * rows <= MAX_CELLS) return { size, left, bottom, columns, rows };
  }
}

/** Draws the rows of a stream that meet some conditions. */
export async function drawHeat(stream, conditions) {
  const [turn, { size, left, bottom, columns, rows }] = [++newest, grid()];
  if (!stream?.location || columns * rows <= 0) {
    $("heat-legend").replaceChildren();
    return setFeatures("heat", []);
  }
  const side = (first, step, more) => `(${step} + ${first + more}) * ${size}::float8`;
  const corner = (more) => `${side(left, `"#" % ${columns}`, more)}, ${side(bottom, `"#" / ${columns}`, more)}`;
  const counts = await ask(`SELECT "#", Count() FROM ${quoted(stream.name)} JOIN generate_series(0, ${columns * rows - 1}) "#"
    ON ${quoted(stream.location)} INSIDE ST_MakeEnvelope(${corner(0)}, ${corner(1)}, 4326)
    ${conditions.length ? `WHERE ${conditions.join(" AND ")}` : ""} GROUP BY 1`);
  if (turn !== newest) return;
  const most = Math.max(...counts.map(([, count]) => count));
  const middle = (cell) => [(left + (cell % columns) + 0.5) * size, (bottom + Math.floor(cell / columns) + 0.5) * size];
  setFeatures("heat", counts.map(([cell, count]) => feature({ type: "Point", coordinates: middle(cell) }, { weight: count / most })));
  const pixels = (size / 360) * 512 * 2 ** map.getZoom();
  const layer = map.getStyle().layers.find(({ source }) => source === "heat").id;
  map.setPaintProperty(layer, "heatmap-radius", 2.6 * pixels).setPaintProperty(layer, "heatmap-intensity", 0.8);
  const kilometres = size * 111.2;
  const cell = kilometres < 1 ? `${Math.round(kilometres * 1000)} m` : `${figure(Math.round(kilometres))} km`;
  if (counts.length) legend($("heat-legend"), `${stream.name}: rows in each ${cell} cell`, HEAT, 0, most);
  else $("heat-legend").replaceChildren(`${stream.name}: no rows here in this time`);
}
