// A result as a file.

import { asText, element } from "./dom.js";
import { collection, feature } from "./map.js";
import { distinctNames } from "./sql.js";

/** An apostrophe keeps a spreadsheet from running text as a formula. */
function cell(value) {
  if (value === null || typeof value === "number") return value ?? "";
  const text = asText(value);
  const isFormula = /^\s*[=+\-@]|^[\t\r]/.test(text) && !/^-\d+$/.test(text);
  return `"${isFormula ? "'" : ""}${text.replaceAll('"', '""')}"`;
}

export const toCsv = ({ columns, rows }) => `\ufeff${[columns.map(({ name }) => name), ...rows].map((row) => `${row.map(cell)}\r\n`).join("")}`;

export function toGeoJson(columns, shapes) {
  const names = distinctNames(columns);
  const properties = (row, own) => Object.fromEntries(names.map((name, at) => [name, row[at]]).filter((_, at) => at !== own));
  return JSON.stringify(collection(shapes.map(([geometry, row, own]) => feature(geometry, properties(row, own)))));
}

export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
