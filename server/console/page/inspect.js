// Says what is at a place on the map, and offers a vehicle's track.

import { resultOf } from "./api.js";
import { isIdName, keysOf } from "./catalog.js";
import { button, element, isGeometry, readable } from "./dom.js";
import { isDrawing } from "./draw.js";
import { chosenStream, conditions } from "./form.js";
import { isOn, tableOfSource } from "./layers.js";
import { map, onChoosing } from "./map.js";
import { rowOnMap } from "./results.js";
import { constant, name } from "./sql.js";

/** How far from a click or a tap a dot may be. */
const REACH_PIXELS = 12;
const MAX_TRACKS = 3;
const SHOWN_CHARACTERS = 300;

function trackSql(stream, key, value) {
  const time = name(stream.time);
  const isGeography = stream.columns.some((column) => column.name === stream.location && column.type === "geography");
  const point = name(stream.location) + (isGeography ? "::geometry" : "");
  // Devices without a fix report longitude and latitude 0.
  const where = [`${name(key)} = ${constant(value)}`, `${point} NOT INSIDE circle(0, 0, 1)`, ...conditions()];
  return `SELECT ${name(key)}, count(*) AS positions,
  min(${time}) AS first, max(${time}) AS last,
  ST_MakeLine(${point} ORDER BY ${time}) AS track
FROM ${name(stream.name)}
WHERE ${where.join("\n  AND ")}
GROUP BY ${name(key)}`;
}

/** The chosen stream's row that is nearest to a place, and of several there the newest. */
async function nearestRow(place) {
  const stream = chosenStream();
  if (!stream?.location || !isOn("rows")) return null;
  const { x, y } = map.project(place);
  const corners = [[x - REACH_PIXELS, y + REACH_PIXELS], [x + REACH_PIXELS, y - REACH_PIXELS]].map((corner) => map.unproject(corner));
  const sides = corners.flatMap(({ lng, lat }) => [Math.max(-180, Math.min(180, lng)), lat]);
  const location = name(stream.location);
  const where = [`${location} INSIDE bbox(${sides})`, ...conditions()].join(" AND ");
  const order = `ST_DistanceSphere(${location}::geometry, ST_Point(${place.lng}, ${place.lat}, 4326)), ${name(stream.time)} DESC`;
  const { columns, rows } = await resultOf(`SELECT ${name(stream.time)}, * FROM ${name(stream.name)} WHERE ${where} ORDER BY ${order} LIMIT 1`);
  if (!rows.length) return null;
  const values = new Map(columns.map((column, at) => [column.name, rows[0][at]]));
  return { title: stream.name, pairs: [...values], at: values.get(stream.location)?.coordinates, hasTrack: true };
}

function describe({ source, properties, geometry }) {
  const at = geometry.type === "Point" ? geometry.coordinates : null;
  if (source === "result") return { title: "Result", pairs: rowOnMap(properties.row), at, hasTrack: true };
  if (source === "cells") return { title: "Partition", pairs: ["node", "rows", "load"].map((key) => [key, properties[key] ?? null]) };
  return { title: tableOfSource(source), pairs: Object.entries(properties), at };
}

/** A result's dot comes before the stream's rows, and those come before other shapes. */
async function find(place) {
  const { x, y } = map.project(place);
  const within = (pixels) =>
    map.queryRenderedFeatures([[x - pixels, y - pixels], [x + pixels, y + pixels]]).filter(({ source }) => ["result", "cells"].includes(source) || tableOfSource(source));
  const distance = ({ geometry }) => map.project(geometry.coordinates).dist({ x, y });
  const dots = within(REACH_PIXELS / 2).filter(({ geometry }) => geometry.type === "Point").sort((a, b) => distance(a) - distance(b));
  const shapes = [...within(1), ...within(REACH_PIXELS / 2)].filter(({ geometry }) => geometry.type !== "Point");
  const isZone = ({ source, geometry }) => source === "cells" || (source === "result" && geometry.type.endsWith("Polygon"));
  const first = dots.find(({ source }) => source === "result") ?? shapes.find(isZone);
  if (first) return describe(first);
  const other = dots[0] ?? shapes[0];
  return (await nearestRow(place)) ?? (other && describe(other));
}

/** An event of `crossings` has the stream's key as `key`. */
function trackButtons(pairs, showTrack) {
  const stream = chosenStream();
  if (!stream?.location) return [];
  const values = new Map(pairs);
  const keys = keysOf(stream);
  if (values.has("key") && values.has("event") && keys.length) values.set(keys[0], values.get("key"));
  const given = keys.filter((key) => !/^(route|line|stop)/i.test(key) && (values.get(key) ?? null) !== null);
  const offered = given.some(isIdName) ? given.filter(isIdName) : given;
  const track = (key) => button(`Track of ${key} ${readable(values.get(key)).slice(0, 30)}`, () => showTrack(() => trackSql(stream, key, values.get(key))));
  return offered.slice(0, MAX_TRACKS).map(track);
}

/** `showTrack` gets a function that writes the SQL of a track. This is to be called before drawing is enabled, so that a shape's last click is passed over. */
export function enableInspection(showTrack) {
  const popup = new maplibregl.Popup({ offset: 10, maxWidth: "300px", closeOnClick: false });
  const close = () => {
    if (popup.getElement()?.contains(document.activeElement)) map.getCanvas().focus();
    popup.remove();
  };
  let newest = 0;
  onChoosing(async (place) => {
    const turn = ++newest;
    close();
    if (isDrawing()) return;
    const found = await find(place).catch((error) => ({ title: error.message, pairs: [] }));
    if (!found || turn !== newest) return;
    const { title, pairs, at, hasTrack } = found;
    const entry = ([key, value]) => [element("dt", {}, key), element("dd", {}, readable(value).slice(0, SHOWN_CHARACTERS))];
    const list = element("dl", {}, ...pairs.filter(([, value]) => !isGeometry(value) || value.type === "Point").flatMap(entry));
    const tracks = hasTrack ? trackButtons(pairs, (write) => (close(), showTrack(write))) : [];
    const content = element("div", {}, element("b", {}, title), list, element("div", { className: "buttons" }, ...tracks));
    popup.setLngLat(typeof at?.[0] === "number" ? at.slice(0, 2) : place).setDOMContent(content).addTo(map);
  });
  addEventListener("keydown", ({ key }) => key === "Escape" && close());
  addEventListener("hashchange", close);
}
