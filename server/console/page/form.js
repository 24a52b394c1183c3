// The form that writes a query.

import { catalog } from "./catalog.js";
import { $, offer } from "./dom.js";
import { region } from "./draw.js";
import { literal, name } from "./sql.js";

const CUTS = ["minute", "hour", "date"];
const NUMBERS = ["int2", "int4", "int8", "float4", "float8", "numeric"];
const fields = $("form").elements;

export const chosenStream = () => catalog.streams.find((stream) => stream.name === fields.stream.value);

/** Chooses the stream that some SQL reads first. */
export function chooseStreamOf(sql) {
  const read = sql.match(/\bFROM\s+(\w+)/i)?.[1].toLowerCase();
  if (catalog.streams.some((stream) => stream.name === read)) fields.stream.value = read;
  fillForm();
}

export function fillForm() {
  offer(fields.stream, catalog.streams.map((stream) => stream.name));
  const stream = chosenStream();
  $("form").hidden = !stream;
  $("no-streams").hidden = Boolean(stream);
  if (!stream) return;
  const named = (types) => stream.columns.filter((column) => types.includes(column.type) && column.name !== stream.keywords).map((column) => name(column.name));
  const labels = named(["text", "varchar", "bool"]);
  offer(fields.group, [...labels, ...CUTS, ...labels.map((label) => `${label}, minute`), ...named(NUMBERS.slice(0, 3)), ["", "nothing"]]);
  const figures = named(NUMBERS).flatMap((column) => ["avg", "sum", "min", "max"].map((aggregate) => `${aggregate}(${column})`));
  offer(fields.aggregate, [["Count()", "count"], ...(stream.keywords ? [["topk_counts(10)", "top terms"]] : []), ...figures]);
  fields.keywords.disabled = !stream.keywords;
}

/** Chooses the shortest time that has rows, given how many seconds old the newest is. */
export function chooseWindow(age) {
  fields.window.selectedIndex = [60, 600, 3600, 86_400, Infinity].findIndex((seconds) => 2 * age < seconds);
}

/** The conditions on time and text. */
export function conditions() {
  const [stream, window, keywords] = [chosenStream(), fields.window.value, fields.keywords.value.trim()];
  if (!stream) return [];
  const all = [window && `${name(stream.time)} AFTER '${window} ago'`, stream.keywords && keywords && `${name(stream.keywords)} CONTAINS ${literal(keywords)}`];
  return all.filter(Boolean);
}

export function writtenSql() {
  const [stream, group, aggregate, sync] = [chosenStream(), fields.group.value, fields.aggregate.value, fields.sync.value];
  const where = [...(stream.location && (region || catalog.region) ? [`${name(stream.location)} INSIDE R`] : []), ...conditions()];
  const isRanked = !aggregate.startsWith("topk") && !CUTS.some((cut) => group.endsWith(cut));
  const lines = [
    `SELECT ${[group, aggregate].filter(Boolean).join(", ")}`,
    `FROM ${name(stream.name)}`,
    where.length && `WHERE ${where.join("\n  AND ")}`,
    group && `GROUP BY ${group}\nORDER BY ${isRanked ? `2 DESC, 1` : group}`,
    sync && `SYNC ${sync}`,
  ];
  return lines.filter(Boolean).join("\n");
}
