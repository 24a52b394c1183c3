"""Very many continuous queries of one kind, each with its own box, word or vehicle."""

import argparse
import json
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import servers
from . import city
from .standing import REPLAYED_BATCHES, Box, Replay, boxes, create_all, idle_rate, resident_bytes

CHECKED = 100
WINDOW = "FROM pings [RANGE 2 hours] WHERE loc INSIDE bbox({box})"
SYNC = " SYNC 1 minute"
KINDS = {
    "count": f"SELECT Count(), max(fare) {WINDOW}{SYNC}",
    "TopK": f"SELECT topic, TopK() {WINDOW} GROUP BY topic{SYNC}",
    "distinct": f"SELECT count(DISTINCT vehicle) {WINDOW}{SYNC}",
    "count with a fare": f"SELECT Count() {WINDOW} AND fare > {{fare}}{SYNC}",
    "top three": f"SELECT topic, Count() {WINDOW} GROUP BY 1 HAVING Count() > 1 ORDER BY 2 DESC, 1 LIMIT 3{SYNC}",
    "rows with a word": f"SELECT Istream(vehicle, fare) {WINDOW} AND text CONTAINS '{{word}}'",
    "one vehicle": "SELECT Istream(vehicle, fare) FROM pings WHERE vehicle = {vehicle} AND fare > {fare}",
    "geofence": "SELECT Istream(vehicle) FROM pings [PARTITION BY vehicle ROWS 1] WHERE loc INSIDE bbox({box})",
}


@dataclass
class Case:
    kind: str
    queries: int = 100_000
    listened: int = 1000
    vehicles_drive: bool = False

    def query(self, number: int, box: Box) -> str:
        fare = 20 + number * 7919 % 4000 / 100
        return KINDS[self.kind].format(box=box.corners, word=box.word, vehicle=number % city.VEHICLES, fare=fare)


CASES = [
    *(Case(kind) for kind in KINDS if kind != "geofence"),
    Case("geofence", vehicles_drive=True),
    Case("geofence", 10_000),
    Case("count", 1_000_000),
    Case("count", 5000, 5000),
    Case("TopK", 5000, 5000),
]


def check(replay: Replay, queries: list[str], heard: dict[str, list[bytes]]) -> None:
    """Compares some results, and the last message of each Rstream, with the snapshot queries."""
    for number in range(0, len(queries), len(queries) // CHECKED):
        snapshot = re.sub(r"Istream\((.*?)\)", r"\1", queries[number].removesuffix(SYNC))
        expected = sorted(replay.stardb.ask(snapshot))
        results = [replay.stardb.ask(f"SELECT * FROM q{number}")]
        if queries[number].endswith(SYNC) and (payloads := heard.get(f"q{number}")):
            results.append([tuple(row.values()) for row in json.loads(payloads[-1])["rows"]])
        if any(sorted(result) != expected for result in results):
            raise SystemExit(f"a continuous query does not have what the snapshot query gives: {snapshot}")


def run(binary: Path, case: Case, batches: list[Path], rows: int, idle: float) -> str:
    queries = [case.query(number, box) for number, box in enumerate(boxes(case.queries))]
    with servers.stardb(binary, "--clock", "manual") as server:
        replay = Replay(server, batches, rows)
        before, start = resident_bytes(server), time.perf_counter()
        create_all(replay.stardb.connection, queries)
        created, size = case.queries / (time.perf_counter() - start), (resident_bytes(server) - before) / case.queries
        with replay.listening([f"q{number}" for number in range(case.listened)]) as heard:
            rate = replay.rate(moves_clock=True)
            replay.stardb.ask("SELECT star.set_clock(date_trunc('minute', now()) + interval '1 minute')")
        check(replay, queries, heard)
        [(sent,)] = replay.stardb.ask("SELECT sum(seq)::int8 FROM star.queries")
        server.stop()
        start = time.perf_counter()
        server.start()
        server.connect().execute(f"SELECT seq FROM star.queries WHERE name = 'q{case.queries - 1}'".encode())
        restart = time.perf_counter() - start
    kind = f"{case.kind}, vehicles driving" if case.vehicles_drive else case.kind
    figures = f"{rate / idle:.2f} | {sent:,} | {size:,.0f} | {created:,.0f} | {restart:.1f}"
    return f"| {kind} | {case.queries:,} | {case.listened:,} | {figures} |"


def measure(binary: Path, batches: list[Path], rows: int, cases: list[Case]) -> Iterator[str]:
    batches = batches[:REPLAYED_BATCHES]
    idle = statistics.median(idle_rate(binary, batches, rows) for _ in range(3))
    yield f"Idle ingest: {idle:,.0f} rows/s."
    yield "| Kind | Queries | Listened to | Share of the idle rate | Messages | Bytes each | Created/s | Restart, s |"
    yield "|---" * 8 + "|"
    with tempfile.TemporaryDirectory() as folder:
        driving = city.write_batches(Path(folder), rows, city.Fleet(), len(batches))
        for case in cases:
            yield run(binary, case, driving if case.vehicles_drive else batches, rows, idle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"any of {list(KINDS)}")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), city.ROWS, None, REPLAYED_BATCHES)
        for line in measure(
            arguments.stardb, batches, city.ROWS, [case for case in CASES if case.kind in arguments.kinds]
        ):
            print(line, flush=True)


if __name__ == "__main__":
    main()
