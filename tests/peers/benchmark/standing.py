"""Continuous queries: 100,000 standing boxes, a geofence, and the time from an INSERT to its notification."""

import json
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
from psycopg.pq.abc import PGconn

from .. import servers
from . import city, systems

QUERIES = 100_000
# 350 m east and north, in degrees.
BOX = np.array([0.00415, 0.00315])
WINDOW = "1 hour"
CREATED_AT_ONCE, LISTENED, CHECKED = 1000, 1000, 200
POSTGIS_ROWS = 200_000
NOTIFICATIONS = 3000
FENCE = (
    "SELECT Istream(v.vehicle, z.name) FROM pings [PARTITION BY vehicle ROWS 1] v JOIN zones z ON v.loc INSIDE z.geom"
)


@dataclass
class Box:
    corners: str
    word: str | None

    def query(self) -> str:
        word = f" AND text CONTAINS '{self.word}'" if self.word else ""
        return f"SELECT Count(), max(fare) FROM pings [RANGE {WINDOW}] WHERE loc INSIDE bbox({self.corners}){word}"


def boxes() -> list[Box]:
    """Evenly over the city. Every other one has a word, as frequent as it is in the rows."""
    random = np.random.default_rng(3)
    corners = random.uniform(city.SOUTH_WEST, city.NORTH_EAST - BOX, (QUERIES, 2))
    words = [city.word(rank) for rank in city.zipf(random, city.VOCABULARY, QUERIES)]
    sides = (", ".join(f"{side:.6f}" for side in [*corner, *(corner + BOX)]) for corner in corners)
    return [Box(box, word if number % 2 else None) for number, (box, word) in enumerate(zip(sides, words, strict=True))]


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


def standing_boxes(binary: Path, batches: list[Path], rows: int, idle: float) -> tuple[float, str]:
    """The ingest rate under the standing queries, and a report."""
    with servers.stardb(binary, "--clock", "manual") as server:
        replay, listener, all_boxes = Replay(server, batches, rows), server.connect(), boxes()
        before, start = resident_bytes(server), time.perf_counter()
        statements = [
            f"CREATE CONTINUOUS QUERY q{number} AS {box.query()} SYNC 1 minute" for number, box in enumerate(all_boxes)
        ]
        for first in range(0, QUERIES, CREATED_AT_ONCE):
            replay.stardb.ask("; ".join(statements[first : first + CREATED_AT_ONCE]))
        seconds, empty = time.perf_counter() - start, (resident_bytes(server) - before) / QUERIES
        listener.execute("; ".join(f"LISTEN q{number}" for number in range(LISTENED)).encode())
        rate = replay.rate(moves_clock=True)
        [(state,)] = replay.stardb.ask("SELECT avg(state_bytes)::float8 FROM star.queries WHERE method = 'panes'")
        replay.stardb.ask("SELECT star.set_clock(date_trunc('minute', now()) + interval '1 minute')")
        due = LISTENED * (len(batches) + 1)
        messages = [json.loads(heard.payload) for heard in listener.notifies(timeout=60, stop_after=due)]
        latest = {message["query"]: [tuple(row.values()) for row in message["rows"]] for message in messages}
        if len(messages) != due or any(
            latest[f"q{number}"] != replay.stardb.ask(box.query()) for number, box in enumerate(all_boxes[:CHECKED])
        ):
            raise SystemExit("the standing queries have not sent what the snapshot queries give")
    return rate, (
        f"{QUERIES:,} standing queries: created in {seconds:.0f} s; {empty:,.0f} resident bytes each and {state:,.0f} "
        f"of panes; ingest {rate:,.0f} rows/s, {rate / idle:.2f} of the idle {idle:,.0f}."
    )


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


def postgis_matching(server: servers.Server, batches: list[Path]) -> float:
    """Rows a second that PostGIS matches with the boxes and sums up, once they are stored."""
    postgis = systems.Wire(server)
    postgis.ask(f"CREATE TABLE pings ({systems.COLUMNS}, {systems.LOCATION})")
    postgis.ask("CREATE TABLE boxes (id int, word text, geom geometry)")
    values = (
        f"({number}, nullif('{box.word or ''}', ''), ST_MakeEnvelope({box.corners}, 4326))"
        for number, box in enumerate(boxes())
    )
    postgis.ask("INSERT INTO boxes VALUES " + ", ".join(values))
    batches = batches[: POSTGIS_ROWS // city.BATCH_ROWS]
    systems.copy(postgis.connection, "pings", batches)
    for statement in (
        "CREATE INDEX ON boxes USING gist (geom)",
        "CLUSTER boxes USING boxes_geom_idx",
        "VACUUM ANALYZE",
    ):
        postgis.ask(statement)
    start = time.perf_counter()
    postgis.ask("""SELECT count(*) FROM (SELECT id, count(*), max(fare) FROM pings JOIN boxes
        ON ST_Intersects(geom, loc) AND (word IS NULL OR word = ANY (string_to_array(text, ' '))) GROUP BY id) sums""")
    return systems.count_rows(batches) / (time.perf_counter() - start)


def latency(server: servers.Server, schema: str) -> tuple[float, float]:
    """The median and the 99th percentile, in ms, from sending an INSERT to hearing of it on another connection."""
    writer, listener, durations = server.connect(), server.connect(), []
    writer.execute(schema.encode())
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
    with servers.stardb(binary, "--clock", "manual") as server:
        idle = Replay(server, batches, rows).rate(moves_clock=True)
    rate, report = standing_boxes(binary, batches, rows, idle)
    yield report
    yield geofence(binary, batches, rows, idle)
    with servers.stardb(binary) as server:
        ours = latency(server, STARDB_ALERT)
    yield f"From INSERT to notification: p50 {ours[0]:.2f} ms, p99 {ours[1]:.2f} ms."
    if has_postgis:
        with servers.postgis(*systems.POSTGIS_SETTINGS) as server:
            theirs, matching = latency(server, POSTGRES_ALERT), postgis_matching(server, batches)
        yield f"With a trigger: p50 {theirs[0]:.2f} ms, p99 {theirs[1]:.2f} ms. Ours is {ours[1] / theirs[1]:.1f}x."
        yield f"PostGIS matches {matching:,.0f} rows/s with the same boxes. Our ingest is {rate / matching:.1f}x."
