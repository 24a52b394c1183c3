// Picks a chart for a result: top terms, lines over time, or bars.

import { COLOURS, asText, element, figure, isGeometry, key } from "./dom.js";

const MAX_BARS = 30;
const MAX_LINES = 6;

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

function bars(title, all) {
  const pairs = all.slice(0, MAX_BARS);
  const most = Math.max(...pairs.map(([, value]) => Math.abs(value))) || 1;
  const bar = ([label, value]) => [
    element("span", {}, label),
    element("i", { style: { width: `${(100 * Math.abs(value)) / most}%`, background: value < 0 ? COLOURS[2] : "" } }),
    element("span", { className: "number" }, figure(value)),
  ];
  return [element("p", { className: "note" }, title + (all.length > MAX_BARS ? `, first ${MAX_BARS} rows` : "")), element("div", { className: "bars" }, ...pairs.flatMap(bar))];
}

/** `points` are a series' label, a time and a value each. */
function lines(box, title, points) {
  const total = (own) => own.reduce((sum, [, , value]) => sum + value, 0);
  const all = [...Map.groupBy(points, ([label]) => label)].sort((a, b) => total(b[1]) - total(a[1]));
  const series = all.slice(0, MAX_LINES).sort((a, b) => a[0].localeCompare(b[0]));
  const range = (at) => [Math.min, Math.max].map((extreme) => series.flatMap(([, own]) => own).reduce((best, point) => extreme(best, point[at]), series[0][1][0][at]));
  const [[first, last], [lowest, most]] = [range(1), range(2)];
  const [least, width, height] = [Math.min(lowest, 0), Math.max(box.clientWidth - 28, 200), Math.max(box.clientHeight - 64, 80)];
  const x = (time) => 52 + ((width - 60) * (time - first)) / (last - first || 1);
  const y = (value) => height - 20 - ((height - 28) * (value - least)) / (most - least || 1);
  const level = (value) => [
    svg("line", { x1: 52, x2: width, y1: y(value), y2: y(value), stroke: "#2b3657" }),
    svg("text", { x: 44, y: y(value) + 4, "text-anchor": "end" }, value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })),
  ];
  const when = (time) => (last - first < 864e5 ? `${new Date(time).toISOString().slice(11, 16)} UTC` : new Date(time).toISOString().slice(0, 10));
  const tick = ([time, anchor]) => svg("text", { x: x(time), y: height - 3, "text-anchor": anchor }, when(time));
  const line = ([, own], at) => {
    const path = own.sort((a, b) => a[1] - b[1]).map(([, time, value]) => `${x(time)},${y(value)}`);
    return svg("path", { d: `M${path[0]}L${path.join("L")}`, fill: "none", stroke: COLOURS[at], "stroke-width": path.length > 1 ? 2 : 7, "stroke-linecap": "round", "stroke-linejoin": "round" });
  };
  const axes = [...[least, (least + most) / 2, most].flatMap(level), ...[[first, "start"], [last, "end"]].map(tick)];
  return [
    element("p", { className: "note" }, title + (all.length > MAX_LINES ? `, the largest ${MAX_LINES} of ${all.length}` : "")),
    svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title }, ...axes, ...series.map(line)),
    element("div", { className: "keys" }, ...series.flatMap(([label], at) => (label ? key(COLOURS[at], label) : []))),
  ];
}

function termBars(rows, terms, label) {
  const pairsOf = (row) => (Array.isArray(row[terms]) ? row[terms] : []).map((each) => [[label(row, terms), each?.term].filter(Boolean).join(": "), Number(each?.count)]);
  return bars("Rows with each term", rows.flatMap(pairsOf).sort((a, b) => b[1] - a[1]));
}

/** `measure` is the position of the column to draw, if there is one. `figures` are those of the columns that do not tell rows apart. */
export function drawChart(box, { columns, rows }, measure, figures) {
  const terms = columns.findIndex((_, at) => rows.some((row) => Array.isArray(row[at]) && typeof row[at][0]?.count === "number"));
  const time = columns.findIndex(({ type }) => /^(date|timestamp)/.test(type));
  const isLabel = (value, at) => at !== measure && !figures.includes(at) && !isGeometry(value);
  const label = (row, other) => row.filter((value, at) => at !== other && isLabel(value, at)).map(asText).join(" · ");
  if (terms >= 0) return box.replaceChildren(...termBars(rows, terms, label));
  const known = rows.filter((row) => typeof row[measure] === "number");
  if (known.length < 2) return box.replaceChildren();
  const { name } = columns[measure];
  const timeOf = (row) => Date.parse(String(row[time]).replace(/T[\d:.]+$/, "$&Z"));
  const points = time < 0 ? [] : known.map((row) => [label(row, time), timeOf(row), row[measure]]).filter(([, at]) => isFinite(at));
  if (points.length < 2) return box.replaceChildren(...bars(name, known.map((row) => [label(row) || name, row[measure]])));
  // An empty box is hidden, and has no size to draw in.
  if (!box.firstChild) box.append(element("p"));
  box.replaceChildren(...lines(box, `${name} by ${columns[time].name}`, points));
}
