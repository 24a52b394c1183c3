"""Queries in event time beside ingest, `since` beside loading, and MATCHES beside CONTAINS."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .. import servers
from . import city
from .standing import Replay

LATENESS = "lateness = '2 minutes'"
CROSSINGS = "SELECT * FROM crossings('pings', 'vehicle', 'zones', 'name')"
QUERIES = {
    "crossings": CROSSINGS,
    "lag": "SELECT * FROM (SELECT vehicle, time, ST_DistanceSphere(loc, lag(loc) OVER "
    "(PARTITION BY vehicle ORDER BY time)) AS metres FROM pings) x WHERE metres > 5000",
    "roll-up": "SELECT now() AS time, z.name, count(*) AS n FROM pings [RANGE 1 hour SLIDE 1 hour] p "
    "JOIN zones z ON p.loc INSIDE z.geom GROUP BY z.name",
}
RUNS = 3


def ingest(binary: Path, batches: list[Path], rows: int, query: str | None) -> tuple[float, int, int]:
    """Rows a second, and then the bytes of the query's state and the rows that it has stored."""
    with servers.stardb(binary, "--clock", "manual") as server:
        replay = Replay(server, batches, rows)
        if not query:
            return replay.rate(moves_clock=True), 0, 0
        replay.stardb.ask(f"CREATE CONTINUOUS QUERY q INTO kept WITH ({LATENESS}) AS {query}")
        rate = replay.rate(moves_clock=True)
        replay.stardb.ask("SELECT star.set_clock(now() + interval '2 minutes')")
        [(state, late)] = replay.stardb.ask("SELECT state_bytes, late_rows FROM star.queries")
        [(stored,)] = replay.stardb.ask("SELECT count(*) FROM kept")
        if late or "SLIDE" not in query and [(stored,)] != replay.stardb.ask(f"SELECT count(*) FROM ({query}) q"):
            raise SystemExit(f"a query in event time has not stored what the snapshot query gives: {query}")
        return rate, state, stored


def seconds(replay: Replay, statement: str) -> float:
    start = time.perf_counter()
    replay.stardb.ask(statement)
    return time.perf_counter() - start


def searches(replay: Replay) -> Iterator[str]:
    common, frequent, rare = city.word(3), city.word(40), city.word(5000)
    for search, same in {
        rare: f"text CONTAINS '{rare}'",
        f"{common} {frequent}": f"text CONTAINS '{common} {frequent}'",
        f"{frequent} OR {rare}": f"text CONTAINS '{frequent}' OR text CONTAINS '{rare}'",
        f"{frequent} -{common}": f"text CONTAINS '{frequent}' AND NOT text CONTAINS '{common}'",
        f"{frequent}*": f"text CONTAINS '{frequent}'",
    }.items():
        queries = [f"SELECT count(*), sum(fare) FROM pings WHERE {test}" for test in (f"text MATCHES '{search}'", same)]
        # A constant of its own keeps each run from finding a view.
        runs = [[seconds(replay, f"{query} AND fare > {run / 100}") for query in queries] for run in range(21)]
        times = [statistics.median(own) * 1000 for own in zip(*runs, strict=True)]
        counts = [replay.stardb.ask(query)[0][0] for query in queries]
        yield f"MATCHES '{search}': {times[0]:.1f} ms, {counts[0]:,} rows. CONTAINS: {times[1]:.1f} ms, {counts[1]:,}."


def stored_rows(binary: Path, batches: list[Path], rows: int) -> Iterator[str]:
    with servers.stardb(binary, "--clock", "manual") as server:
        replay = Replay(server, batches, rows)
        loaded = replay.rate(moves_clock=True)
        for number, (kind, query) in enumerate(QUERIES.items()):
            create = f"CREATE CONTINUOUS QUERY q INTO kept{number} WITH ({LATENESS}, since = '{city.START}') AS {query}"
            rate = rows / seconds(replay, create)
            yield f"`since` with {kind}: {rate:,.0f} rows/s, {rate / loaded:.2f} times the rate of loading."
            replay.stardb.ask("DROP CONTINUOUS QUERY q")
        yield from searches(replay)


def measure(binary: Path, rows: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), rows, city.Fleet())
        yield "| Query | Share of the idle rate | Rows stored | State after a tenth of the rows | After all |"
        yield "|---" * 5 + "|"
        for kind, query in QUERIES.items():
            runs = [(ingest(binary, batches, rows, None), ingest(binary, batches, rows, query)) for _ in range(RUNS)]
            share = statistics.median(ours[0] / idle[0] for idle, ours in runs)
            _, state, stored = runs[0][1]
            _, early_state, _ = ingest(binary, batches[: len(batches) // 10], rows, query)
            yield f"| {kind} | {share:.2f} | {stored:,} | {early_state:,} | {state:,} |"
        yield from stored_rows(binary, batches, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    for line in measure(parser.parse_args().stardb, city.ROWS):
        print(line, flush=True)


if __name__ == "__main__":
    main()
