"""Continuous queries under change and overload: a join whose selectivities flip, sampling, and fairness."""

import json
import statistics
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from .. import servers
from . import city, systems

KEYS, FAN_OUT, FLIP_BATCHES = 20_000, 25, 10
CHUNK_ROWS = 5_000
REFRESHES, PERIOD, WINDOW = 1000, 0.1, 10
MAX_ERROR, CONFIDENCE, OVERLOAD = 0.1, 0.95, 5
# Every row is this near to every one of these places, which takes a geodesic for each to find out.
HEAVY = " AND ".join(
    f"ST_Distance(loc::geography, ST_Point({-74 + step / 50}, 40.7, 4326)::geography) < 90000" for step in range(8)
)
SUMS = f"SELECT topic, Count(), sum(fare) FROM pings [RANGE {WINDOW} s] WHERE {{}} GROUP BY topic SYNC {PERIOD} s"

Message = dict[str, Any]


def join_rate(binary: Path, tables: str, options: str) -> tuple[float, systems.Answer]:
    """Rows a second after the flip, and the result. Before it the keys have many rows in b and none in c."""
    with servers.stardb(binary, "--clock", "manual") as server:
        stardb, rows = systems.Wire(server), f"generate_series(0, {KEYS * FAN_OUT - 1}) n"
        stardb.ask("CREATE STREAM a (k int); CREATE STREAM b (k int, n int); CREATE STREAM c (k int, n int)")
        for name, first in (("b", 0), ("c", KEYS)):
            stardb.ask(f"INSERT INTO {name} SELECT {first} + n % {KEYS}, n FROM {rows} UNION ALL SELECT -1, 1")
        joined = f"FROM a [ROWS 100], {tables} WHERE a.k = b.k AND a.k = c.k"
        stardb.ask(f"CREATE CONTINUOUS QUERY q WITH ({options}) AS SELECT Count(), sum(b.n + c.n) {joined}")
        for first in (0, KEYS):
            keys = (-1 if row % 90 == 0 else first + row * 7919 % KEYS for row in range(city.BATCH_ROWS))
            batch, start = "".join(f"{key}\n" for key in keys), time.perf_counter()
            for _ in range(FLIP_BATCHES):
                with stardb.connection.cursor().copy("COPY a FROM STDIN") as sink:
                    sink.write(batch)
            result = stardb.ask("SELECT * FROM q")
        return FLIP_BATCHES * city.BATCH_ROWS / (time.perf_counter() - start), result


def flip(binary: Path) -> str:
    cases = [("c, b", "adaptive = on"), ("b, c", "adaptive = off"), ("c, b", "adaptive = off")]
    (ours, best, stale), results = zip(*(join_rate(binary, *case) for case in cases), strict=True)
    if any(result != results[0] for result in results):
        raise SystemExit("the order of a join has changed its result")
    return (
        f"A three-way join after a flip: {ours:,.0f} rows/s, {ours / best:.2f} of the best fixed order's {best:,.0f} "
        f"and {ours / stale:.1f}x the stale order's {stale:,.0f}."
    )


class Live:
    """A server on the system's clock, whose rows count from their arrival, and a listener."""

    def __init__(self, server: servers.Server, chunks: list[bytes], queries: dict[str, str]) -> None:
        self.stardb, self.chunks, self.listener = systems.Wire(server), chunks, server.connect()
        self.heard: dict[str, dict[str, Message]] = {name: {} for name in queries}
        self.stardb.ask(
            f"CREATE STREAM pings ({systems.COLUMNS}, {systems.LOCATION}, at timestamptz) WITH (time = 'at')"
        )
        for name, query in queries.items():
            self.stardb.ask(f"CREATE CONTINUOUS QUERY {name} {query}")
            self.listener.execute(f"LISTEN {name}".encode())

    def listen(self, seconds: float) -> None:
        for notification in self.listener.notifies(timeout=seconds):
            message = json.loads(notification.payload)
            message["late"] = time.time() - datetime.fromisoformat(message["time"]).timestamp()
            self.heard[message["query"]][message["time"]] = message

    def write(self, seconds: float, rate: float) -> float:
        """Offers rows at a rate, and returns the rate at which they were taken."""
        listening, start, count = threading.Thread(target=self.listen, args=(seconds,)), time.perf_counter(), 0
        listening.start()
        while (elapsed := time.perf_counter() - start) < seconds:
            time.sleep(max(0, count * CHUNK_ROWS / rate - elapsed))
            columns = "time, lon, lat, vehicle, topic, fare, text"
            with self.stardb.connection.cursor().copy(f"COPY pings ({columns}) FROM STDIN (FORMAT csv)") as sink:
                sink.write(self.chunks[count % len(self.chunks)])
            count += 1
        listening.join()
        return count * CHUNK_ROWS / elapsed

    def lateness(self, query: str, skipped: float = 0) -> str:
        late = [message["late"] * 1000 for message in self.heard[query].values()][int(skipped / PERIOD) :]
        cuts = statistics.quantiles(late, n=100)
        return f"p50 {cuts[49]:,.0f} ms, p99 {cuts[98]:,.0f} ms"


def is_within_bound(message: Message, exact: Message) -> bool:
    rows = {row["topic"]: row for row in message["rows"]}
    return all(
        truth["topic"] in rows
        and abs(rows[truth["topic"]][name] - truth[name])
        <= (rows[truth["topic"]].get("star.error", 0) + 1e-9) * truth[name]
        for truth in exact["rows"]
        for name in ("count", "sum")
    )


def overload(binary: Path, batches: list[Path]) -> Iterator[str]:
    lines = batches[0].read_bytes().splitlines(keepends=True)
    chunks = [b"".join(lines[first : first + CHUNK_ROWS]) for first in range(0, len(lines), CHUNK_ROWS)]
    light, heavy = "AS " + SUMS.format("true"), "AS " + SUMS.format(HEAVY)
    with servers.stardb(binary) as server:
        idle = Live(server, chunks, {}).write(5, float("inf"))
    with servers.stardb(binary) as server:
        live = Live(server, chunks, {"light": light, "heavy": heavy})
        # The first rows only fill the queue, and the first window's rows do not leave it yet.
        live.write(4 * WINDOW, float("inf"))
        exact = live.write(3 * WINDOW, float("inf"))
        [(lag,)] = live.stardb.ask("SELECT lag FROM star.queries WHERE name = 'heavy'")
    yield (
        f"An exact heavy query slows the writer to {exact:,.0f} rows/s, {exact / idle:.3f} of the idle {idle:,.0f}, "
        f"and lags {lag.total_seconds():.0f} s. A light one beside it is late by {live.lateness('light')}."
    )
    with servers.stardb(binary) as server:
        sampled = f"WITH (max_error = {MAX_ERROR}, confidence = {CONFIDENCE}) {heavy}"
        live = Live(server, chunks, {"light": light, "sampled": sampled})
        rate = live.write(WINDOW + REFRESHES * PERIOD + 1, OVERLOAD * exact)
        messages = list(live.heard["sampled"].values())[int(WINDOW / PERIOD) :][:REFRESHES]
        within = sum(
            is_within_bound(message, live.heard["light"][message["time"]])
            for message in messages
            if message["time"] in live.heard["light"]
        )
        error, share = (
            statistics.median(message.get(name, default) for message in messages)
            for name, default in (("error", 0), ("sample_rate", 1))
        )
        start = time.perf_counter()
        while live.stardb.ask("SELECT FROM star.queries WHERE approximation IS NOT NULL"):
            live.listen(PERIOD)
        if any("error" in message for message in live.heard["light"].values()):
            raise SystemExit("an exact query has been sampled")
    yield (
        f"With max_error = {MAX_ERROR}, at {rate:,.0f} rows/s ({rate / exact:.1f}x): "
        f"late by {live.lateness('sampled', WINDOW)}; "
        f"median sample rate {share:.3f} and bound {error:.3f}; all groups within their bounds in {within} of "
        f"{len(messages)} refreshes; exact again {time.perf_counter() - start:.0f} s after the load."
    )


def measure(binary: Path, batches: list[Path]) -> Iterator[str]:
    yield flip(binary)
    yield from overload(binary, batches)
