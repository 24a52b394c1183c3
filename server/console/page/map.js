// The map: its layers, and the base map of the world's outline and the user's own tables.

import { element } from "./dom.js";

const MAX_LABELS = 40;
export const HEAT = ["#3b1c7a", "#a02c8c", "#ec5b4f", "#fcb13b", "#fdf3a9"];
export const RESULT = ["#2565a8", "#5ad1e6", "#f0fdff"];

const ramp = (input, colours, from = 0) => ["interpolate", ["linear"], input, ...colours.flatMap((colour, at) => [from + ((1 - from) * at) / (colours.length - 1), colour])];
const only = (kind) => ["==", ["geometry-type"], kind];
const byShare = ramp(["get", "share"], RESULT);
const heatColour = ramp(["heatmap-density"], HEAT, 0.2).toSpliced(3, 0, 0, "#3b1c7a00");

/** Each layer's source, type, paint and filter, from the bottom up. */
const LAYERS = [
  ["world", "fill", { "fill-color": "#151c30", "fill-opacity": ["interpolate", ["linear"], ["zoom"], 6, 1, 9, 0] }],
  ["world", "line", { "line-color": "#35426a", "line-opacity": ["interpolate", ["linear"], ["zoom"], 6, 1, 9, 0] }],
  ["base", "fill", { "fill-color": "#27335a", "fill-opacity": 0.35 }, only("Polygon")],
  ["heat", "heatmap", { "heatmap-weight": ["get", "weight"], "heatmap-radius": 30, "heatmap-color": heatColour, "heatmap-opacity": 0.85 }],
  ["base", "line", { "line-color": "#8391bd", "line-opacity": 0.3, "line-width": 0.8 }, only("LineString")],
  ["base", "line", { "line-color": "#8391bd", "line-opacity": 0.7, "line-width": 1.2 }, only("Polygon")],
  ["base", "circle", { "circle-color": "#8391bd", "circle-radius": 2 }, only("Point")],
  ["result", "fill", { "fill-color": byShare, "fill-opacity": 0.35 }, only("Polygon")],
  ["result", "line", { "line-color": byShare, "line-width": ["+", 1, ["*", 2.5, ["get", "share"]]] }],
  ["result", "circle", { "circle-color": byShare, "circle-radius": 4.5, "circle-stroke-width": 1, "circle-stroke-color": "#fff" }, only("Point")],
  ["cells", "fill", { "fill-color": ["get", "colour"], "fill-opacity": ["+", 0.14, ["*", 0.6, ["get", "share"]]] }],
  ["cells", "line", { "line-color": ["case", ["get", "moving"], "#fff", ["get", "colour"]], "line-width": ["case", ["get", "moving"], 3, 0.7] }],
  ["region", "line", { "line-color": "#fff", "line-width": 2, "line-dasharray": [2, 1.5] }],
];

export const collection = (features) => ({ type: "FeatureCollection", features });

export const feature = (geometry, properties = {}) => ({ type: "Feature", geometry, properties });

export let map;
let labels = [];

export const setFeatures = (source, features) => map.getSource(source).setData(collection(features));

export function showSources(sources) {
  LAYERS.forEach(([source], at) => map.setLayoutProperty(`${source}-${at}`, "visibility", sources.includes(source) ? "visible" : "none"));
}

function boundsOf(features) {
  const bounds = new maplibregl.LngLatBounds();
  const add = (part) => (Array.isArray(part[0]) ? part.forEach(add) : Math.abs(part[1]) <= 90 && bounds.extend(part));
  features.forEach(({ geometry }) => add(geometry.coordinates ?? []));
  return bounds;
}

export function frame(features) {
  const bounds = boundsOf(features);
  if (!bounds.isEmpty()) map.fitBounds(bounds, { padding: 24, maxZoom: 15, animate: false });
}

export function setBase(shapes) {
  setFeatures("base", shapes);
  labels.forEach((label) => label.remove());
  const named = shapes.filter((shape) => shape.properties.name && shape.geometry.type.endsWith("Polygon") && !boundsOf([shape]).isEmpty());
  const label = (shape) => new maplibregl.Marker({ element: element("div", { className: "place" }, shape.properties.name) });
  labels = named.length > MAX_LABELS ? [] : named.map((shape) => label(shape).setLngLat(boundsOf([shape]).getCenter()).addTo(map));
}

/** The outline of the countries, with no ring jumping across the antimeridian. */
async function world() {
  const topology = await (await fetch("countries-110m.json")).json();
  const { features } = topojson.feature(topology, topology.objects.countries);
  const unwrap = (ring) => ring.forEach((point, at) => at && (point[0] += 360 * Math.round((ring[at - 1][0] - point[0]) / 360)));
  features.forEach(({ geometry }) => geometry.coordinates.flat(geometry.type === "Polygon" ? 0 : 1).forEach(unwrap));
  return features.filter(({ properties }) => properties.name !== "Antarctica");
}

export async function createMap(tiles) {
  const sources = Object.fromEntries(LAYERS.map(([source]) => [source, { type: "geojson", data: collection([]) }]));
  const layers = LAYERS.map(([source, type, paint, filter = true], at) => ({ id: `${source}-${at}`, source, type, paint, filter }));
  if (tiles) {
    sources.tiles = { type: "raster", tiles: [tiles], tileSize: 256 };
    layers.splice(2, 0, { id: "tiles", source: "tiles", type: "raster", paint: { "raster-brightness-max": 0.55 } });
  }
  const style = { version: 8, sources, layers };
  map = new maplibregl.Map({ container: "map", style, zoom: 1, attributionControl: false, dragRotate: false, maxPitch: 0, renderWorldCopies: false });
  map.touchZoomRotate.disableRotation();
  map.keyboard.disableRotation();
  map.addControl(new maplibregl.NavigationControl({ showCompass: false }));
  await map.once("style.load");
  world().then((countries) => setFeatures("world", countries));
  const popup = new maplibregl.Popup({ closeButton: false, offset: 10 });
  map.on("mousemove", ({ point, lngLat }) => {
    const text = map.queryRenderedFeatures(point).find(({ properties }) => properties.text)?.properties.text;
    if (text) popup.setLngLat(lngLat).setText(text).addTo(map);
    else popup.remove();
  });
  map.on("mouseout", () => popup.remove());
}
