// Starts the console, and keeps the page that is in view up to date.

import { pause, repeat, request, watchServer } from "./api.js";
import { refreshCluster } from "./cluster.js";
import { refreshConnectors } from "./connectors.js";
import { $, element, showError } from "./dom.js";
import { readFunctions } from "./editor.js";
import { refreshCatalog, refreshRows, refreshTimeline, showQuery, startExploring } from "./explore.js";
import { drawTables, showLayers } from "./layers.js";
import { createMap, map } from "./map.js";
import { chosenQuery, refreshQueries, suggestSql } from "./queries.js";
import { storeFor } from "./stored.js";
import { editorSql } from "./workspace.js";

const page = () => (["#queries", "#connectors", "#cluster"].includes(location.hash) ? location.hash.slice(1) : "explore");
const onPage = (name, task) => async () => page() === name && task();

function showPage() {
  document.querySelectorAll("[data-page]").forEach((part) => (part.hidden = !part.dataset.page.includes(page())));
  document.querySelectorAll("nav a").forEach((link) => (link.ariaCurrent = link.hash === `#${page()}`));
  if (page() === "queries" && /^\s*(SELECT|WITH)\b/i.test(editorSql())) suggestSql(editorSql());
  if (map) showLayers(page());
}

async function start() {
  showPage();
  document.querySelectorAll("dialog .close").forEach((button) => (button.onclick = () => button.closest("dialog").close()));
  let response;
  while (!(response = await request("settings").catch(() => null))) await pause(1000);
  const settings = await response.json();
  storeFor(settings.user);
  await createMap(settings.tiles);
  startExploring();
  showPage();
  addEventListener("hashchange", showPage);
  $("show-query").onclick = () => {
    location.hash = "#explore";
    showQuery(chosenQuery()).catch((error) => showError($("error"), error));
  };
  const ignore = () => {};
  watchServer();
  readFunctions().catch(ignore);
  repeat(3000, refreshCatalog, (error) => error?.code && showError($("error"), error));
  repeat(2000, onPage("explore", refreshRows), ignore);
  repeat(5000, onPage("explore", refreshTimeline), ignore);
  repeat(15_000, onPage("explore", () => drawTables(true)), ignore);
  repeat(1000, onPage("queries", refreshQueries), (error) => showError($("queries-error"), error));
  repeat(1000, onPage("connectors", refreshConnectors), (error) => showError($("connectors-error"), error));
  repeat(1000, onPage("cluster", refreshCluster), (error) => showError($("cluster-error"), error));
}

start().catch((error) => $("map").replaceChildren(element("p", { className: "error" }, `The console cannot start: ${error.message}`)));
