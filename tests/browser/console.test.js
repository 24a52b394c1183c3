// The console in Chromium, by real keys and buttons, with its values checked against psql's.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { createServer, request } from "node:http";
import { test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { PHONE, becomes, draw, editorSql, open, picture, pixelOf, rows, run, saved, scratch, shows, start, type, until, withMap } from "./harness.js";

const MARKUP = "=1+<img src=x onerror=alert(1)>";
const legend = (page) => page.textContent("#rows-legend");
const withoutSync = (sql) => sql.replace(/\s*SYNC .*/, "");
const lookAt = (page, center, zoom) => withMap(page, (map, view) => void map.jumpTo(view), { center, zoom });

test("the demo's scenarios and drawn shapes give what SQL gives", async (t) => {
  const server = await start(t, ["demo", "--nodes", "3"]);
  const page = await open(t, server);
  await page.getByText(/posts: about [\d,]+ rows in view/).waitFor();
  await picture(page, "start");
  const minute = "date_trunc('minute', now()) - interval '3 minutes'";
  const iso = (column) => `to_char(${column}, 'YYYY-MM-DD"T"HH24:MI:00"Z"')`;
  const past = (from, key) => server.sql(`SELECT Count(), ${key}, ${iso("minute")} FROM ${from} WHERE loc INSIDE R AND minute = ${minute} GROUP BY 2, minute`);
  const rolledUp = server.sql(`SELECT ${iso("minute")}, district, count(DISTINCT vehicle) FROM taxis WHERE minute = ${minute} AND district IS NOT NULL GROUP BY minute, district`);
  for (const [name, expected] of [["hot_topics", past("posts", "topic")], ["taxi_service", past("taxis", "streetName")], ["roll_up", rolledUp]]) {
    await page.getByRole("button", { name }).click();
    assert.notEqual(expected.length, 0);
    await until(() => rows(page), (seen) => expected.every((row) => seen.includes(row)));
    await picture(page, name);
  }
  await page.getByRole("button", { name: "border_crossings" }).click();
  const first = await until(() => rows(page), ([row]) => /POINT.*\|(enter|exit)$/.test(row));
  await until(() => rows(page), (seen) => seen.indexOf(first[0]) > 0);
  await picture(page, "crossings");

  await page.click("nav >> text=Cluster");
  await until(() => rows(page, "#nodes"), (nodes) => nodes.length === 3);
  const layout = () => String(server.sql("SELECT node, cell FROM star.partitions WHERE stream = 'posts'").sort());
  const before = layout();
  await until(() => pause(900).then(layout), (now) => now !== before);
  await page.getByText(/\d+ cells, \d+ moving/).waitFor();
  await picture(page, "cluster");
  await page.click("nav >> text=Queries");
  await until(() => rows(page, "#messages"), ([row]) => /\|(enter|exit)$/.test(row));
  await picture(page, "queries");
  await page.click("nav >> text=Explore");

  // The city stops once a stream is gone, so the answers come to rest.
  server.sql("DROP STREAM posts CASCADE");
  await page.getByRole("button", { name: "geofence" }).click();
  const fenced = () => server.sql("SELECT vehicle, fare FROM taxis [PARTITION BY vehicle ROWS 1] WHERE loc INSIDE R ORDER BY 1");
  await until(() => rows(page), (seen) => seen.length > 50 && String(seen.map((row) => row.split("|POINT")[0])) === String(fenced()));
  assert.equal(await page.inputValue("#measure"), "fare");

  await run(page, "SELECT district, Count() FROM taxis WHERE loc INSIDE R GROUP BY 1 ORDER BY 1");
  await lookAt(page, [-73.975, 40.738], 11.5);
  const corners = [[-73.99, 40.745], [-73.955, 40.73], [-73.992, 40.725]];
  for (const [tool, places, word] of [["box", corners.slice(0, 2), "bbox("], ["circle", corners.slice(0, 2), "circle("], ["polygon", [...corners, corners[0]], "POLYGON"]]) {
    await draw(page, tool, ...places);
    const sql = await until(() => editorSql(page), (text) => text.includes(word));
    await page.click("#run");
    await until(() => rows(page), (seen) => seen.length > 1 && String(seen) === String(server.sql(sql)).replace(/(^|,)\|/, "$1null|"));
  }

  server.child.kill("SIGINT");
  assert.deepEqual([await once(server.child, "exit"), readdirSync(server.folder)], [[0, null], []]);
});

/** Drops a file on the page, as from a file manager. */
async function drop(page, name, text) {
  const dataTransfer = await page.evaluateHandle(([name, text]) => {
    const transfer = new globalThis.DataTransfer();
    transfer.items.add(new File([text], name));
    return transfer;
  }, [name, text]);
  for (const event of ["dragover", "drop"]) await page.dispatchEvent("main", event, { dataTransfer });
}

test("a dropped file is corrected and loaded, and its history can be looked into", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  const page = await open(t, server);
  await page.getByText("Start with a file of positions").waitFor();
  await picture(page, "empty");
  // Fifty vans drive east for two hours, each on a street of its own.
  const line = (van, minute) => `03/04/2024 ${10 + Math.floor(minute / 60)}:${String(minute % 60).padStart(2, "0")};${van};${13 + minute / 400};${52 + van / 200};${van === 7 ? MARKUP : "ok"}`;
  const lines = Array.from({ length: 6000 }, (_, at) => line(at % 50, Math.floor(at / 50)));
  await drop(page, "Vans.csv", ["seen;van;lon;lat;note", ...lines, "03/04/2024 10:00;1;east;52;ok"].join("\n"));
  await page.locator("#upload-error", { hasText: "--date-order" }).waitFor();
  assert(await page.isDisabled("#load"));
  await page.selectOption("[name=date-order]", "day first");
  await page.locator("#upload-error", { hasText: "line 6002" }).waitFor();
  await page.check("[name=skip]");
  await page.getByText("It has 6,000 rows").waitFor();
  assert.deepEqual(server.sql("SELECT count(*) FROM star.streams"), ["0"]);
  await picture(page, "upload");
  await page.click("#load");
  await page.getByText("Loaded 6,000 rows into vans, and left out 1 bad row.").waitFor();
  assert.deepEqual(server.sql("SELECT count(*), min(time), max(ST_Y(loc)) FROM vans"), ["6000|2024-04-03 10:00:00+00|52.245"]);
  await until(() => legend(page), (text) => /vans: .*6,000 rows in view/.test(text));
  await picture(page, "loaded");

  await lookAt(page, [13.1, 52.035], 13);
  await until(() => legend(page), (text) => /vans: \d+ rows in view/.test(text));
  await page.click("#map canvas", { position: await pixelOf(page, [13.1, 52.035]) });
  await becomes(() => page.locator(".maplibregl-popup dd").allTextContents(), ["2024-04-03T10:40:00Z", "POINT(13.1 52.035)", "7", "13.1", "52.035", MARKUP]);
  assert.equal(await page.locator("img").count(), 0);
  await picture(page, "popup");
  await page.getByRole("button", { name: "Track of van 7" }).click();
  await shows(page, ["7|120|2024-04-03T10:00:00Z|2024-04-03T11:59:00Z|LineString"]);
  await until(() => withMap(page, (map) => [[13, 52.035], [13.2975, 52.035]].every((end) => map.getBounds().contains(end))));
  await picture(page, "track");

  await page.focus("#moment");
  await page.keyboard.press("ArrowLeft");
  await shows(page, ["7|119|2024-04-03T10:00:00Z|2024-04-03T11:58:00Z|LineString"]);

  await lookAt(page, [13.15, 52.12], 8.5);
  await page.selectOption("[name=group]", "nothing");
  await page.selectOption("[name=window]", "10 minutes");
  await page.focus("#moment");
  for (const key of ["Home", "ArrowRight", "ArrowRight"]) await page.keyboard.press(key);
  await shows(page, ["150"]);
  assert.deepEqual(server.sql(await editorSql(page)), ["150"]);
  await page.click("#play");
  await shows(page, ["500"]);
  await page.getByRole("button", { name: "Pause" }).click();
  await becomes(() => legend(page), "vans: 500 rows in view");
  await picture(page, "history");

  await page.click("#layers summary");
  const dots = () => withMap(page, (map) => map.queryRenderedFeatures({ layers: ["dots"] }).length);
  await until(dots);
  await page.uncheck("text=The stream's rows");
  await becomes(dots, 0);

  const zone = (name, west) => ({ type: "Feature", properties: { name }, geometry: { type: "Polygon", coordinates: [[[west, 51], [west + 0.1, 51], [west + 0.1, 53], [west, 53], [west, 51]]] } });
  const zones = JSON.stringify({ type: "FeatureCollection", features: [zone("West", 12.951), zone("East", 13.051)] });
  const [chooser] = await Promise.all([page.waitForEvent("filechooser"), page.click("aside >> text=Load a file")]);
  await chooser.setFiles({ name: "wards.geojson", mimeType: "application/json", buffer: Buffer.from(zones) });
  await page.click("#load");
  await page.getByText("Loaded 2 rows into wards.").waitFor();
  await page.click("#now");
  await page.selectOption("[name=window]", "all");
  await page.selectOption("[name=group]", "zones of wards: name");
  await shows(page, ["East|2000", "West|1050"]);
  assert.deepEqual(server.sql(withoutSync(await editorSql(page))), ["East|2000", "West|1050"]);
  const shares = () => withMap(page, (map) => [...new Set(map.queryRenderedFeatures({ layers: ["result-fill"] }).map((own) => own.properties.share))].sort());
  await becomes(shares, [0, 1]);
  await picture(page, "zones");
});

test("the editor completes, marks errors, and keeps the user's SQL", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  server.sql(`CREATE STREAM pings (vehicle int, "<b>" text, loc geometry); INSERT INTO pings VALUES (900, '${MARKUP}', 'POINT(2 48)')`);
  const page = await open(t, server);
  await shows(page, [`${MARKUP}|1`]);

  await type(page, "SELECT Count() FROM");
  for (const [typed, completed] of [[" pin", "pings"], [" WHERE loc insi", "INSIDE"], [" bbox(0, 0, 9, 50) AND st_lengt", "st_length"], ["(loc) < vehi", "vehicle"]]) {
    await page.keyboard.type(typed);
    await until(() => page.locator("[role=option] .cm-completionLabel").first().textContent(), (first) => first === completed);
    await picture(page, "completion");
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press("Control+Enter");
  await shows(page, ["1"]);
  assert.equal(await editorSql(page), "SELECT Count() FROM pings WHERE loc INSIDE bbox(0, 0, 9, 50) AND st_length(loc) < vehicle");

  await run(page, `SELECT "<b>", 9007199254740993 AS n, loc FROM pings`);
  await shows(page, [`${MARKUP}|9007199254740993|POINT(2 48)`]);
  assert((await saved(page, "#csv")).includes(`"'${MARKUP}","9007199254740993"`));
  assert.equal(JSON.parse(await saved(page, "#geojson")).features[0].properties["<b>"], MARKUP);
  assert.equal(await page.locator("img, #results b").count(), 0);

  await run(page, "SELECT Count() AS n, vehicle + g AS vehicle FROM pings, generate_series(0, 1) g GROUP BY 2 ORDER BY 2");
  const bars = () => page.locator("#chart span").allTextContents();
  await becomes(bars, ["900", "1", "901", "1"]);
  await page.selectOption("#measure", "vehicle");
  await becomes(bars, ["vehicle", "900", "vehicle", "901"]);

  await run(page, "SELECT generate_series(1, 50001)");
  await page.getByText("The result has more rows than the console takes").waitFor();
  await run(page, "CREATE USER ann PASSWORD 'hidden'");
  await page.getByText("CREATE ROLE").waitFor();
  assert(!(await page.evaluate("JSON.stringify(localStorage)")).includes("hidden"));

  const wrong = "SELECT '🚐 nope', vehicle\nFROM pings WHERE vehicle > 1 AND nope > 1";
  for (const [sql, before] of [["SELECT 1 FROM pings\nWHERE > 1", "WHERE "], [wrong, "FROM pings WHERE vehicle > 1 AND "]]) {
    await run(page, sql);
    const textBeforeMark = (marks) => marks.map((mark) => {
      const range = mark.ownerDocument.createRange();
      range.setStart(mark.closest(".cm-line"), 0);
      range.setEndBefore(mark);
      return range.toString();
    });
    await becomes(() => page.$$eval("#sql mark", textBeforeMark), [before]);
  }
  await picture(page, "error");

  await page.selectOption("[name=window]", "all");
  await page.reload();
  await page.getByText("The SQL below is your own").waitFor();
  await page.selectOption("[name=window]", "1 day");
  assert.equal(await editorSql(page), wrong);
  await page.click("#use-form");
  await shows(page, [`${MARKUP}|1`]);
  await page.click("#show-history");
  await picture(page, "earlier");
  await page.keyboard.press("Enter");
  await becomes(() => editorSql(page), wrong);
});

test("a live query keeps its columns apart, follows a drawing, and outlasts a kill, a stop and a pause", async (t) => {
  let server = await start(t, ["serve"]);
  server.sql("CREATE STREAM s (a int, b int, loc geometry); INSERT INTO s VALUES (1, 10, 'POINT(2 48)'), (3, 30, 'POINT(4 50)'); CREATE REGION r AS bbox(0, 0, 60, 60)");
  const page = await open(t, server);
  await page.getByText(/· live/).waitFor();
  await run(page, "SELECT sum(a), sum(b), ST_Point(1, 1) FROM s WHERE loc INSIDE R SYNC 1 second");
  await page.getByText(/1 row · live, /).waitFor();
  const sums = (wanted) => until(() => rows(page), ([row]) => row?.startsWith(wanted));
  const isAway = () => Promise.all([page.getByText("out of date").waitFor(), page.getByText("Reconnecting", { exact: true }).waitFor()]);
  await sums("4|40|");
  assert.deepEqual(JSON.parse(await saved(page, "#geojson")).features[0].properties, { sum: 4, sum_2: 40 });

  for (const [signal, expected] of [["SIGTERM", "9|90|"], ["SIGKILL", "14|140|"]]) {
    server.child.kill(signal);
    await Promise.all([once(server.child, "exit"), isAway()]);
    server = await start(t, ["serve"], server);
    server.sql("INSERT INTO s VALUES (5, 50, 'POINT(3 49)')");
    await sums(expected);
  }
  server.child.kill("SIGSTOP");
  await isAway();
  server.child.kill("SIGCONT");
  await page.getByText(/1 row · live, /).waitFor();

  await lookAt(page, [3, 49], 6);
  await draw(page, "box", [2.5, 48.5], [3.5, 49.5]);
  await sums("10|100|");
  assert.match(server.sql(withoutSync(await editorSql(page)))[0], /^10\|100\|/);
});

test("by keys alone a shape becomes a region, a zone and a geofence, whose events are listed", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  server.sql(`CREATE STREAM s (vehicle int, loc geometry); INSERT INTO s VALUES (1, 'POINT(9 9)');
    CREATE CONTINUOUS QUERY exits AS SELECT Dstream(vehicle) FROM s [PARTITION BY vehicle ROWS 1] WHERE loc INSIDE bbox(0, 0, 10, 10)`);
  const page = await open(t, server);
  const press = async (selector, ...keys) => {
    await page.focus(selector);
    for (const key of keys) await page.keyboard.press(key);
  };
  await page.getByText(/· live/).waitFor();
  await press("#map canvas", "Space");
  await page.getByRole("button", { name: "Track of vehicle 1" }).waitFor();
  await page.keyboard.press("Escape");

  await lookAt(page, [0, 0], 4);
  await press("[data-tool=circle]", "Enter", "Space", "ArrowRight");
  await until(() => withMap(page, (map) => map.getCenter().lng > 4 && !map.isMoving()));
  await page.keyboard.press("Space");
  for (const [title, kindKeys] of [["Home", ["End"]], ["Bob's", ["ArrowUp"]], ["Depot", ["Home"]]]) {
    await press("#save-shape", "Enter");
    await page.keyboard.type(title);
    await press("[name=kind]", ...kindKeys);
    await picture(page, "save");
    await press("#save [name=title]", "Enter");
    await page.locator("#save").waitFor({ state: "hidden" });
  }
  await page.getByText("0 events · live").waitFor();
  assert.deepEqual(server.sql("SELECT name FROM zones WHERE ST_Point(1, 1, 4326) INSIDE geom AND ST_Point(1, 1, 4326) INSIDE home"), ["Bob's"]);
  ["(2, 'POINT(1 1)')", "(2, 'POINT(20 1)')"].forEach((row) => server.sql(`INSERT INTO s VALUES ${row}`));
  const events = async () => (await rows(page)).map((row) => row.replace(/\|[^|]+Z\|/, "|"));
  const expected = ["2|POINT(20 1)|Depot|exit", "2|POINT(1 1)|Depot|enter"];
  await becomes(events, expected);
  await until(() => withMap(page, (map) => map.queryRenderedFeatures({ layers: ["result-circle"] }).length));
  await picture(page, "geofence");

  // Vehicle 1 is still inside, so it is no event.
  await press("#scenarios >> text=exits", "Enter");
  await shows(page, ["2"]);
  await press("#scenarios >> text=depot", "Enter");
  await becomes(events, expected);
});

test("lists page and search and keep what is selected, and sources show their errors", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  const feed = createServer((_, response) => response.end(MARKUP)).listen(0, "127.0.0.1");
  t.after(() => feed.close());
  await once(feed, "listening");
  const names = [...Array.from({ length: 30 }, (_, at) => `q${10 + at}`), "sync_depot"];
  server.sql(`CREATE STREAM s (n int); ${names.map((name) => `CREATE CONTINUOUS QUERY ${name} AS SELECT Istream(n) FROM s`).join(";")};
    CREATE SOURCE feed INTO s FROM HTTP 'http://127.0.0.1:${feed.address().port}/' WITH (every = '200 ms')`);
  const page = await open(t, server);
  await page.getByText(/· live/).waitFor();
  await page.click("nav >> text=Queries");
  const listed = async () => (await rows(page, "#query-list")).map((row) => row.split("|")[0]);
  await becomes(listed, names.slice(0, 25));
  await page.click("#query-pager >> text=Next");
  await becomes(listed, names.slice(25));
  await page.click("#query-list td:nth-child(3) >> nth=0", { clickCount: 2, position: { x: 24, y: 12 } });
  const selected = await page.evaluate("String(getSelection())");
  [1, 2].forEach((n) => server.sql(`INSERT INTO s VALUES (${n})`));
  await until(() => rows(page, "#messages"), (seen) => String(seen.map((row) => row.split("|")[2])) === "2,1");
  assert(selected && selected === (await page.evaluate("String(getSelection())")));

  for (const [title, listen] of [["Exited", "exited"], ["<i>q", '"<i>q"']]) {
    await page.fill("#create [name=title]", title);
    await type(page, "SELECT Count() FROM s SYNC 1 second", "#new-sql");
    await page.keyboard.press("Control+Enter");
    await page.getByText(`LISTEN ${listen};`).waitFor();
    await until(() => rows(page, "#messages"), (seen) => seen.length === 1 && seen[0].endsWith("|2"));
  }
  await page.getByLabel("Search queries").pressSequentially("<I");
  await becomes(listed, ["<i>q"]);
  page.once("dialog", (dialog) => dialog.accept());
  await page.getByRole("button", { name: "Drop <i>q" }).click();
  await page.getByText("No query has that in its name").waitFor();

  await page.click("nav >> text=Connectors");
  await until(() => rows(page, "#reject-list"), ([row]) => row?.endsWith(`|${MARKUP}`));
  feed.close();
  feed.closeAllConnections();
  await until(() => rows(page, "#connector-list"), ([row]) => row === `feed|from http into s|${server.sql("SELECT state, position, lag, lost, error FROM star.sources")}|Pause` && row.includes("not reached"));
  await picture(page, "connectors");
  await page.getByRole("button", { name: "Pause source feed" }).click();
  await becomes(() => server.sql("SELECT state FROM star.sources"), ["paused"]);
  assert.equal(await page.locator("img, .sheet i").count(), 0);
});

test("a count colours the shapes of any column that names them", async (t) => {
  const server = await start(t, ["serve", "--in-memory"]);
  server.sql(`CREATE STREAM s (vehicle int, loc geometry); INSERT INTO s VALUES (1, 'POINT(1 1)'), (2, 'POINT(3 1)'), (3, 'POINT(3 1)');
    CREATE TABLE areas (id int, town_name text, ward_name text, geom geometry);
    INSERT INTO areas VALUES (1, 'north', 'a "1"', bbox(0, 0, 2, 2)), (2, 'north', 'b''s', bbox(2, 0, 4, 2)), (3, 'south', 'c', bbox(4, 0, 6, 2))`);
  const page = await open(t, server);
  await page.getByText(/· live/).waitFor();
  for (const [column, expected] of [
    ["ward_name", [['a "1"', 1, "Polygon"], ["b's", 2, "Polygon"]]],
    ["town_name", [["north", 3, "MultiPolygon"]]],
    ["id", [[1, 1, "Polygon"], [2, 2, "Polygon"]]],
  ]) {
    await page.selectOption("[name=group]", `zones of areas: ${column}`);
    const exported = async () => JSON.parse(await saved(page, "#geojson")).features.map(({ properties, geometry }) => [properties[column], properties.count, geometry.type]).sort();
    await becomes(exported, expected);
  }
});

test("over HTTPS on a phone it has the users and rights of SQL, and a background gets no password", async (t) => {
  const asked = [];
  const background = createServer((own, response) => (asked.push(own.headers), response.writeHead(404, { "access-control-allow-origin": "*" }).end())).listen(0, "127.0.0.1");
  t.after(() => background.close());
  await once(background, "listening");
  const other = `127.0.0.1:${background.address().port}`;
  const folder = scratch();
  execFileSync("openssl", "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem".split(" "), { cwd: folder, stdio: "ignore" });
  const flags = ["--password", "secret", "--tls-cert", "cert.pem", "--tls-key", "key.pem", "--tiles", `http://${other}/{z}/{x}/{y}.png`];
  const server = await start(t, ["serve", "--in-memory", ...flags], { folder });
  assert.match(server.url, /^https:/);
  server.sql("CREATE USER viewer PASSWORD 'pä:ss' READ ONLY; CREATE STREAM s (van text, loc geometry); INSERT INTO s VALUES ('v7', 'POINT(2 48)')");

  const page = await open(t, server, { ...PHONE, others: [other] });
  await page.locator("#login").waitFor();
  for (let times = 0; times < 3; times++) await page.keyboard.press("Escape");
  for (const password of ["secret", "pä:ss"]) {
    await page.fill("[name=user]", "viewer");
    await page.fill("[name=password]", password);
    await page.press("[name=password]", "Enter");
    await page.getByText(password === "secret" ? "password authentication failed" : "s: 1 row in view").waitFor();
  }
  await page.tap("#map canvas", { position: await pixelOf(page, [2, 48]) });
  await page.getByRole("button", { name: "Track of van v7" }).waitFor();
  await until(() => asked.length);
  assert(asked.every((headers) => !headers.authorization && !headers["access-control-request-headers"]));
  await run(page, "CREATE TABLE t (n int)");
  await page.getByText('user "viewer" is read-only').waitFor();
  await drop(page, "a.csv", "n\n1\n");
  await page.getByText("only an administrator may load a file").waitFor();
  await picture(page, "phone upload");
  await page.tap("#upload >> text=Cancel");
  for (const name of ["Queries", "Connectors", "Cluster", "Explore"]) {
    await page.tap(`nav >> text=${name}`);
    await picture(page, `phone ${name}`);
    assert.equal(await page.evaluate("document.documentElement.scrollWidth"), PHONE.viewport.width);
  }
});

test("other sites cannot drive it, and an upload names no file of the server's", async (t) => {
  const server = await start(t, ["serve", "--in-memory", "--password", "secret"]);
  const own = { authorization: `Basic ${btoa("star:secret")}`, "content-type": "application/sql" };
  const status = async (headers) => (await once(request(`${server.url}/sql`, { method: "POST", agent: false, headers: { ...own, ...headers } }).end("SELECT 1"), "response"))[0].resume().statusCode;
  const requests = [{}, { authorization: "" }, { origin: "http://other.test" }, { origin: "null" }, { host: "other.test" }, { "content-type": "text/plain" }];
  assert.deepEqual(await Promise.all(requests.map(status)), [200, 401, 403, 403, 403, 400]);

  const load = async (query, body, type = "application/octet-stream") => (await fetch(`${server.url}/load?${query}`, { method: "POST", headers: { ...own, "content-type": type }, body })).json();
  assert.equal((await load("file=a.csv", "n\n1\n", "text/plain")).error.code, "08P01");
  assert.equal((await load("file=a.csv&rejects=out", "n\n1\n")).error.code, "0A000");
  assert.match((await load("file=a.shp", Buffer.from([0, 0, 0x27, 0x0a]))).problem, /one zip file/);
  server.sql("CREATE TABLE a (n int CHECK (n > 0))");
  assert.match((await load("file=a.csv", "n\n1\n0\n")).problem, /^line 3: .*a_n_check/);
  assert.match((await load("file=a.csv", `n\n${"1\n".repeat(600_000)}x\n`)).problem, /^line 600002/);
  assert.deepEqual([server.sql("SELECT count(*) FROM a"), readdirSync(server.folder)], [["0"], []]);
});
