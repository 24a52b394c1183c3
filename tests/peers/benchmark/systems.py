"""How each system is set up, loaded and asked."""

import contextlib
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import psycopg

from .. import servers
from . import city
from .everyday import FLEETS, clickhouse_inside
from .workload import Run, wkt

Answer = list[tuple[Any, ...]]
# A result that has arrived. Calling it makes Python's values of it, which is not timed.
Received = Callable[[], Answer]

COLUMNS = "time timestamptz, lon float8, lat float8, vehicle int, topic text, fare float8, text text"
LOCATION = "loc geometry(Point, 4326) GENERATED ALWAYS AS (ST_Point(lon, lat, 4326)) STORED"
POSTGIS_SETTINGS = ("shared_buffers=6GB", "work_mem=256MB", "maintenance_work_mem=1GB", "max_wal_size=8GB")
PGBENCH_SECONDS = 10
INSERT_SCRIPT = r"""
\set vehicle random(0, 49999)
\set lon -74.25 + random(0, 550000) / 1e6
\set lat 40.5 + random(0, 420000) / 1e6
INSERT INTO live (time, lon, lat, vehicle, topic, fare, text)
VALUES (now(), :lon, :lat, :vehicle, 'topic1', 12.5, 'abb kbb tcb dfc xqd pzb mmc aez');
"""


class System(Protocol):
    def load(self, batches: list[Path]) -> float:
        """Stores the rows, and returns the rows a second."""

    def bytes(self) -> int: ...

    def prepare_everyday(self) -> None:
        """Adds the table of vehicles, and any index that only the everyday queries use."""

    def sql(self, run: Run) -> str: ...

    def send(self, sql: str) -> Received: ...

    def inserts(self, clients: int) -> float | None:
        """Single-row prepared INSERTs a second."""


def count_rows(batches: list[Path]) -> int:
    return sum(batch.read_bytes().count(b"\n") for batch in batches)


def copy(connection: psycopg.Connection[Any], relation: str, batches: list[Path]) -> float:
    """Copies each batch in as a transaction, and returns the rows a second."""
    rows, start = count_rows(batches), time.perf_counter()
    for batch in batches:
        with connection.cursor().copy(f"COPY {relation} FROM STDIN (FORMAT csv)".encode()) as sink:
            sink.write(batch.read_bytes())
    return rows / (time.perf_counter() - start)


def psql(where: list[str], sql: str) -> None:
    command = [str(servers.postgres_programs() / "psql"), "-X", "-c", sql, *where]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


class Wire:
    """What StarDB and PostGIS have in common."""

    def __init__(self, server: servers.Server) -> None:
        self.server, self.connection = server, server.connect()
        self.ask("CREATE TABLE zones (name text, geom geometry(Polygon, 4326))")
        with self.connection.cursor().copy("COPY zones FROM STDIN") as sink:
            for name, ring in city.zones().items():
                sink.write_row((name, wkt(ring)))

    def send(self, sql: str) -> Received:
        cursor = self.connection.execute(sql.encode())
        return lambda: cursor.fetchall() if cursor.description else []

    def ask(self, sql: str) -> Answer:
        return self.send(sql)()

    def prepare_everyday(self) -> None:
        self.ask("CREATE TABLE vehicles (id int PRIMARY KEY, fleet text)")
        self.ask(
            f"INSERT INTO vehicles SELECT n, 'fleet' || n % {FLEETS} FROM generate_series(0, {city.VEHICLES - 1}) n"
        )

    def inserts(self, clients: int) -> float:
        return self.pgbench(INSERT_SCRIPT, clients)

    def pgbench(self, script: str, clients: int) -> float:
        where = ["-h", "127.0.0.1", "-p", str(self.server.port), "-U", "star", "postgres"]
        how = ["-n", "-M", "prepared", "-f", "-", "-c", str(clients), "-T", str(PGBENCH_SECONDS)]
        command = [str(servers.postgres_programs() / "pgbench"), *how, *where]
        report = subprocess.run(command, input=f"{script}\n", text=True, stdout=subprocess.PIPE, check=True).stdout
        return float(re.findall(r"tps = ([\d.]+)", report)[0])


class StarDB(Wire):
    def load(self, batches: list[Path]) -> float:
        for name in ("pings", "live"):
            self.ask(f"CREATE STREAM {name} ({COLUMNS}, {LOCATION}) WITH (stop_words = 'none')")
        return copy(self.connection, "pings", batches)

    def bytes(self) -> int:
        return int(self.ask("SELECT bytes FROM star.streams WHERE name = 'pings'")[0][0])

    def sql(self, run: Run) -> str:
        rows = f"FROM pings WHERE loc INSIDE '{wkt(run.ring)}' AND time AFTER '{run.after}'"
        return {
            "zone": f"SELECT topic, Count() {rows} GROUP BY topic",
            "borough": f"SELECT topic, Count(), avg(fare) {rows} GROUP BY topic",
            "keyword": f"SELECT hour, Count() {rows} AND text CONTAINS '{run.word}' GROUP BY hour",
            "topk": f"SELECT topic, TopK() {rows} GROUP BY topic",
            "recent": f"SELECT minute, Count() {rows} GROUP BY minute",
            "join": "SELECT z.name, Count() FROM pings p JOIN zones z ON p.loc INSIDE z.geom "
            f"WHERE time AFTER '{run.after}' GROUP BY z.name",
        }[run.query]


class PostGIS(Wire):
    TIMED_BATCHES = 10
    INDEXES = {"place": "gist (loc)", "time": "brin (time)", "words": "gin (string_to_array(text, ' '))"}

    def create_indexes(self, table: str) -> None:
        for name, method in self.INDEXES.items():
            self.ask(f"CREATE INDEX {table}_{name} ON {table} USING {method}")

    def load(self, batches: list[Path]) -> float:
        for name in ("pings", "live"):
            self.ask(f"CREATE TABLE {name} ({COLUMNS}, {LOCATION})")
            self.create_indexes(name)
        rate = copy(self.connection, "pings", batches[: self.TIMED_BATCHES])
        self.ask("DROP INDEX " + ", ".join(f"pings_{name}" for name in self.INDEXES))
        copy(self.connection, "pings", batches[self.TIMED_BATCHES :])
        self.create_indexes("pings")
        for statement in ("CREATE INDEX ON zones USING gist (geom)", "VACUUM ANALYZE", "CHECKPOINT"):
            self.ask(statement)
        return rate

    def bytes(self) -> int:
        return int(self.ask("SELECT pg_total_relation_size('pings')")[0][0])

    def prepare_everyday(self) -> None:
        super().prepare_everyday()
        for statement in (
            "CREATE INDEX ON pings (vehicle, time)",
            "CREATE INDEX ON pings (time)",
            "ANALYZE",
            "CHECKPOINT",
        ):
            self.ask(statement)

    def sql(self, run: Run) -> str:
        where = f"WHERE ST_Intersects('SRID=4326;{wkt(run.ring)}'::geometry, loc) AND time > '{run.after}'"
        rows = f"FROM pings {where}"
        return {
            "zone": f"SELECT topic, count(*) {rows} GROUP BY 1",
            "borough": f"SELECT topic, count(*), avg(fare) {rows} GROUP BY 1",
            "keyword": f"SELECT date_trunc('hour', time), count(*) {rows} "
            f"AND string_to_array(text, ' ') @> ARRAY['{run.word}'] GROUP BY 1",
            "topk": "SELECT topic, (array_agg(term ORDER BY n DESC, term))[1:10] FROM (SELECT topic, term, count(*) n "
            "FROM pings, LATERAL (SELECT DISTINCT unnest(string_to_array(text, ' ')) term) terms "
            f"{where} GROUP BY 1, 2) counts GROUP BY 1",
            "recent": f"SELECT date_trunc('minute', time), count(*) {rows} GROUP BY 1",
            "join": "SELECT z.name, count(*) FROM pings p JOIN zones z ON ST_Intersects(z.geom, p.loc) "
            f"WHERE time > '{run.after}' GROUP BY 1",
        }[run.query]


class ClickHouse:
    COLUMNS = (
        "time DateTime64(6, 'UTC'), lon Float64, lat Float64, vehicle Int32, topic LowCardinality(String), "
        "fare Float64, text String"
    )

    def __init__(self, session: Any) -> None:
        self.session = session

    def send(self, sql: str) -> Received:
        text = self.session.query(sql, "JSONCompactEachRow").bytes()
        return lambda: [tuple(json.loads(line)) for line in text.splitlines()]

    def ask(self, sql: str) -> Answer:
        return self.send(sql)()

    def prepare_everyday(self) -> None:
        self.ask("CREATE TABLE vehicles (id Int32, fleet LowCardinality(String)) ENGINE = Memory")
        self.ask(
            f"INSERT INTO vehicles SELECT number, concat('fleet', number % {FLEETS}) FROM numbers({city.VEHICLES})"
        )

    def load(self, batches: list[Path]) -> float:
        self.ask("SET output_format_json_quote_64bit_integers = 0, precise_float_parsing = 1")
        self.ask("SET max_query_size = 10000000, max_ast_elements = 1000000")
        self.ask(f"""
            CREATE TABLE pings ({self.COLUMNS},
                INDEX lon_index lon TYPE minmax GRANULARITY 1, INDEX lat_index lat TYPE minmax GRANULARITY 1,
                INDEX words text TYPE text(tokenizer = 'splitByNonAlpha'))
            ENGINE = MergeTree PARTITION BY toStartOfInterval(time, INTERVAL 3 HOUR)
            ORDER BY mortonEncode(toUInt32((lon + 180) * 1e7), toUInt32((lat + 90) * 1e7))
            SETTINGS index_granularity = 2048, fsync_after_insert = 1""")
        shape = "Array(Array(Array(Tuple(Float64, Float64))))"
        self.ask(f"CREATE TABLE zones (shape {shape}, name String) ENGINE = Memory")
        zones = (f"([[{[tuple(point) for point in ring.tolist()]}]], '{name}')" for name, ring in city.zones().items())
        self.ask("INSERT INTO zones VALUES " + ", ".join(zones))
        self.ask(f"""
            CREATE DICTIONARY zone_of (shape {shape}, name String) PRIMARY KEY shape
            SOURCE(CLICKHOUSE(TABLE 'zones')) LAYOUT(POLYGON()) LIFETIME(0)""")
        rows, start = count_rows(batches), time.perf_counter()
        structure = self.COLUMNS.replace("'", "''")
        for batch in batches:
            self.ask(f"INSERT INTO pings SELECT * FROM file('{batch}', CSV, '{structure}')")
        rate = rows / (time.perf_counter() - start)
        self.ask("OPTIMIZE TABLE pings FINAL")
        return rate

    def bytes(self) -> int:
        return int(self.ask("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'pings'")[0][0])

    def sql(self, run: Run) -> str:
        where = f"WHERE {clickhouse_inside(run.ring)} AND time > '{run.after}'"
        rows = f"FROM pings {where}"
        return {
            "zone": f"SELECT topic, count() {rows} GROUP BY 1",
            "borough": f"SELECT topic, count(), avg(fare) {rows} GROUP BY 1",
            "keyword": f"SELECT toStartOfHour(time), count() {rows} AND hasToken(text, '{run.word}') GROUP BY 1",
            "topk": "SELECT topic, arrayMap(pair -> pair.2, arraySort(groupArray((-n, term)))) FROM ("
            "SELECT topic, term, count() n FROM pings ARRAY JOIN arrayDistinct(splitByChar(' ', text)) AS term "
            f"{where} GROUP BY 1, 2 ORDER BY n DESC, term LIMIT 10 BY topic) GROUP BY 1",
            "recent": f"SELECT toStartOfMinute(time), count() {rows} GROUP BY 1",
            "join": "SELECT dictGet(zone_of, 'name', (lon, lat)) AS zone, count() FROM pings "
            f"WHERE time > '{run.after}' GROUP BY 1 HAVING zone != ''",
        }[run.query]

    def inserts(self, clients: int) -> None:
        return None


class DuckDB:
    """Embedded and in memory. It answers only the everyday queries that need no extension."""

    def __init__(self, connection: Any, batches: list[Path]) -> None:
        self.connection = connection
        connection.execute(f"CREATE TABLE pings ({COLUMNS.replace('timestamptz', 'timestamp')})")
        for batch in batches:
            connection.execute(f"COPY pings FROM '{batch}' (HEADER false)")
        connection.execute(
            f"CREATE TABLE vehicles AS SELECT n::int id, 'fleet' || n % {FLEETS} fleet FROM range({city.VEHICLES}) r(n)"
        )

    def send(self, sql: str) -> Received:
        table = self.connection.sql(sql).to_arrow_table()
        return lambda: list(zip(*(column.to_pylist() for column in table.columns), strict=True))


@contextlib.contextmanager
def duckdb(batches: list[Path]) -> Iterator[DuckDB]:
    from duckdb import connect

    with connect(config={"autoinstall_known_extensions": False}) as connection:
        yield DuckDB(connection, batches)


@contextlib.contextmanager
def started(name: str, binary: Path) -> Iterator[System]:
    if name == "StarDB":
        with servers.stardb(binary) as server:
            yield StarDB(server)
    elif name == "PostGIS":
        with servers.postgis(*POSTGIS_SETTINGS) as server:
            yield PostGIS(server)
    else:
        from chdb import session

        with tempfile.TemporaryDirectory() as directory, contextlib.closing(session.Session(directory)) as embedded:
            yield ClickHouse(embedded)
