// The tables on the map, from the server's tiles, and the switches for all layers.

import { ask } from "./api.js";
import { TEXTS, catalog } from "./catalog.js";
import { $, element, update } from "./dom.js";
import { ABOVE_TILES, map, only, showSources } from "./map.js";
import { tilesUrl } from "./rows.js";
import { name } from "./sql.js";

/** Tables after the first so many start switched off. */
const SHOWN_TABLES = 12;
/** A table with more polygons has no names on the map. */
const MAX_LABELS = 40;
const PREFIX = "table ";
const STYLES = [
  ["fill", "Polygon", { "fill-color": "#27335a", "fill-opacity": 0.35 }],
  ["line", "Polygon", { "line-color": "#8391bd", "line-opacity": 0.7, "line-width": 1.2 }],
  ["line", "LineString", { "line-color": "#8391bd", "line-opacity": 0.35, "line-width": 0.9 }],
  ["circle", "Point", { "circle-color": "#8391bd", "circle-radius": 2.5 }],
];
/** For the sources that the user has switched, whether they are on. */
const switches = new Map();
/** For the source of each table on the map, its labels. */
const drawn = new Map();
let isCluster = false;

export const tableOfSource = (source) => (source.startsWith(PREFIX) ? source.slice(PREFIX.length) : null);

export const isOn = (source) => switches.get(source) ?? catalog.tables.findIndex((table) => PREFIX + table.name === source) < SHOWN_TABLES;

function isShown(source) {
  if (source === "cells") return isCluster;
  return isOn(source === "background" ? "world" : source) && !(isCluster && ["rows", "result", "region"].includes(source));
}

/** Shows the layers that are switched on and belong to the page. */
export function showLayers(page) {
  if (page) isCluster = page === "cluster";
  showSources(isShown);
  drawn.forEach((labels, source) => labels.forEach((label) => (label.getElement().hidden = !isOn(source))));
  $("rows-legend").hidden = !isOn("rows");
  $("result-legend").style.display = isOn("result") ? "" : "none";
}

async function drawLabels(table) {
  const source = PREFIX + table.name;
  const column = table.labels.find((label) => TEXTS.includes(label.type) && label.name.includes("name"));
  if (!column) return;
  const first = `SELECT ${name(column.name)} AS label, ${table.shape()} AS shape FROM ${name(table.name)} LIMIT ${MAX_LABELS + 1}`;
  const rows = await ask(`SELECT left(label, 40), CASE WHEN ST_Dimension(shape) = 2 THEN ST_PointOnSurface(shape) END FROM (${first}) shapes`);
  if (!drawn.has(source)) return;
  const marker = ([text, point]) => new maplibregl.Marker({ element: element("div", { className: "place", hidden: !isOn(source) }, text) }).setLngLat(point.coordinates).addTo(map);
  drawn.get(source).forEach((label) => label.remove());
  drawn.set(source, rows.length > MAX_LABELS ? [] : rows.filter(([text, point]) => text && Math.abs(point?.coordinates[1]) <= 90).map(marker));
}

function addTable(table) {
  const source = PREFIX + table.name;
  map.addSource(source, { type: "vector", tiles: [tilesUrl(table.name)], maxzoom: 18 });
  STYLES.forEach(([type, kind, paint], at) => {
    const below = type === "fill" && map.getLayer("heat") ? "heat" : ABOVE_TILES;
    map.addLayer({ id: `${at} ${source}`, source, "source-layer": table.name, type, filter: only(kind), paint }, below);
  });
  drawn.set(source, []);
}

function removeTable(source) {
  STYLES.forEach((_, at) => map.removeLayer(`${at} ${source}`));
  map.removeSource(source);
  drawn.get(source).forEach((label) => label.remove());
  drawn.delete(source);
}

function listSwitches() {
  const tables = catalog.tables.map((table) => [PREFIX + table.name, table.name]);
  const all = [["rows", "The stream's rows"], ["result", "The result"], ["region", "The region"], ...tables, ["world", "Background"]];
  const row = ([source, text]) => {
    const onchange = ({ target }) => {
      switches.set(source, target.checked);
      drawTables();
    };
    return element("label", { className: "check" }, element("input", { type: "checkbox", checked: isOn(source), onchange }), text);
  };
  update($("layer-list"), ...all.map(row));
}

/** Brings the tables on the map into line with the catalog. With `refetches`, their tiles are asked for again. */
export function drawTables(refetches = false) {
  const wanted = catalog.tables.filter((table) => isOn(PREFIX + table.name));
  [...drawn.keys()].filter((source) => !wanted.some((table) => PREFIX + table.name === source)).forEach(removeTable);
  for (const table of wanted) {
    const source = map.getSource(PREFIX + table.name);
    if (source && !refetches) continue;
    if (source) source.setTiles([tilesUrl(table.name)]);
    else addTable(table);
    drawLabels(table).catch(() => {});
  }
  listSwitches();
  showLayers();
}
