// The map, its fixed layers, and the world's outline.

import { loginHeaders } from "./api.js";

export const RESULT = ["#2565a8", "#5ad1e6", "#f0fdff"];

export const ramp = (input, colours, from = 0) => ["interpolate", ["linear"], input, ...colours.flatMap((colour, at) => [from + ((1 - from) * at) / (colours.length - 1), colour])];
export const only = (kind) => ["==", ["geometry-type"], kind];
const byShare = ramp(["get", "share"], RESULT);

/** Each layer's source, type, paint and filter, from the bottom up. A layer is called after its source and its type. */
const LAYERS = [
  ["world", "fill", { "fill-color": "#151c30", "fill-opacity": ["interpolate", ["linear"], ["zoom"], 6, 1, 9, 0] }],
  ["world", "line", { "line-color": "#35426a", "line-opacity": ["interpolate", ["linear"], ["zoom"], 6, 1, 9, 0] }],
  ["result", "fill", { "fill-color": byShare, "fill-opacity": 0.85 }, only("Polygon")],
  ["result", "line", { "line-color": byShare, "line-width": ["case", only("Polygon"), 1, ["+", 1.5, ["*", 2.5, ["get", "share"]]]] }],
  ["result", "circle", { "circle-color": byShare, "circle-radius": 4.5, "circle-stroke-width": 1, "circle-stroke-color": "#fff" }, only("Point")],
  ["cells", "fill", { "fill-color": ["get", "colour"], "fill-opacity": ["+", 0.14, ["*", 0.6, ["get", "share"]]] }],
  ["cells", "line", { "line-color": ["case", ["get", "moving"], "#fff", ["get", "colour"]], "line-width": ["case", ["get", "moving"], 3, 0.7] }],
  ["region", "line", { "line-color": "#fff", "line-width": 2, "line-dasharray": [2, 1.5] }],
];
/** The layers that come from the server's tiles go below this one. */
export const ABOVE_TILES = "result-fill";

export const collection = (features) => ({ type: "FeatureCollection", features });

export const feature = (geometry, properties = {}) => ({ type: "Feature", geometry, properties });

export let map;

export const setFeatures = (source, features) => map.getSource(source).setData(collection(features));

/** Shows the layers of the sources that pass a test, and hides the others. */
export function showSources(isShown) {
  for (const id of map.getLayersOrder()) map.setLayoutProperty(id, "visibility", isShown(map.getLayer(id).source) ? "visible" : "none");
}

function boundsOf(features) {
  const bounds = new maplibregl.LngLatBounds();
  const add = (part) => (Array.isArray(part[0]) ? part.forEach(add) : Math.abs(part[0]) <= 360 && Math.abs(part[1]) <= 90 && bounds.extend(part));
  const addShape = (geometry) => (geometry.geometries ? geometry.geometries.forEach(addShape) : add(geometry.coordinates));
  features.forEach(({ geometry }) => addShape(geometry));
  return bounds;
}

export function frame(features) {
  const bounds = boundsOf(features);
  if (!bounds.isEmpty()) map.fitBounds(bounds, { padding: 44, maxZoom: 15, animate: false });
}

/** Whether the map shows all of some features, and near enough to make them out. With `mayBeSmall`, any zoom will do. */
export function isWellInView(features, mayBeSmall) {
  const bounds = boundsOf(features);
  if (bounds.isEmpty()) return true;
  const corners = [bounds.getSouthWest(), bounds.getNorthEast()];
  const pixels = map.project(corners[0]).dist(map.project(corners[1]));
  return corners.every((corner) => map.getBounds().contains(corner)) && (mayBeSmall || pixels > 80 || map.getZoom() > 11);
}

/** The outline of the countries, with no ring jumping across the antimeridian. */
async function world() {
  const topology = await (await fetch("countries-110m.json")).json();
  const { features } = topojson.feature(topology, topology.objects.countries);
  const unwrap = (ring) => ring.forEach((point, at) => at && (point[0] += 360 * Math.round((ring[at - 1][0] - point[0]) / 360)));
  features.forEach(({ geometry }) => geometry.coordinates.flat(geometry.type === "Polygon" ? 0 : 1).forEach(unwrap));
  return features.filter(({ properties }) => properties.name !== "Antarctica");
}

/** Calls `choose` with the place of a click or a tap, and with the middle of the map for the space bar. */
export function onChoosing(choose) {
  map.on("click", ({ lngLat }) => choose(lngLat));
  map.getCanvas().addEventListener("keydown", (event) => {
    if (event.key !== " ") return;
    event.preventDefault();
    choose(map.getCenter());
  });
}

/** `rasterTiles` is the address of a background, if the server has one. It never gets the user's password. */
export async function createMap(rasterTiles) {
  const sources = Object.fromEntries(LAYERS.map(([source]) => [source, { type: "geojson", data: collection([]) }]));
  const layers = LAYERS.map(([source, type, paint, filter = true]) => ({ id: `${source}-${type}`, source, type, paint, filter }));
  if (rasterTiles) {
    sources.background = { type: "raster", tiles: [rasterTiles], tileSize: 256 };
    layers.splice(2, 0, { id: "background", source: "background", type: "raster", paint: { "raster-brightness-max": 0.55 } });
  }
  const transformRequest = (url) => ({ url, headers: url.startsWith(new URL("tiles/", location).href) ? loginHeaders() : {} });
  const locale = { "Map.Title": "Map. Arrow keys move it, plus and minus zoom, and the space bar chooses its middle." };
  const stillness = { dragRotate: false, maxPitch: 0, renderWorldCopies: false, attributionControl: false, fadeDuration: 0 };
  const style = { version: 8, sources, layers, transition: { duration: 0 } };
  map = new maplibregl.Map({ container: "map", style, zoom: 1, transformRequest, locale, ...stillness });
  map.touchZoomRotate.disableRotation();
  map.keyboard.disableRotation();
  map.addControl(new maplibregl.NavigationControl({ showCompass: false }));
  await map.once("style.load");
  world().then((countries) => setFeatures("world", countries));
}
