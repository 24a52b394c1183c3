// Loads a file that is dropped on the page or chosen. The server first says how it would read it.

import { ask, request } from "./api.js";
import { $, counted, offer, showError, table, update } from "./dom.js";

const form = $("upload").querySelector("form");
const fields = form.elements;
let file = null;
/** The server's latest report on the file. */
let report = null;
let asking = null;
let isLoading = false;

/** The fields are the flags of `stardb load`. A longitude counts once it has a latitude. */
function parameters() {
  const given = [...new FormData(form)].filter(([, value]) => value.trim());
  const hasPair = fields.lon.value && fields.lat.value;
  const flags = given.filter(([key]) => hasPair || !["lon", "lat"].includes(key));
  return [["file", file.name], ...flags.map(([key, value]) => [key, fields[key].type === "checkbox" ? "" : value.trim()])];
}

async function send(more, signal) {
  const headers = { "Content-Type": "application/octet-stream" };
  const response = await request(`load?${new URLSearchParams([...parameters(), ...more])}`, { method: "POST", headers, body: file, signal });
  return response.json();
}

function skippedText({ skipped, reasons }) {
  return skipped ? [`${counted(skipped, "bad row")} left out, such as:`, ...reasons] : [];
}

function showReport() {
  const { headers, columns, problem, create, into } = report;
  ["lon", "lat", "shape"].forEach((key) => offer(fields[key], [["", "as chosen"], ...headers]));
  $("headers").replaceChildren(...headers.map((header) => new Option(header)));
  fields.into.placeholder = into ?? "";
  showError($("upload-error"), problem && { message: problem });
  $("upload-state").textContent = columns.length ? `${report.summary}${problem ? "" : ` It has ${counted(report.rows, "row")}.`}` : "";
  update($("upload-plan"), ...(columns.length ? [table(["Column", "Type", "Read"], columns)] : []));
  $("upload-notes").textContent = [...report.notes, ...skippedText(report)].join("\n");
  $("upload-create").value = create ?? "";
  $("upload-definition").hidden = !create;
  $("load").disabled = Boolean(problem);
}

async function preview() {
  asking?.abort();
  const own = (asking = new AbortController());
  $("load").disabled = true;
  $("upload-state").textContent = "Reading the file…";
  try {
    report = await send([["preview", ""]], own.signal);
    showReport();
  } catch (error) {
    if (own.signal.aborted) return;
    $("upload-state").textContent = "";
    showError($("upload-error"), error);
  }
}

async function load() {
  $("load").disabled = isLoading = true;
  $("upload-state").textContent = "Loading…";
  try {
    if (report.create && $("upload-create").value !== report.create) await ask($("upload-create").value);
    report = await send([]);
    if (!report.problem) return true;
    showReport();
  } catch (error) {
    $("upload-state").textContent = "Nothing is loaded.";
    $("load").disabled = false;
    showError($("upload-error"), error);
  } finally {
    isLoading = false;
  }
  return false;
}

function open(files) {
  if (!files.length || isLoading) return;
  [file] = files;
  form.reset();
  $("upload-title").textContent = `Load ${file.name}${files.length > 1 ? ", the first of the files" : ""}`;
  report = { headers: [], columns: [], notes: [] };
  showReport();
  $("upload").showModal();
  preview();
}

/** `loaded` gets the name of the stream or table, and a sentence about it. */
export function enableUpload(loaded) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  $("zones").replaceChildren(...Intl.supportedValuesOf("timeZone").map((zone) => new Option(zone)));
  document.querySelectorAll(".choose-file").forEach((button) => (button.onclick = () => $("file").click()));
  $("file").onchange = () => {
    open([...$("file").files]);
    $("file").value = "";
  };
  addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dropping");
  });
  addEventListener("dragleave", ({ relatedTarget }) => relatedTarget || document.body.classList.remove("dropping"));
  const drop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    event.stopPropagation();
    document.body.classList.remove("dropping");
    open([...event.dataTransfer.files]);
  };
  addEventListener("drop", drop, { capture: true });
  form.onchange = ({ target }) => target.name && !isLoading && preview();
  $("upload-create").oninput = () => ($("load").disabled = isLoading);
  $("upload").onclose = () => asking?.abort();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (!(await load())) return;
    $("upload").close();
    loaded(report.into, `Loaded ${counted(report.rows, "row")} into ${report.into}${report.skipped ? `, and left out ${counted(report.skipped, "bad row")}` : ""}.`);
  };
}
