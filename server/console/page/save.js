// Saves the drawn shape as a region, as a zone in a table, or as a geofence.

import { ask } from "./api.js";
import { TEXTS, catalog, keysOf } from "./catalog.js";
import { $, offer, showError } from "./dom.js";
import { region } from "./draw.js";
import { chosenStream } from "./form.js";
import { literal, name, typedName } from "./sql.js";

const form = $("save").querySelector("form");
const fields = form.elements;

function zoneSql(tableName, title) {
  const table = catalog.tables.find((own) => own.name === tableName);
  const label = table?.labels.find(({ type }) => TEXTS.includes(type))?.name ?? "name";
  const insert = `INSERT INTO ${name(tableName)} (${name(label)}, ${name(table?.spatial ?? "geom")}) VALUES (${literal(title)}, ${region.sql})`;
  return catalog.relations.has(tableName) ? insert : `CREATE TABLE ${name(tableName)} (name text, geom geometry(Geometry, 4326));\n${insert}`;
}

/** A geofence has a table of its own, to which more zones can be added. */
function statements() {
  const title = fields.title.value.trim();
  if (fields.kind.value === "region") return `CREATE REGION ${name(typedName(title))} AS ${region.sql}`;
  if (fields.kind.value === "zone") return zoneSql(typedName(fields.table.value), title);
  const zones = `${typedName(title)}_zones`;
  const crossings = `crossings(${[chosenStream().name, fields.key.value, zones, "name"].map(literal).join(", ")})`;
  return `${zoneSql(zones, title)};\nCREATE CONTINUOUS QUERY ${name(typedName(title))} AS SELECT * FROM ${crossings}`;
}

function showChoices() {
  form.querySelectorAll("[data-kind]").forEach((label) => (label.hidden = label.dataset.kind !== fields.kind.value));
  $("save-sql").textContent = fields.title.value.trim() ? statements() : "";
}

function open() {
  const stream = chosenStream();
  const keys = stream?.location ? keysOf(stream) : [];
  offer(fields.key, keys);
  $("zone-tables").replaceChildren(...catalog.tables.map((table) => new Option(table.name)));
  fields.kind.options[0].disabled = !keys.length;
  if (fields.kind.selectedOptions[0].disabled) fields.kind.value = "zone";
  fields.title.value = "";
  showError($("save-error"));
  showChoices();
  $("save").showModal();
}

/** `saved` gets the name of the new query, if the shape has become a geofence. */
export function enableSaving(saved) {
  $("save-shape").onclick = open;
  form.oninput = showChoices;
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      await ask(statements());
    } catch (error) {
      return showError($("save-error"), error);
    }
    $("save").close();
    saved(fields.kind.value === "geofence" ? typedName(fields.title.value) : null);
  };
}
