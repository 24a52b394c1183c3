// Starts the console, and ties its parts together.

import { ask, pause, repeat, request, watchServer } from "./api.js";
import { catalog, readCatalog } from "./catalog.js";
import { refreshCluster } from "./cluster.js";
import { $, element, showError } from "./dom.js";
import { enableDrawing, showRegion } from "./draw.js";
import { restartIfLive, runEditor, stop } from "./editor.js";
import { chooseStreamOf, chooseWindow, chosenStream, conditions, fillForm, writtenSql } from "./form.js";
import { drawHeat } from "./heat.js";
import { createMap, feature, frame, map, setBase, showSources } from "./map.js";
import { refreshQueries } from "./queries.js";
import { showResult } from "./results.js";
import { quoted } from "./sql.js";

const page = () => (["#queries", "#cluster"].includes(location.hash) ? location.hash.slice(1) : "explore");
const onPage = (name, task) => async () => page() === name && task();
const heat = onPage("explore", () => drawHeat(chosenStream(), conditions()));
const heatFailed = (error) => error?.code && $("heat-legend").replaceChildren(error.message);
const redrawHeat = () => heat().catch(heatFailed);

/** The SQL that the form or a scenario has put in the editor. A user's own is run only when they say. */
let offered = null;

function showPage() {
  document.querySelectorAll("[data-page]").forEach((part) => (part.hidden = !part.dataset.page.includes(page())));
  document.querySelectorAll("nav a").forEach((link) => (link.ariaCurrent = link.hash === `#${page()}`));
  $("create").elements.sql.value ||= page() === "queries" ? $("sql").value : "";
  if (map) showSources(["world", "base", ...(page() === "cluster" ? ["cells"] : ["heat", "result", "region"])]);
}

function offerSql(sql, scenario) {
  $("sql").value = offered = sql;
  [...$("scenarios").children].forEach((button) => (button.ariaPressed = button.textContent === scenario));
  runEditor();
  redrawHeat();
}

function fromForm() {
  fillForm();
  if (chosenStream()) offerSql(writtenSql());
}

async function refreshCatalog() {
  const [queries, region] = [JSON.stringify(catalog.queries), JSON.stringify(catalog.region)];
  if (await readCatalog()) setBase(catalog.shapes);
  fillForm();
  if (region !== JSON.stringify(catalog.region)) showRegion();
  if (queries === JSON.stringify(catalog.queries)) return;
  const button = ([name, sql]) => element("button", { onclick: () => (chooseStreamOf(sql), offerSql(sql, name)) }, name);
  $("scenarios").replaceChildren(...catalog.queries.map(button));
  $("running").hidden = !catalog.queries.length;
}

/** Shows where some of the chosen stream's rows are, or else the base map. */
async function frameData() {
  const stream = chosenStream();
  const sample = stream?.location ? await ask(`SELECT ${quoted(stream.location)} FROM ${quoted(stream.name)} [ROWS 2000]`) : [];
  const points = sample.filter(([point]) => point?.coordinates?.[0]).map(([point]) => feature(point));
  frame(points.length ? points : catalog.shapes);
}

async function start() {
  showPage();
  let settings;
  while (!(settings = await request("settings").catch(() => null))) await pause(1000);
  await createMap((await settings.json()).tiles);
  showPage();
  showResult();
  addEventListener("hashchange", showPage);
  $("run").onclick = runEditor;
  $("stop").onclick = stop;
  $("sql").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) runEditor();
  });
  $("form").onsubmit = (event) => event.preventDefault();
  $("form").onchange = ({ target }) => (fromForm(), target.name === "stream" && frameData());
  enableDrawing(() => {
    if ($("sql").value !== offered) restartIfLive();
    else if ($("scenarios").querySelector("[aria-pressed=true]")) runEditor();
    else fromForm();
  });
  map.on("moveend", redrawHeat);
  let isFirst = true;
  const begin = async () => {
    await refreshCatalog();
    if (!isFirst || !(chosenStream() || catalog.shapes.length)) return;
    isFirst = false;
    await frameData();
    const stream = chosenStream();
    const newest = stream ? await ask(`SELECT extract(epoch FROM now() - ${quoted(stream.time)}) FROM ${quoted(stream.name)} [ROWS 1]`) : [];
    newest.forEach(([age]) => chooseWindow(age));
    if (!$("sql").value) fromForm();
  };
  watchServer();
  repeat(3000, begin, (error) => error?.code && showError($("error"), error));
  repeat(1500, heat, heatFailed);
  repeat(1000, onPage("queries", refreshQueries), (error) => showError($("queries-error"), error));
  repeat(1000, onPage("cluster", refreshCluster), (error) => showError($("cluster-error"), error));
}

start().catch((error) => $("map").replaceChildren(element("p", { className: "error" }, `The console cannot start: ${error.message}`)));
