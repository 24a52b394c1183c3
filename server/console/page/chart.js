// Picks a chart for a result: top terms, lines over time, or bars.

import { COLOURS, asText, element, empty, figure, key } from "./dom.js";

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
  const [least, width, height] = [Math.min(lowest, 0), box.clientWidth - 28, box.clientHeight - 64];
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

function choose(box, { columns, rows }) {
  const having = (test) => columns.findLastIndex((_, at) => rows.some((row) => test(row[at])));
  const terms = having((value) => Array.isArray(value) && typeof value[0]?.count === "number");
  const measure = having((value) => typeof value === "number");
  const time = columns.findIndex(({ type }) => /^(date|timestamp)/.test(type));
  const label = (row, ...others) => row.filter((value, at) => !others.includes(at) && !columns[at].type.startsWith("geo")).map(asText).join(" · ");
  if (terms >= 0) {
    const pairs = rows.flatMap((row) => (Array.isArray(row[terms]) ? row[terms] : []).map((each) => [[label(row, terms), each?.term].filter(Boolean).join(": "), Number(each?.count)]));
    return bars("Rows with each term", pairs.sort((a, b) => b[1] - a[1]));
  }
  if (measure < 0) return [empty("A chart needs a column of numbers.")];
  const [name, known] = [columns[measure].name, rows.filter((row) => typeof row[measure] === "number")];
  const points = time < 0 ? [] : known.map((row) => [label(row, measure, time), Date.parse(String(row[time]).replace(/T[\d:.]+$/, "$&Z")), row[measure]]).filter(([, at]) => isFinite(at));
  if (points.length && box.clientWidth) return lines(box, `${name} by ${columns[time].name}`, points);
  return bars(name, known.map((row) => [label(row, measure) || name, row[measure]]));
}

export const drawChart = (box, result) => box.replaceChildren(...(result.rows.length ? choose(box, result) : []));
