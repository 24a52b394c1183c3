// Starts servers and drives their consoles in Chromium. STARDB names the binary, and SCREENSHOTS a folder to leave pictures in.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { after } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { chromium } from "playwright-core";

const PATIENCE_MS = Number(process.env.PATIENCE_MS ?? 90_000);
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium", args: ["--enable-unsafe-swiftshader"] });
after(() => browser.close());

/** The map is drawn without a graphics card, so a small one is much quicker. */
const DESKTOP = process.env.SCREENSHOTS ? { width: 1360, height: 850 } : { width: 1000, height: 720 };
export const PHONE = { viewport: { width: 390, height: 800 }, hasTouch: true, isMobile: true };

export async function until(read, isDone = Boolean) {
  for (const deadline = Date.now() + PATIENCE_MS; ; await pause(100)) {
    const value = await read();
    if (isDone(value)) return value;
    assert(Date.now() < deadline, `still ${JSON.stringify(value)?.slice(0, 300)}`);
  }
}

export const becomes = (read, wanted) => until(read, (seen) => JSON.stringify(seen) === JSON.stringify(wanted));

export const scratch = () => mkdtempSync(join(tmpdir(), "stardb-"));

export async function start(t, flags, { http = "127.0.0.1:0", folder = scratch() } = {}) {
  const child = spawn(resolve(process.env.STARDB), [...flags, "--listen", "127.0.0.1:0", "--http", http], { cwd: folder });
  t.after(() => (child.kill("SIGKILL"), rmSync(folder, { recursive: true, force: true, maxRetries: 5 })));
  let log = "";
  [child.stdout, child.stderr].forEach((stream) => stream.on("data", (text) => (log += text)));
  await until(() => log, (text) => text.includes(flags[0] === "demo" ? "psql -h" : "listening"));
  const where = ["-h", "127.0.0.1", "-p", log.match(/listening.*:(\d+)/)[1], "-U", "star", "-XAtq"];
  const sql = (text) => execFileSync("psql", [...where, "-c", text], { env: { ...process.env, PGPASSWORD: "secret" }, encoding: "utf8" }).split("\n").filter(Boolean);
  const url = log.match(/console is at (\S+)/)[1];
  return { child, folder, sql, url, http: new URL(url).host };
}

/** A page fails its test if a script throws, or if it asks any host but the server and the `others`. */
export async function open(t, server, { others = [], ...options } = {}) {
  const page = await browser.newPage({ viewport: DESKTOP, ignoreHTTPSErrors: true, ...options });
  const faults = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
  page.on("request", (request) => {
    const { protocol, host } = new URL(request.url());
    if (protocol.startsWith("http") && ![server.http, ...others].includes(host)) faults.push(request.url());
  });
  t.after(async () => {
    await page.close();
    assert.deepEqual(faults, []);
  });
  await page.goto(server.url);
  return page;
}

export const rows = (page, box = "#table") => page.$$eval(`${box} tbody tr`, (all) => all.map((row) => [...row.cells].map((cell) => cell.textContent).join("|")));

export const shows = (page, wanted) => becomes(() => rows(page), wanted);

export const picture = (page, name) => process.env.SCREENSHOTS && pause(2500).then(() => page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true }));

export const editorSql = (page, box = "#sql") => page.$$eval(`${box} .cm-line`, (lines) => lines.map((line) => line.textContent).join("\n"));

export async function type(page, sql, box = "#sql") {
  await page.click(`${box} .cm-content`);
  await page.keyboard.press("Control+A");
  await page.keyboard.type(sql);
  await becomes(() => editorSql(page, box), sql);
}

export async function run(page, sql) {
  await type(page, sql);
  await page.keyboard.press("Control+Enter");
}

export const saved = async (page, button) => readFileSync(await (await Promise.all([page.waitForEvent("download"), page.click(button)]))[0].path(), "utf8");

/** Calls a function in the page with its map. */
export const withMap = (page, use, argument) => page.evaluate(`import("./map.js").then(({ map }) => (${use})(map, ${JSON.stringify(argument)}))`);

export const pixelOf = (page, place) => withMap(page, (map, own) => ({ ...map.project(own) }), place);

/** Draws a shape with clicks at some longitudes and latitudes. */
export async function draw(page, tool, ...places) {
  await page.click(`[data-tool=${tool}]`);
  for (const place of places) await page.click("#map canvas", { position: await pixelOf(page, place) });
}
