// Drives the console in Chromium. STARDB names the binary, and SCREENSHOTS a folder to leave pictures in.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, readdirSync, rmSync } from "node:fs";
import { request } from "node:http";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { after, test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { chromium } from "playwright-core";

const PATIENCE_MS = 60_000;
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium", args: ["--enable-unsafe-swiftshader"] });
after(() => browser.close());

async function until(read, isDone = Boolean) {
  for (const deadline = Date.now() + PATIENCE_MS; ; await pause(100)) {
    const value = await read();
    if (isDone(value)) return value;
    assert(Date.now() < deadline, `still ${JSON.stringify(value)?.slice(0, 300)}`);
  }
}

async function start(t, flags, { http = "127.0.0.1:0", folder = mkdtempSync(join(tmpdir(), "stardb-")) } = {}) {
  const child = spawn(resolve(process.env.STARDB), [...flags, "--listen", "127.0.0.1:0", "--http", http], { cwd: folder });
  t.after(() => (child.kill("SIGKILL"), rmSync(folder, { recursive: true, force: true, maxRetries: 5 })));
  let log = "";
  [child.stdout, child.stderr].forEach((stream) => stream.on("data", (text) => (log += text)));
  await until(() => log, (text) => text.includes(flags[0] === "demo" ? "psql -h" : "listening"));
  const where = ["-h", "127.0.0.1", "-p", log.match(/listening.*:(\d+)/)[1], "-U", "star", "-XAtq"];
  const sql = (text) => execFileSync("psql", [...where, "-c", text], { env: { ...process.env, PGPASSWORD: "secret" }, encoding: "utf8" }).split("\n").filter(Boolean);
  return { child, folder, sql, http: log.match(/console is at http:..(\S+)/)[1] };
}

async function open(t, server) {
  const page = await browser.newPage({ viewport: { width: 1360, height: 850 } });
  const faults = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => faults.push(error.message));
  await page.route(({ protocol, host }) => protocol.startsWith("http") && host !== server.http, (route) => (faults.push(route.request().url()), route.abort()));
  t.after(() => page.close().then(() => assert.deepEqual(faults, [])));
  await page.goto(`http://${server.http}/`);
  return page;
}

const rows = (page, box = "#table") => page.$$eval(`${box} tbody tr`, (all) => all.map((row) => [...row.cells].map((cell) => cell.textContent).join("|")));
const shows = (page, wanted) => until(() => rows(page), (seen) => String(seen) === String(wanted));
const picture = (page, name) => process.env.SCREENSHOTS && pause(2500).then(() => page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`), fullPage: true }));

async function run(page, sql) {
  await page.click("#sql");
  await page.keyboard.press("Control+A");
  await page.keyboard.type(sql);
  assert.equal(await page.inputValue("#sql"), sql);
  await page.keyboard.press("Control+Enter");
}

const saved = async (page, button) => readFileSync(await (await Promise.all([page.waitForEvent("download"), page.click(button)]))[0].path(), "utf8");

async function draw(page, tool, ...points) {
  await page.click(`[data-tool=${tool}]`);
  for (const [x, y] of points) await page.click("#map canvas", { position: { x, y } });
  return (await page.getAttribute("#tools", "title")).replace("R is ", "");
}

test("the demo's scenarios and drawn regions give what SQL gives", async (t) => {
  const server = await start(t, ["demo", "--nodes", "3"]);
  const page = await open(t, server);
  await page.getByText(/posts: rows in each/).waitFor();
  await picture(page, "start");
  const minute = "date_trunc('minute', now()) - interval '3 minutes'";
  const past = (from, key) => server.sql(`SELECT Count(), ${key}, to_char(minute, 'YYYY-MM-DD"T"HH24:MI:00"Z"') FROM ${from} WHERE loc INSIDE R AND minute = ${minute} GROUP BY 2, minute`);
  for (const [name, expected] of [["hot_topics", past("posts", "topic")], ["taxi_service", past("taxis", "streetName")], ["geofence"]]) {
    await page.getByRole("button", { name }).click();
    const first = await until(() => rows(page), (seen) => seen.length && (expected?.every((row) => seen.includes(row)) ?? seen[0].includes("Point")));
    assert.notEqual(expected?.length, 0);
    await until(() => rows(page), (seen) => String(seen) !== String(first));
    await picture(page, name);
  }

  await page.click("nav >> text=Cluster");
  await until(() => rows(page, "#nodes"), (nodes) => nodes.length === 3);
  const layout = () => String(server.sql("SELECT node, cell FROM star.partitions WHERE stream = 'posts'").sort());
  const before = layout();
  await until(() => pause(900).then(layout), (now) => now !== before);
  await page.getByText(/\d+ cells, \d+ moving/).waitFor();
  await picture(page, "cluster");
  await page.click("nav >> text=Queries");
  await page.getByText('{"query":"geofence"').waitFor();
  await picture(page, "queries");
  await page.click("nav >> text=Explore");

  const [cutoff] = server.sql("SELECT now() - interval '1 minute'");
  const sql = `SELECT topic, Count() FROM posts WHERE loc INSIDE R AND time BEFORE '${cutoff}' GROUP BY 1 ORDER BY 1`;
  const corners = [[400, 150], [620, 330], [380, 380]];
  for (const [tool, points] of [["box", corners.slice(0, 2)], ["circle", [[480, 250], [560, 250]]], ["polygon", [...corners, corners[0]]]]) {
    const expected = server.sql(sql.replace("INSIDE R", `INSIDE ${await draw(page, tool, ...points)}`));
    assert.equal(expected.length, 5);
    await run(page, sql);
    await shows(page, expected);
  }
  await page.selectOption("[name=stream]", "posts");
  await page.selectOption("[name=aggregate]", "top terms");
  await page.getByText("Rows with each term").waitFor();
  await picture(page, "form");
  await page.setViewportSize({ width: 390, height: 800 });
  await picture(page, "phone");
  assert.equal(await page.evaluate("document.documentElement.scrollWidth"), 390);

  // The city stops once a stream is gone, so the geofence comes to rest.
  server.sql("DROP STREAM posts CASCADE");
  await page.click("[data-tool=clear]");
  await page.getByRole("button", { name: "geofence" }).click();
  const fenced = () => server.sql("SELECT vehicle, fare FROM taxis [PARTITION BY vehicle ROWS 1] WHERE loc INSIDE R ORDER BY 1");
  await until(() => rows(page), (seen) => seen.length > 100 && String(seen.map((row) => row.split("|{")[0])) === String(fenced()));

  server.child.kill("SIGINT");
  assert.deepEqual([await once(server.child, "exit"), readdirSync(server.folder)], [[0, null], []]);
});

test("a live query outlasts a restart, and text stays text", async (t) => {
  const markup = "=1+<img src=x onerror=alert(1)>";
  let server = await start(t, ["serve"]);
  const page = await open(t, server);
  await page.getByText("No streams yet").waitFor();
  await picture(page, "empty");
  server.sql(`CREATE STREAM s ("<b>" text, loc geometry); INSERT INTO s VALUES ('${markup}', 'POINT(2 48)')`);
  await shows(page, [`${markup}|1`]);
  await page.getByText(/^s: rows in each/).waitFor();
  await page.selectOption("[name=window]", "all");
  await page.getByText("1 row · live").waitFor();
  assert.equal(await page.locator("img, #results b").count(), 0);

  server.child.kill("SIGKILL");
  await page.getByText("out of date").waitFor();
  server = await start(t, ["serve"], server);
  server.sql(`INSERT INTO s VALUES ('${markup}', 'POINT(3 49)')`);
  await shows(page, [`${markup}|2`]);

  await run(page, `SELECT "<b>", 9007199254740993 AS n, loc FROM s ORDER BY ST_X(loc) LIMIT 1`);
  await shows(page, [`${markup}|9007199254740993|{"type":"Point","coordinates":[2,48]}`]);
  assert((await saved(page, "#csv")).includes(`"'${markup}","9007199254740993"`));
  assert.equal(JSON.parse(await saved(page, "#geojson")).features[0].properties["<b>"], markup);

  for (const [sql, place] of [["SELECT 1\nFROM s WHERE nope > 1", "nope"], ["SELECT 1 FROM s\nGROUP loc", "GROUP"]]) {
    await run(page, sql);
    await until(() => page.locator("#error mark").allTextContents(), ([marked]) => marked === place);
  }
  await picture(page, "error");

  await page.click("nav >> text=Queries");
  await page.fill("#create [name=title]", "<i>q");
  await page.fill("#create [name=sql]", "SELECT Count() FROM s SYNC 1 second");
  await page.click("text=/^Create$/");
  await page.getByText('"rows":[{"count":2}]').waitFor();
  page.once("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Drop <i>q" }).click();
  await page.getByText("No continuous queries yet").waitFor();
});

test("a live query keeps its columns apart, follows the region, and outlasts a stop and a pause", async (t) => {
  let server = await start(t, ["serve"]);
  server.sql("CREATE STREAM s (a int, b int, loc geometry); INSERT INTO s VALUES (1, 10, 'POINT(2 48)'), (3, 30, 'POINT(4 50)'); CREATE REGION r AS bbox(0, 0, 60, 60)");
  const page = await open(t, server);
  await page.getByText(/· live/).waitFor();
  await run(page, "SELECT sum(a), sum(b), ST_Point(1, 1) FROM s WHERE loc INSIDE R SYNC 1 second");
  await page.getByText(/1 row · live, /).waitFor();
  const sums = (wanted) => until(() => rows(page), ([row]) => row?.startsWith(wanted));
  await sums("4|40|");
  assert.deepEqual(JSON.parse(await saved(page, "#geojson")).features[0].properties, { sum: 4, sum_2: 40 });

  server.child.kill("SIGTERM");
  await Promise.all([once(server.child, "exit"), page.getByText("out of date").waitFor(), page.getByText("Reconnecting", { exact: true }).waitFor()]);
  server = await start(t, ["serve"], server);
  server.sql("INSERT INTO s VALUES (5, 50, 'POINT(3 49)')");
  await sums("9|90|");
  server.child.kill("SIGSTOP");
  await Promise.all([page.getByText("out of date").waitFor(), page.getByText("Reconnecting", { exact: true }).waitFor()]);
  server.child.kill("SIGCONT");
  await page.getByText(/1 row · live, /).waitFor();

  const [inside] = server.sql(`SELECT sum(a), sum(b) FROM s WHERE loc INSIDE ${await draw(page, "box", [420, 200], [600, 300])}`);
  assert.equal(inside, "5|50");
  await sums(`${inside}|`);
});

test("a Dstream lists only what has left, and a count colours the shapes of any text column", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  server.sql(`CREATE STREAM s (vehicle int, loc geometry); INSERT INTO s VALUES (1, 'POINT(1 1)'), (2, 'POINT(3 1)'), (3, 'POINT(3 1)');
    CREATE CONTINUOUS QUERY exits AS SELECT Dstream(vehicle) FROM s [PARTITION BY vehicle ROWS 1] WHERE loc INSIDE bbox(0, 0, 6, 2);
    CREATE TABLE areas (town_name text, ward_name text, geom geometry);
    INSERT INTO areas VALUES ('north', 'a', bbox(0, 0, 2, 2)), ('north', 'b', bbox(2, 0, 4, 2)), ('south', 'c', bbox(4, 0, 6, 2))`);
  const page = await open(t, server);
  await page.getByText(/· live/).waitFor();
  await page.getByRole("button", { name: "exits" }).click();
  await page.getByText("0 rows · live").waitFor();
  server.sql("INSERT INTO s VALUES (2, 'POINT(9 9)')");
  await shows(page, ["2"]);

  for (const [column, expected] of [["ward_name", [["a", 1, "Polygon"], ["b", 2, "Polygon"]]], ["town_name", [["north", 3, "MultiPolygon"]]]]) {
    await run(page, `SELECT ${column}, Count() FROM s JOIN areas ON loc INSIDE geom GROUP BY 1 ORDER BY 1`);
    await shows(page, expected.map(([name, count]) => `${name}|${count}`));
    const { features } = JSON.parse(await saved(page, "#geojson"));
    assert.deepEqual(features.map(({ properties, geometry }) => [properties[column], properties.count, geometry.type]), expected);
  }
});

test("it has the users and rights of SQL, and other sites cannot drive it", async (t) => {
  const server = await start(t, ["serve", "--in-memory", "--password", "secret"]);
  server.sql("CREATE USER viewer PASSWORD 'pä:ss' READ ONLY");
  const own = { authorization: `Basic ${btoa("star:secret")}`, "content-type": "application/sql" };
  const status = async (headers) => (await once(request(`http://${server.http}/sql`, { method: "POST", agent: false, headers: { ...own, ...headers } }).end("SELECT 1"), "response"))[0].resume().statusCode;
  const requests = [{}, { authorization: "" }, { origin: "http://other.test" }, { origin: "null" }, { host: "other.test" }, { "content-type": "text/plain" }];
  assert.deepEqual(await Promise.all(requests.map(status)), [200, 401, 403, 403, 403, 400]);

  const page = await open(t, server);
  for (const password of ["secret", "pä:ss"]) {
    await page.fill("[name=user]", "viewer");
    await page.fill("[name=password]", password);
    await page.press("[name=password]", "Enter");
    await page.getByText(password === "secret" ? "password authentication failed" : "No streams yet").waitFor();
  }
  await run(page, "CREATE TABLE t (n int)");
  await page.getByText('user "viewer" is read-only').waitFor();
});
