"""Continuous queries: a join with all zones, and the time from an INSERT to its notification."""

import contextlib
import re
import select
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import psycopg
from psycopg.pq.abc import PGconn

from .. import servers
from . import city, systems

# 350 m east and north, in degrees.
BOX = np.array([0.00415, 0.00315])
OTHER_QUERIES, CREATED_AT_ONCE = 100_000, 1000
NOTIFICATIONS = 3000
# The first transactions of the day, which cover more than three windows of two hours.
REPLAYED_BATCHES = 30
FENCE = (
    "SELECT Istream(v.vehicle, z.name) FROM pings [PARTITION BY vehicle ROWS 1] v JOIN zones z ON v.loc INSIDE z.geom"
)


@dataclass
class Box:
    corners: str
    word: str


def boxes(count: int) -> list[Box]:
    """Evenly over the city, each with a word that is as frequent as it is in the rows."""
    random = np.random.default_rng(3)
    corners = random.uniform(city.SOUTH_WEST, city.NORTH_EAST - BOX, (count, 2))
    words = [city.word(rank) for rank in city.zipf(random, city.VOCABULARY, count)]
    sides = (", ".join(f"{side:.6f}" for side in sides) for sides in np.hstack([corners, corners + BOX]).tolist())
    return [Box(box, word) for box, word in zip(sides, words, strict=True)]


def create_all(connection: psycopg.Connection[Any], queries: list[str]) -> None:
    """Creates continuous queries with the names q0, q1 and so on."""
    for first in range(0, len(queries), CREATED_AT_ONCE):
        numbered = enumerate(queries[first : first + CREATED_AT_ONCE], first)
        connection.execute("; ".join(f"CREATE CONTINUOUS QUERY q{n} AS {query}" for n, query in numbered).encode())


def resident_bytes(server: servers.Server) -> int:
    status = Path(f"/proc/{server.process and server.process.pid}/status").read_text()
    return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) << 10


class Replay:
    """A server whose clock follows the rows, so that each transaction of them is live."""

    def __init__(self, server: servers.Server, batches: list[Path], rows: int) -> None:
        self.stardb, self.batches, self.length = systems.StarDB(server), batches, city.DAY * city.BATCH_ROWS / rows
        self.stardb.ask(f"CREATE STREAM pings ({systems.COLUMNS}, {systems.LOCATION})")
        self.set_clock(0)

    def set_clock(self, batches: int) -> None:
        self.stardb.ask(self.moving_clock(batches))

    def moving_clock(self, batches: int) -> str:
        return f"SELECT star.set_clock('{city.START + self.length * batches + timedelta(seconds=1)}')"

    @contextlib.contextmanager
    def listening(self, channels: list[str]) -> Iterator[dict[str, list[bytes]]]:
        """Gathers the payloads of each channel on another thread. They are all there once the block has ended."""
        listener = self.stardb.server.connect()
        listener.execute("; ".join(f"LISTEN {channel}" for channel in [*channels, "done"]).encode())
        heard: dict[str, list[bytes]] = {}

        def hear() -> None:
            while "done" not in heard:
                select.select([listener.pgconn.socket], [], [])
                listener.pgconn.consume_input()
                while notification := listener.pgconn.notifies():
                    heard.setdefault(notification.relname.decode(), []).append(notification.extra)

        with ThreadPoolExecutor() as threads:
            hearing = threads.submit(hear)
            try:
                yield heard
            finally:
                self.stardb.ask("NOTIFY done")
            hearing.result()

    def rate(self, moves_clock: bool) -> float:
        """Rows a second, until the queries have taken in the last of them.

        As with the system's clock, the writer goes on during a refresh. It waits if that is not done by the next.
        """
        rows, timer = systems.count_rows(self.batches), self.stardb.server.connect().pgconn
        self.set_clock(0 if moves_clock else len(self.batches))
        start = time.perf_counter()
        for number, batch in enumerate(self.batches, 1):
            with self.stardb.connection.cursor().copy("COPY pings FROM STDIN (FORMAT csv)") as sink:
                sink.write(batch.read_bytes())
            if moves_clock:
                finish(timer)
                timer.send_query(self.moving_clock(number).encode())
        finish(timer)
        self.set_clock(len(self.batches))
        return rows / (time.perf_counter() - start)


def finish(connection: PGconn) -> None:
    while result := connection.get_result():
        if result.error_message:
            raise SystemExit(result.error_message.decode())


def idle_rate(binary: Path, batches: list[Path], rows: int) -> float:
    with servers.stardb(binary, "--clock", "manual") as server:
        return Replay(server, batches, rows).rate(moves_clock=True)


def geofence(binary: Path, batches: list[Path], rows: int, idle: float) -> str:
    with servers.stardb(binary, "--clock", "manual") as server:
        replay = Replay(server, batches, rows)
        replay.stardb.ask(f"CREATE CONTINUOUS QUERY entered AS {FENCE}")
        rate = replay.rate(moves_clock=False)
        inside = sorted(replay.stardb.ask("SELECT * FROM entered"))
        if inside != sorted(replay.stardb.ask(FENCE.replace("Istream(v.vehicle, z.name)", "v.vehicle, z.name"))):
            raise SystemExit("the geofence does not have what the snapshot query gives")
        [(messages,)] = replay.stardb.ask("SELECT seq FROM star.queries")
    return f"A geofence with {messages:,} messages: ingest {rate:,.0f} rows/s, {rate / idle:.2f} of the idle rate."


def latency(server: servers.Server, schema: str, others: list[str] | None = None) -> tuple[float, float]:
    """The median and the 99th percentile, in ms, from sending an INSERT to hearing of it on another connection."""
    writer, listener, durations = server.connect(), server.connect(), []
    writer.execute(schema.encode())
    create_all(writer, others or [])
    listener.execute("LISTEN hot")
    for number in range(NOTIFICATIONS):
        start = time.perf_counter()
        writer.pgconn.send_query(f"INSERT INTO readings (n, temp) VALUES ({number}, 30)".encode())
        [notification] = listener.notifies(stop_after=1)
        durations.append((time.perf_counter() - start) * 1000)
        finish(writer.pgconn)
        if f'"n":{number},' not in notification.payload:
            raise SystemExit("a notification is for another row")
    cuts = statistics.quantiles(durations, n=100)
    return cuts[49], cuts[98]


STARDB_ALERT = """CREATE STREAM readings (n int, temp float8);
    CREATE CONTINUOUS QUERY hot AS SELECT n, temp FROM readings WHERE temp > 25"""
POSTGRES_ALERT = """CREATE TABLE readings (n int, temp float8);
    CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN PERFORM pg_notify('hot', row_to_json(NEW)::text); RETURN NULL; END $$;
    CREATE TRIGGER hot AFTER INSERT ON readings FOR EACH ROW WHEN (NEW.temp > 25) EXECUTE FUNCTION tell()"""


def measure(binary: Path, batches: list[Path], rows: int, has_postgis: bool) -> Iterator[str]:
    yield geofence(binary, batches, rows, idle_rate(binary, batches, rows))
    with servers.stardb(binary) as server:
        yield "From INSERT to notification: p50 {:.2f} ms, p99 {:.2f} ms.".format(*latency(server, STARDB_ALERT))
    with servers.stardb(binary) as server:
        others = [f"SELECT n, temp FROM readings WHERE n = {-number - 1}" for number in range(OTHER_QUERIES)]
        figures = latency(server, STARDB_ALERT, others)
        yield "Beside {:,} other queries on the stream: p50 {:.2f} ms, p99 {:.2f} ms.".format(len(others), *figures)
    if has_postgis:
        with servers.postgis(*systems.POSTGIS_SETTINGS) as server:
            yield "With PostgreSQL's trigger: p50 {:.2f} ms, p99 {:.2f} ms.".format(*latency(server, POSTGRES_ALERT))
