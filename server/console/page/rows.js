// The chosen stream on the map, from the server's tiles: heat where they have cells, and dots where they have single rows.

import { $, counted, figure, legend } from "./dom.js";
import { ABOVE_TILES, map, ramp } from "./map.js";

const HEAT = ["#3b1c7a", "#a02c8c", "#ec5b4f", "#fcb13b", "#fdf3a9"];
const SOURCE = "rows";
/** A tile is 512 pixels and 64 cells wide, until cells have their least size at this zoom. */
const CELL_PIXELS = 8;
const FINEST_ZOOM = 16;
/** With more rows than this in the loaded tiles, dots would hide each other. */
const MAX_DOTS = 8000;
let drawn = null;
let failure = null;
let isMeasured = false;

export const tilesUrl = (relation, filters = {}) =>
  `${new URL("tiles/", location)}${encodeURIComponent(relation)}/{z}/{x}/{y}.mvt?${new URLSearchParams(filters)}`;

/** A cell has a count and nothing else, and a row has a time. */
const isRow = () => ["has", drawn.stream.time];

function addLayers(url) {
  const layer = { source: SOURCE, "source-layer": drawn.stream.name };
  const colour = ramp(["heatmap-density"], HEAT, 0.08).toSpliced(3, 0, 0, "#3b1c7a00");
  const radius = ["interpolate", ["linear"], ["zoom"], 8, 2, 16, 4];
  map.addSource(SOURCE, { type: "vector", tiles: [url], maxzoom: 22 });
  map.addLayer({ ...layer, id: "heat", type: "heatmap", paint: { "heatmap-color": colour, "heatmap-opacity": 0 } }, ABOVE_TILES);
  const dots = { "circle-color": HEAT[3], "circle-radius": radius, "circle-opacity": 0 };
  map.addLayer({ ...layer, id: "dots", type: "circle", filter: ["all", isRow(), ["==", ["geometry-type"], "Point"]], paint: dots }, ABOVE_TILES);
}

function removeLayers() {
  ["heat", "dots"].forEach((id) => map.removeLayer(id));
  map.removeSource(SOURCE);
  $("rows-legend").replaceChildren();
  drawn = null;
}

/** Draws the rows of a stream that pass some of the tiles' filters. With the same filters, it fetches the tiles again. */
export function drawRows(stream, filters) {
  if (drawn && JSON.stringify(drawn.stream) !== JSON.stringify(stream)) removeLayers();
  if (!stream?.location) return;
  const url = tilesUrl(stream.name, filters);
  if (!drawn) {
    drawn = { stream, url };
    addLayers(url);
  } else if (url !== drawn.url || map.isSourceLoaded(SOURCE)) {
    drawn.url = url;
    map.getSource(SOURCE).setTiles([url]);
  }
}

export const areRowsLoaded = () => !drawn || map.isSourceLoaded(SOURCE);

/** Chooses between heat and dots, and scales the heat to the fullest cell in view. */
function measure() {
  const { name, time } = drawn.stream;
  const zoom = map.getZoom();
  const cellPixels = CELL_PIXELS * 2 ** (zoom - Math.min(Math.floor(zoom), FINEST_ZOOM));
  const features = map.querySourceFeatures(SOURCE, { sourceLayer: name });
  const view = map.getBounds();
  const cells = new Map();
  let rows = 0;
  let hasCells = false;
  for (const { geometry, properties } of features) {
    if (geometry.type !== "Point" || !view.contains(geometry.coordinates)) continue;
    const count = time in properties ? 1 : properties.count;
    const { x, y } = map.project(geometry.coordinates);
    const cell = `${Math.floor(x / cellPixels)} ${Math.floor(y / cellPixels)}`;
    cells.set(cell, (cells.get(cell) ?? 0) + count);
    rows += count;
    hasCells ||= !(time in properties);
  }
  const isHeat = hasCells || rows > MAX_DOTS;
  const most = [...cells.values()].reduce((a, b) => Math.max(a, b), 1);
  map.setPaintProperty("heat", "heatmap-opacity", isHeat ? 0.85 : 0);
  map.setPaintProperty("dots", "circle-opacity", !isHeat || zoom >= FINEST_ZOOM - 1 ? 0.8 : 0);
  map.setPaintProperty("heat", "heatmap-radius", 2.6 * cellPixels);
  map.setPaintProperty("heat", "heatmap-weight", ["case", isRow(), 1, ["get", "count"]]);
  map.setPaintProperty("heat", "heatmap-intensity", 0.9 / most);
  const box = $("rows-legend");
  if (failure) box.replaceChildren(failure);
  else if (isHeat) legend(box, `${name}: about ${figure(Number(rows.toPrecision(2)))} rows in view. In a cell:`, HEAT, 0, most);
  else box.replaceChildren(rows ? `${name}: ${counted(rows, "row")} in view` : `${name}: no rows here in this time`);
}

export function watchRows() {
  map.on("dataloading", ({ sourceId, tile }) => sourceId === SOURCE && !tile && (failure = null));
  map.on("sourcedata", ({ sourceId }) => sourceId === SOURCE && (isMeasured = false));
  map.on("moveend", () => (isMeasured = false));
  map.on("render", () => {
    if (isMeasured || !drawn || map.isMoving() || !map.isSourceLoaded(SOURCE)) return;
    isMeasured = true;
    measure();
  });
  map.on("error", async ({ sourceId, error }) => {
    if (sourceId !== SOURCE || !error.status) return;
    failure = await error.body.text().then((text) => JSON.parse(text).error.message).catch(() => error.message);
    $("rows-legend").replaceChildren(failure);
  });
}
