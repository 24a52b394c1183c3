// Building the page. Every string becomes a text node, so nothing from a row is ever markup.

export const $ = (id) => document.getElementById(id);

export const COLOURS = ["#5ad1e6", "#ffc857", "#ff7b9c", "#8be08b", "#b69cff", "#ff9f5a", "#7aa2ff", "#d9e27a"];

export function element(tag, { style, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children);
  return made;
}

export const button = (text, onclick, more) => element("button", { type: "button", className: "small", onclick, ...more }, text);

export const empty = (text) => element("p", { className: "empty" }, text);

export const key = (colour, text) => element("span", { className: "key" }, element("i", { style: { background: colour } }), text);

export const figure = (number) => number.toLocaleString("en", { maximumSignificantDigits: Number.isInteger(number) ? 21 : 5 });

export const counted = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

export const asText = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));

export const isGeometry = (value) => typeof value?.type === "string" && Array.isArray(value.coordinates ?? value.geometries);

/** A value as people read it. A point is its coordinates, and any other shape its kind. */
export function readable(value) {
  if (!isGeometry(value)) return asText(value);
  return value.type === "Point" ? `POINT(${value.coordinates.join(" ")})` : value.type;
}

function cell(value) {
  if (value === null || value === undefined) return element("td", { className: "null" }, "null");
  if (typeof value === "number") return element("td", { className: "number" }, String(value));
  if (value instanceof Node) return element("td", {}, value);
  const text = readable(value);
  return element("td", text.length > 40 ? { title: text } : {}, text);
}

export function table(names, rows) {
  const heading = (name, at) => element("th", { className: rows.some((row) => typeof row[at] === "number") ? "number" : "" }, name);
  const body = element("tbody", {}, ...rows.map((row) => element("tr", {}, ...row.map(cell))));
  return element("table", {}, element("thead", {}, element("tr", {}, ...names.map(heading))), body);
}

/** Gives a box new children, but leaves what is the same alone, so that a click, the focus or a selection there is not lost. */
export function update(box, ...children) {
  const present = [...box.childNodes];
  children.forEach((child, at) => {
    const old = present[at];
    if (!old) box.append(child);
    else if (old.nodeName === child.nodeName && ["TABLE", "TBODY", "TR"].includes(old.nodeName)) update(old, ...child.childNodes);
    else if (!old.isEqualNode(child)) replace(old, child);
  });
  present.slice(children.length).forEach((old) => old.remove());
}

function replace(old, child) {
  const hadFocus = old.contains(document.activeElement);
  old.replaceWith(child);
  if (hadFocus) (child.querySelector("button, input") ?? child).focus();
}

/** Sets a list's choices, given as texts or as [value, text], and keeps the chosen one if it is still there. */
export function offer(select, choices) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const chosen = select.selectedOptions[0]?.value;
  if (JSON.stringify(pairs) === JSON.stringify([...select.options].map(({ value, text }) => [value, text]))) return;
  select.replaceChildren(...pairs.map(([value, text]) => new Option(text, value)));
  if (pairs.some(([value]) => value === chosen)) select.value = chosen;
}

export function legend(box, title, colours, least, most) {
  const ramp = element("div", { className: "ramp", style: { background: `linear-gradient(90deg, ${colours})` } });
  const ends = [least, most].map((end) => element("span", {}, figure(end)));
  box.replaceChildren(title, ramp, element("div", { className: "ends" }, ...ends));
}

/** Shows an error in a box, or hides the box. */
export function showError(box, error) {
  const message = error instanceof TypeError ? "The server cannot be reached." : error?.message;
  box.hidden = !error;
  box.textContent = error ? [message, error.detail, error.hint].filter(Boolean).join("\n") : "";
}
