// Finds the shapes of a result's rows: their own, or those that one of its columns names in a table.

import { ask } from "./api.js";
import { TEXTS, catalog } from "./catalog.js";
import { isGeometry } from "./dom.js";
import { constant, literal, name, quoted } from "./sql.js";

const SAMPLE_VALUES = 50;
const MAX_CANDIDATES = 100;
const MAX_NAME_LENGTH = 200;
const MAX_NAMES = 20_000;

const valuesOf = (rows, at) => [...new Set(rows.map((row) => row[at]))].filter((value) => ["string", "number"].includes(typeof value) && String(value).length <= MAX_NAME_LENGTH);

function collected(geometries) {
  if (geometries.length === 1) return geometries[0];
  const kinds = new Set(geometries.map(({ type }) => type.replace("Multi", "")));
  if (kinds.size > 1 || kinds.has("GeometryCollection")) return { type: "GeometryCollection", geometries };
  const parts = geometries.flatMap(({ type, coordinates }) => (type.startsWith("Multi") ? coordinates : [coordinates]));
  return { type: `Multi${[...kinds][0]}`, coordinates: parts };
}

/** Each column of the result with each column of a table that may have its values. Numbers need the same name. */
function candidatesOf({ columns, rows }, sql) {
  const all = columns.flatMap((column, at) => {
    const sample = valuesOf(rows, at).slice(0, SAMPLE_VALUES);
    const isText = sample.every((value) => typeof value === "string");
    if (!sample.length || /^(date|time)/.test(column.type)) return [];
    return catalog.tables.flatMap((table) => {
      const isRead = sql.toLowerCase().includes(table.name.toLowerCase());
      const fits = (label) => (TEXTS.includes(label.type) ? isText : isRead && label.name === column.name && sample.every(Number.isInteger));
      return table.labels.filter(fits).map((label) => ({ at, sample, table, label: label.name, rank: 2 * (label.name === column.name) + isRead }));
    });
  });
  return all.sort((a, b) => b.rank - a.rank).slice(0, MAX_CANDIDATES);
}

/** The candidate that has most of a sample of the values. One of the same name, in a table that the SQL reads, goes first. */
async function namingOf(result, sql) {
  const candidates = candidatesOf(result, sql);
  if (!candidates.length) return null;
  const count = ({ table, label, sample }, number) =>
    `SELECT ${number}, count(DISTINCT ${quoted(label)}) FROM ${quoted(table.name)} WHERE ${quoted(label)} IN (${sample.map(constant)})`;
  const counts = await ask(candidates.map(count).join(" UNION ALL "));
  const fitting = counts.map(([number, found]) => ({ ...candidates[number], found })).filter(({ found, sample }) => 2 * found > sample.length);
  return fitting.sort((a, b) => b.rank - a.rank || b.found - a.found)[0] ?? null;
}

/** The shapes for the results of one run, each asked for once. */
export class Places {
  #sql;
  #naming;
  #shapes = new Map();

  constructor(sql) {
    this.#sql = sql;
  }

  /** For each row that has a shape: that, the row, and the position of the shape in it or -1. */
  async of(result) {
    const { columns, rows } = result;
    const own = columns.findIndex((_, at) => rows.some((row) => isGeometry(row[at])));
    if (own >= 0) return rows.filter((row) => isGeometry(row[own])).map((row) => [row[own], row, own]);
    if (!rows.length) return [];
    this.#naming ??= namingOf(result, this.#sql);
    const naming = await this.#naming;
    if (!naming) return [];
    await this.#fetch(naming, valuesOf(rows, naming.at).slice(0, MAX_NAMES));
    return rows.map((row) => [this.#shapes.get(row[naming.at]), row, -1]).filter(([shape]) => shape);
  }

  /** Shapes with one value count as one. */
  async #fetch({ table, label }, values) {
    const missing = values.filter((value) => !this.#shapes.has(value));
    if (!missing.length) return;
    const list = literal(`{${missing.map((value) => JSON.stringify(String(value)))}}`);
    const rows = await ask(`SELECT ${name(label)}, ${table.shape()} FROM ${name(table.name)} WHERE ${name(label)} = ANY (${list})`);
    const groups = Map.groupBy(rows.filter(([, shape]) => shape), ([value]) => value);
    missing.forEach((value) => this.#shapes.set(value, groups.has(value) ? collected(groups.get(value).map(([, shape]) => shape)) : null));
  }
}
