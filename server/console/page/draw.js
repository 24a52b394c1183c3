// Drawing a shape on the map.

import { catalog } from "./catalog.js";
import { $ } from "./dom.js";
import { feature, map, onChoosing, setFeatures } from "./map.js";
import { keep, recall } from "./stored.js";

const HINTS = {
  box: "Click two corners.",
  circle: "Click the centre, then the edge.",
  polygon: "Click each corner, then the first again or Enter.",
};
const EARTH_METRES = 6_371_009;
const CLOSING_PIXELS = 10;

/** The drawn shape, as `sql` and as a `ring`. */
export let region = null;
let tool = null;
let points = [];

export const isDrawing = () => tool !== null;

const rounded = ({ lng, lat }) => [Math.max(-180, Math.min(180, lng)), lat].map((degrees) => Number(degrees.toFixed(6)));

function circle(centre, edge) {
  const metres = Math.round(new maplibregl.LngLat(...centre).distanceTo(new maplibregl.LngLat(...edge)));
  const [reach, lat, degrees] = [metres / EARTH_METRES, (centre[1] * Math.PI) / 180, 180 / Math.PI];
  const ring = Array.from({ length: 65 }, (_, step) => {
    const bearing = (step * Math.PI) / 32;
    const north = Math.sin(lat) * Math.cos(reach) + Math.cos(lat) * Math.sin(reach) * Math.cos(bearing);
    const east = Math.atan2(Math.sin(bearing) * Math.sin(reach) * Math.cos(lat), Math.cos(reach) - Math.sin(lat) * north);
    return [centre[0] + east * degrees, Math.asin(north) * degrees];
  });
  return { sql: `circle(${centre.join(", ")}, ${metres})`, ring };
}

function box(one, other) {
  const [[west, east], [south, north]] = [0, 1].map((axis) => [one[axis], other[axis]].sort((a, b) => a - b));
  return { sql: `bbox(${west}, ${south}, ${east}, ${north})`, ring: [[west, south], [east, south], [east, north], [west, north], [west, south]] };
}

function polygon(...corners) {
  const ring = [...corners, corners[0]];
  return { sql: `'POLYGON((${ring.map((point) => point.join(" ")).join(", ")}))'`, ring };
}

const SHAPES = { box, circle, polygon };

/** Without a drawn shape, it shows the database's region R. */
export function showRegion(shape = region) {
  const geometry = shape ? { type: "LineString", coordinates: shape.ring } : catalog.region;
  setFeatures("region", geometry ? [feature(geometry)] : []);
  $("save-shape").hidden = $("tools").querySelector("[data-tool=clear]").hidden = !region;
}

function choose(next) {
  tool = next;
  points = [];
  $("hint").textContent = tool ? `${HINTS[tool]} Esc cancels.` : "";
  Object.keys(SHAPES).forEach((own) => ($("tools").querySelector(`[data-tool=${own}]`).ariaPressed = own === tool));
  map.getCanvas().style.cursor = tool ? "crosshair" : "";
  map.doubleClickZoom[tool ? "disable" : "enable"]();
  showRegion();
}

/** `changed` gets the SQL of the shape that was there before. */
export function enableDrawing(changed) {
  const finish = (shape) => {
    const before = region?.sql;
    region = shape;
    keep("shape", shape);
    choose(null);
    changed(before);
  };
  const preview = (place) => points.length && showRegion(SHAPES[tool](...points, rounded(place)));
  region = recall("shape");
  showRegion();
  $("tools").onclick = ({ target }) => {
    const picked = target.dataset.tool;
    if (picked === "view") finish(box(rounded(map.getBounds().getSouthWest()), rounded(map.getBounds().getNorthEast())));
    else if (picked === "clear") finish(null);
    else if (picked) choose(picked === tool ? null : picked);
    if (picked && picked !== "view") map.getCanvas().focus();
  };
  onChoosing((place) => {
    if (!tool) return;
    if (points.length > 2 && map.project(points[0]).dist(map.project(place)) < CLOSING_PIXELS) return finish(polygon(...points));
    points.push(rounded(place));
    if (tool !== "polygon" && points.length === 2) finish(SHAPES[tool](...points));
    else preview(place);
  });
  map.on("mousemove", ({ lngLat }) => preview(lngLat));
  map.on("move", () => map.getCanvas().matches(":focus-visible") && preview(map.getCenter()));
  addEventListener("keydown", (event) => {
    if (event.key === "Escape") choose(null);
    if (event.key === "Enter" && points.length > 2) {
      event.preventDefault();
      finish(polygon(...points));
    }
  });
}
