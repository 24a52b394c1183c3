// The form that writes a query.

import { FRACTIONS, INTEGERS, TEXTS, catalog, isIdName } from "./catalog.js";
import { $, offer } from "./dom.js";
import { region } from "./draw.js";
import { instant, literal, name } from "./sql.js";
import { until } from "./timeline.js";

const CUTS = ["minute", "hour", "date"];
/** So many of a table's columns are offered as the names of its zones. */
const ZONE_LABELS = 6;
const MAX_GROUPS = 500;
const fields = $("form").elements;

export const chosenStream = () => catalog.streams.find((stream) => stream.name === fields.stream.value);

export const chosenKeywords = () => (chosenStream()?.keywords ? fields.keywords.value.trim() : "");

/** How long the chosen time is, or 0 for all. */
export const windowSeconds = () => Number(fields.window.value);

const windowText = () => fields.window.selectedOptions[0].text;

export function chooseStream(stream) {
  fillForm();
  if (catalog.streams.some((own) => own.name === stream)) fields.stream.value = stream;
  fillForm();
}

/** The ways to count by a table's shapes. A choice's value is JSON, which the value of no other starts like. */
function zoneChoices(table) {
  const labels = table.labels.slice(0, ZONE_LABELS).map((label) => label.name);
  return (labels.length ? labels : [table.spatial]).map((label) => [JSON.stringify([table.name, label]), `zones of ${table.name}: ${label}`]);
}

export function fillForm() {
  offer(fields.stream, catalog.streams.map((stream) => stream.name));
  const stream = chosenStream();
  $("form").hidden = !stream;
  $("no-streams").hidden = Boolean(stream);
  if (!stream) return;
  const having = (types) => stream.columns.filter((column) => types.includes(column.type) && (column.name !== stream.keywords || isIdName(column.name)));
  const labels = having([...TEXTS, "bool"]).map((column) => name(column.name));
  const numbers = having(INTEGERS).map((column) => name(column.name));
  const zones = stream.location ? catalog.tables.flatMap(zoneChoices) : [];
  offer(fields.group, [...labels, ...CUTS, ...labels.map((label) => `${label}, minute`), ...numbers, ...zones, ["", "nothing"]]);
  const measures = having([...INTEGERS, ...FRACTIONS]).filter((column) => !isIdName(column.name));
  const figures = measures.flatMap((column) => ["avg", "sum", "min", "max"].map((aggregate) => `${aggregate}(${name(column.name)})`));
  offer(fields.aggregate, [["count(*)", "count"], ...(stream.keywords ? [["topk_counts(10)", "top terms"]] : []), ...figures]);
  fields.keywords.disabled = !stream.keywords;
}

/** Chooses the shortest time that is longer than some seconds. */
export function chooseWindow(seconds) {
  fields.window.selectedIndex = [...fields.window.options].findIndex(({ value }) => !value || Number(value) > seconds);
}

/** The conditions on time and text. `prefix` goes before each column. */
export function conditions(prefix = "") {
  const stream = chosenStream();
  const time = prefix + name(stream.time);
  const all = [];
  if (until === null && windowSeconds()) all.push(`${time} AFTER '${windowText()} ago'`);
  if (until !== null && windowSeconds()) all.push(`${time} >= '${instant(until - 1000 * windowSeconds())}'`);
  if (until !== null) all.push(`${time} < '${instant(until)}'`);
  if (chosenKeywords()) all.push(`${prefix}${name(stream.keywords)} CONTAINS ${literal(chosenKeywords())}`);
  return all;
}

/** The same conditions as the filters of a tile. Its `after` leaves the bound out, so that is a microsecond earlier. */
export function tileFilters() {
  const filters = {};
  if (until === null && windowSeconds()) filters.after = `${windowText()} ago`;
  if (until !== null && windowSeconds()) filters.after = instant(until - 1000 * windowSeconds() - 1).replace("+00", "999+00");
  if (until !== null) filters.before = instant(until);
  if (chosenKeywords()) filters.contains = chosenKeywords();
  return filters;
}

/** What to group by, and what to read. With zones, the stream is `s` and their table `z`. */
function grouping(stream) {
  if (!fields.group.value.startsWith("[")) return { group: fields.group.value, from: name(stream.name), prefix: "" };
  const [tableName, label] = JSON.parse(fields.group.value);
  const table = catalog.tables.find((own) => own.name === tableName);
  const from = `${name(stream.name)} s\nJOIN ${name(table.name)} z ON s.${name(stream.location)} INSIDE ${table.shape("z.")}`;
  return { group: label === table.spatial ? table.shape("z.") : `z.${name(label)}`, from, prefix: "s." };
}

export function writtenSql() {
  const stream = chosenStream();
  const { group, from, prefix } = grouping(stream);
  const isTerms = fields.aggregate.value.startsWith("topk");
  const aggregate = isTerms ? fields.aggregate.value : fields.aggregate.value.replace(/\((?!\*)/, `(${prefix}`);
  const shape = region?.sql ?? (catalog.region && "R");
  const where = [...(stream.location && shape ? [`${prefix}${name(stream.location)} INSIDE ${shape}`] : []), ...conditions(prefix)];
  const isRanked = !isTerms && !CUTS.some((cut) => group.split(", ").includes(cut));
  const lines = [
    `SELECT ${[group, aggregate].filter(Boolean).join(", ")}`,
    `FROM ${from}`,
    where.length && `WHERE ${where.join("\n  AND ")}`,
    group && `GROUP BY ${group}\nORDER BY ${isRanked ? "2 DESC, 1" : group}`,
    group && isRanked && !prefix && `LIMIT ${MAX_GROUPS}`,
    until === null && fields.sync.value && `SYNC ${fields.sync.value}`,
  ];
  return lines.filter(Boolean).join("\n");
}
