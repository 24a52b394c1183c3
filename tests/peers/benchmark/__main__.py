"""Loads the same rows into each system in turn, asks the same questions, and compares the answers."""

import argparse
import importlib.util
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from .. import servers
from . import city, systems, workload

PAUSE_SECONDS = 10
CLIENTS = (1, 32)
PEERS = ("PostGIS", "ClickHouse")
# ClickHouse's polygon dictionary rounds each point to 32 bits, which moves a few across a border.
ROUNDED_JOIN_TOLERANCE = 0.005


@dataclass
class Measured:
    """A system's figures by name, and its answer to each timed run."""

    rates: dict[str, float | None] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    answers: list[systems.Answer] = field(default_factory=list)


def measure(system: systems.System, batches: list[Path], rows: int, with_inserts: bool) -> Measured:
    measured = Measured()
    os.sync()
    measured.rates["ingest, rows/s"] = system.load(batches)
    warm_up, timed = workload.runs()
    for run in warm_up:
        system.ask(system.sql(run))
    time.sleep(PAUSE_SECONDS)
    durations: dict[str, list[float]] = {query: [] for query in workload.QUERIES}
    for run in timed:
        sql = system.sql(run)
        start = time.perf_counter()
        answer = system.ask(sql)
        durations[run.query].append(time.perf_counter() - start)
        plain = (tuple(f"{cell:%F %T}" if isinstance(cell, datetime) else cell for cell in row) for row in answer)
        measured.answers.append(sorted(plain))
    measured.costs = {f"{query}, ms": statistics.median(times) * 1000 for query, times in durations.items()}
    measured.costs["bytes a row"] = system.bytes() / rows
    for clients in CLIENTS if with_inserts else ():
        measured.rates[f"INSERTs/s, {clients} at once"] = system.inserts(clients)
    return measured


def agrees(ours: systems.Answer, theirs: systems.Answer, peer: str, query: str) -> bool:
    if (peer, query) == ("ClickHouse", "join"):
        mine, other = ({zone: count for zone, count in answer} for answer in (ours, theirs))
        moved = sum(abs(mine.get(zone, 0) - other.get(zone, 0)) for zone in mine | other)
        return bool(moved <= ROUNDED_JOIN_TOLERANCE * sum(mine.values()))
    cells = (pair for rows in zip(ours, theirs, strict=True) for pair in zip(*rows, strict=True))
    return len(ours) == len(theirs) and all(math.isclose(a, b) if isinstance(a, float) else a == b for a, b in cells)


def report(results: dict[str, Measured]) -> None:
    ours = results["StarDB"]
    print("| | " + " | ".join(results) + " |\n|---|" + "---|" * len(results))
    for name in [*ours.rates, *ours.costs]:
        cells = []
        for measured in results.values():
            figure, own = (measured.rates | measured.costs)[name], (ours.rates | ours.costs)[name]
            cells.append("" if figure is None else f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}")
            if figure and own and measured is not ours:
                cells[-1] += f" ({own / figure if name in ours.rates else figure / own:,.1f}x)"
        print(f"| {name} | " + " | ".join(cells) + " |")
    print("\nIn brackets: how many times better StarDB's figure is.")
    for query in [query for query in workload.QUERIES if query != "topk"]:
        answers = [answer for run, answer in zip(workload.runs()[1], ours.answers, strict=True) if run.query == query]
        print(f"{query} matches {statistics.median(sum(row[1] for row in answer) for answer in answers):,.0f} rows.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/benchmark", description=__doc__)
    parser.add_argument("--stardb", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--no-inserts", action="store_true", help="skip single-row INSERTs, which need pgbench")
    arguments = parser.parse_args()
    if "PostGIS" in arguments.peers or not arguments.no_inserts:
        servers.postgres_programs()
    if "ClickHouse" in arguments.peers and not importlib.util.find_spec("chdb"):
        sys.exit("ClickHouse is missing. Install it with: pip install chdb")

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), arguments.rows)
        print(f"{sum(batch.stat().st_size for batch in batches) / arguments.rows:.0f} bytes a row as CSV", flush=True)
        for name in ["StarDB", *arguments.peers]:
            print(f"measuring {name}", flush=True)
            with systems.started(name, arguments.stardb) as system:
                results[name] = measure(system, batches, arguments.rows, not arguments.no_inserts)
    report(results)
    differences = [
        f"{peer} answers {run.query} after {run.after} differently"
        for peer in arguments.peers
        for run, ours, theirs in zip(workload.runs()[1], results["StarDB"].answers, results[peer].answers, strict=True)
        if not agrees(ours, theirs, peer, run.query)
    ]
    if differences:
        sys.exit("\n".join(differences))
    print(f"All answers agree with those of {len(arguments.peers)} peers.")


main()
