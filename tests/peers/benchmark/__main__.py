"""Loads the same rows into each system in turn, asks the same questions, and compares the answers."""

import argparse
import importlib.util
import itertools
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .. import servers
from . import adaptive, city, cluster, extraction, standing, storage, strain, systems, workload
from .measure import Measured, agrees, agrees_but_for_rounded_points, measure

CLIENTS = (1, 32)
PEERS = ("PostGIS", "ClickHouse")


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
    for peer in list(results)[1:]:
        ratios = [results[peer].costs[f"{query}, ms"] / ours.costs[f"{query}, ms"] for query in workload.QUERIES]
        print(f"Queries against {peer}, geometric mean: {statistics.geometric_mean(ratios):.1f}x.")
    for query in [query for query in workload.QUERIES if query != "topk"]:
        answers = [answer for run, answer in zip(workload.runs()[1], ours.answers, strict=True) if run.query == query]
        print(f"{query} matches {statistics.median(sum(row[1] for row in answer) for answer in answers):,.0f} rows.")


def other_figures(arguments: argparse.Namespace, batches: list[Path], ours: Measured) -> Iterator[str]:
    binary, rows = arguments.stardb, arguments.rows
    if not arguments.no_standing:
        yield from standing.measure(binary, batches, rows, "PostGIS" in arguments.peers)
        yield from adaptive.measure(binary, batches)
    if not arguments.no_strain:
        yield strain.growth(binary, rows)
        yield strain.beyond_memory(binary, batches, ours)
        yield extraction.measure(binary, batches)
    if not arguments.no_storage:
        yield from storage.measure(binary, batches, rows, "ClickHouse" in arguments.peers)
    if not arguments.no_cluster:
        yield from cluster.measure(binary, batches, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/benchmark", description=__doc__)
    parser.add_argument("--stardb", type=Path, required=True, help="the binary to measure")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--no-inserts", action="store_true", help="skip the small statements, which need pgbench")
    parser.add_argument("--no-strain", action="store_true", help="skip the figures that have no peer")
    parser.add_argument("--no-storage", action="store_true", help="skip sizes, keys, deletions and little memory")
    parser.add_argument("--no-standing", action="store_true", help="skip the continuous queries")
    parser.add_argument("--no-cluster", action="store_true", help="skip the clusters")
    arguments = parser.parse_args()
    if "PostGIS" in arguments.peers or not arguments.no_inserts:
        servers.postgres_programs()
    if "ClickHouse" in arguments.peers and not importlib.util.find_spec("chdb"):
        sys.exit("ClickHouse is missing. Install it with: pip install chdb")

    results, notes = {}, []
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), arguments.rows)
        print(f"{sum(batch.stat().st_size for batch in batches) / arguments.rows:.0f} bytes a row as CSV", flush=True)
        for name in ["StarDB", *arguments.peers]:
            print(f"measuring {name}", flush=True)
            with systems.started(name, arguments.stardb) as system:
                results[name] = measure(system, batches, arguments.rows, () if arguments.no_inserts else CLIENTS)
                if isinstance(system, systems.StarDB) and not arguments.no_strain:
                    notes += [strain.during_ingest(system, batches), strain.restart(system, results[name])]
        report(results)
        for note in itertools.chain(notes, other_figures(arguments, batches, results["StarDB"])):
            print(note, flush=True)
    differences = [
        f"{peer} answers {run.query} after {run.after} differently"
        for peer in arguments.peers
        for run, ours, theirs in zip(workload.runs()[1], results["StarDB"].answers, results[peer].answers, strict=True)
        if not (agrees_but_for_rounded_points if (peer, run.query) == ("ClickHouse", "join") else agrees)(ours, theirs)
    ]
    if differences:
        sys.exit("\n".join(differences))
    print(f"All answers agree with those of {len(arguments.peers)} peers.")


main()
