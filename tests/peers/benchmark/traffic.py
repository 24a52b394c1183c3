"""The ways in and out, and small statements: the same bytes to StarDB and to PostGIS with GiST and BRIN."""

import asyncio
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

import asyncpg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult

from .. import servers
from . import systems

Row = list[str]
Rates = dict[str, float]

NAMES = ["time", "lon", "lat", "vehicle", "topic", "fare", "text"]
TYPES = ["timestamptz", "float8", "float8", "int", "text", "float8", "text"]
INTO = f"INSERT INTO target ({', '.join(NAMES)})"
STATEMENT_ROWS, SMALL_COPY_ROWS = 1000, 100
# How many of the day's transactions are sent in small pieces, and how many are copied, loaded and read back.
SMALL_BATCHES, LARGE_BATCHES = 2, 10
TABLE_ROWS = 200_000
KEY = f"\\set id random(1, {TABLE_ROWS})\n"
SMALL_BOX = r"""
\set x -74.0 + random(0, 40000) / 1e6
\set y 40.72 + random(0, 60000) / 1e6
\set east :x + 0.001
\set north :y + 0.001
SELECT count(*) FROM target WHERE loc && ST_MakeEnvelope(:x, :y, :east, :north, 4326)
"""
# Each with its script and its number of clients.
SMALL_STATEMENTS = {
    "`SELECT 1`, 4 clients": ("SELECT 1", 4),
    "A count in a small box, 4 clients": (SMALL_BOX, 4),
    "A table's row by key, 4 clients": (f"{KEY}SELECT * FROM fleet WHERE id = :id", 4),
    "UPDATE by key, 1 client": (f"{KEY}UPDATE fleet SET trips = trips + 1 WHERE id = :id", 1),
    "Upsert, 1 client": (
        f"{KEY}INSERT INTO fleet VALUES (:id, 'new', 1) ON CONFLICT (id) DO UPDATE SET trips = fleet.trips + 1",
        1,
    ),
}


def pieces(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[first : first + size] for first in range(0, len(rows), size)]


def values(rows: list[Row], template: str) -> bytes:
    return ", ".join(template.format(*row) for row in rows).encode()


def as_object(row: Row) -> dict[str, object]:
    readers = {"float8": float, "int": int}
    return {name: readers.get(kind, str)(cell) for name, kind, cell in zip(NAMES, TYPES, row, strict=True)}


def checked(result: PGresult) -> PGresult:
    if result.status not in (ExecStatus.COMMAND_OK, ExecStatus.TUPLES_OK):
        raise SystemExit(result.get_error_message())
    return result


class Traffic:
    """Statements are made beforehand and sent by libpq, so that the client costs little."""

    def __init__(self, system: systems.Wire, batches: list[Path]) -> None:
        self.system = system
        self.libpq = system.connection.pgconn
        self.batches = batches[:LARGE_BATCHES]
        self.rows = [line.split(",") for batch in batches[:SMALL_BATCHES] for line in batch.read_text().splitlines()]
        self.rates: Rates = {}
        # What each way in has stored.
        self.totals: dict[str, systems.Answer] = {}

    def create(self, location: str = systems.LOCATION) -> None:
        is_stardb = isinstance(self.system, systems.StarDB)
        kind = "STREAM" if is_stardb else "TABLE"
        self.system.ask(f"DROP {kind} IF EXISTS target")
        self.system.ask(f"CREATE {kind} target ({systems.COLUMNS}, {location})")
        if not is_stardb:
            self.system.ask("CREATE INDEX ON target USING gist (loc); CREATE INDEX ON target USING brin (time)")

    def way_in(self, name: str, send: Callable[[], object], location: str = systems.LOCATION) -> None:
        self.create(location)
        start = time.perf_counter()
        send()
        seconds = time.perf_counter() - start
        totals = "count(*), sum(vehicle), max(time), sum(length(text)), max(ST_X(loc))"
        self.totals[name] = self.system.ask(f"SELECT {totals} FROM target")
        self.rates[name] = self.totals[name][0][0] / seconds

    def statements(self, name: str, texts: list[bytes], location: str = systems.LOCATION) -> None:
        self.way_in(name, lambda: [checked(self.libpq.exec_(text)) for text in texts], location)

    def prepared(self, name: str, sql: str, parameters: list[list[bytes]]) -> None:
        def send() -> None:
            checked(self.libpq.prepare(b"", sql.encode()))
            for each in parameters:
                checked(self.libpq.exec_prepared(b"", each))

        self.way_in(name, send)

    def inserts(self) -> None:
        groups = pieces(self.rows, STATEMENT_ROWS)
        cells = "'{0}', {1}, {2}, {3}, '{4}', {5}, '{6}'"
        self.statements(
            "INSERT: literals", [f"{INTO} VALUES ".encode() + values(rows, f"({cells})") for rows in groups]
        )
        with_point = f"({cells}, ST_SetSRID(ST_MakePoint({{1}}, {{2}}), 4326))"
        calls = [b"INSERT INTO target VALUES " + values(rows, with_point) for rows in groups]
        self.statements("INSERT: with ST_MakePoint", calls, "loc geometry(Point, 4326)")

        numbers = itertools.count(1)
        places = ", ".join("(" + ", ".join(f"${next(numbers)}" for _ in NAMES) + ")" for _ in range(STATEMENT_ROWS))
        bound = [[cell.encode() for row in rows for cell in row] for rows in groups]
        self.prepared("INSERT: bound values", f"{INTO} VALUES {places}", bound)

        arrays = ", ".join(f"${number}::{kind}[]" for number, kind in enumerate(TYPES, 1))
        columns = [[('{"' + '","'.join(cells) + '"}').encode() for cells in zip(*rows, strict=True)] for rows in groups]
        self.prepared("INSERT: from arrays", f"{INTO} SELECT * FROM unnest({arrays})", columns)

        documents = [[json.dumps([as_object(row) for row in rows]).encode()] for rows in groups]
        records = f"{INTO} SELECT * FROM jsonb_to_recordset($1::jsonb) AS r({systems.COLUMNS})"
        self.prepared("INSERT: from JSON", records, documents)

    def executemany(self) -> None:
        def typed(row: Row) -> Sequence[object]:
            return [datetime.fromisoformat(f"{row[0]}Z"), *list(as_object(row).values())[1:]]

        groups = [[typed(row) for row in rows] for rows in pieces(self.rows, STATEMENT_ROWS)]

        async def send() -> None:
            port = self.system.server.port
            connection = await asyncpg.connect(host="127.0.0.1", port=port, user="star", database="postgres")
            for rows in groups:
                await connection.executemany(f"{INTO} VALUES ($1, $2, $3, $4, $5, $6, $7)", rows)
            await connection.close()

        self.way_in("asyncpg's executemany", lambda: asyncio.run(send()))

    def copy_in(self, name: str, texts: list[bytes]) -> None:
        def send() -> None:
            for text in texts:
                self.libpq.exec_(b"COPY target FROM STDIN (FORMAT csv)")
                self.libpq.put_copy_data(text)
                self.libpq.put_copy_end()
                while result := self.libpq.get_result():
                    checked(result)

        self.way_in(name, send)

    def ways_out(self) -> None:
        rows = systems.count_rows(self.batches)
        where = ["-h", "127.0.0.1", "-p", str(self.system.server.port), "-U", "star", "postgres"]
        for name, query in [
            ("COPY out: CSV", f"SELECT {', '.join(NAMES)} FROM target"),
            ("COPY out: ST_AsGeoJSON", "SELECT ST_AsGeoJSON(loc) FROM target"),
        ]:
            start = time.perf_counter()
            systems.psql(where, f"COPY ({query}) TO STDOUT (FORMAT csv)")
            self.rates[name] = rows / (time.perf_counter() - start)
        start = time.perf_counter()
        self.rates["`SELECT *`"] = checked(self.libpq.exec_(b"SELECT * FROM target")).ntuples / (
            time.perf_counter() - start
        )

    def small_statements(self) -> None:
        self.system.ask("CREATE TABLE fleet (id int PRIMARY KEY, name text, trips int)")
        self.system.ask(f"INSERT INTO fleet SELECT n, 'vehicle ' || n, 0 FROM generate_series(1, {TABLE_ROWS}) n")
        self.system.ask("VACUUM ANALYZE")
        self.system.ask("CHECKPOINT")
        for name, (script, clients) in SMALL_STATEMENTS.items():
            self.rates[name] = self.system.pgbench(script, clients)

    def loader(self) -> None:
        text = "".join(batch.read_text() for batch in self.batches)
        lines = "".join(json.dumps(as_object(line.split(","))) + "\n" for line in text.splitlines())
        with tempfile.TemporaryDirectory() as folder:
            for name, file, content in [
                ("CSV", "a.csv", f"{','.join(NAMES)}\n{text}"),
                ("JSON Lines", "b.jsonl", lines),
            ]:
                Path(folder, file).write_text(content)
                start = time.perf_counter()
                self.system.server.load(Path(folder, file), "--into", "loaded").check_returncode()
                seconds = time.perf_counter() - start
                self.rates[f"`stardb load`: {name}"] = self.system.ask("SELECT count(*) FROM loaded")[0][0] / seconds
                self.system.ask("DROP STREAM loaded")

    def measure(self) -> "Traffic":
        self.inserts()
        self.executemany()
        small = ["".join(",".join(row) + "\n" for row in rows).encode() for rows in pieces(self.rows, SMALL_COPY_ROWS)]
        self.copy_in("COPY of 100 rows", small)
        self.copy_in("COPY of 100,000 rows", [batch.read_bytes() for batch in self.batches])
        self.system.ask("VACUUM ANALYZE")
        self.system.ask("CHECKPOINT")
        self.ways_out()
        self.small_statements()
        return self


def measure(binary: Path, batches: list[Path]) -> Iterator[str]:
    with servers.stardb(binary) as server:
        ours = Traffic(systems.StarDB(server), batches).measure()
        ours.loader()
    with servers.postgis(*systems.POSTGIS_SETTINGS) as server:
        theirs = Traffic(systems.PostGIS(server), batches).measure()
    if ours.totals != theirs.totals:
        raise SystemExit("PostGIS has stored other rows than StarDB")
    yield "| Rows or statements a second | StarDB | PostGIS |\n|---|---|---|"
    for name, rate in ours.rates.items():
        if name in theirs.rates:
            yield f"| {name} | {rate:,.0f} | {theirs.rates[name]:,.0f} ({rate / theirs.rates[name]:.1f}) |"
        else:
            yield f"| {name} | {rate:,.0f}, {rate / ours.rates['COPY of 100,000 rows']:.2f} of COPY | |"
