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
from . import (
    adaptive,
    city,
    cluster,
    connectors,
    event_time,
    everyday,
    extraction,
    kinds,
    standing,
    storage,
    strain,
    systems,
    traffic,
    windows,
    workload,
)
from .measure import Measured, Runs, agrees, agrees_but_for_rounded_points, ask_everyday, measure

CLIENTS = (1, 32)
PEERS = ("PostGIS", "ClickHouse", "DuckDB")


def rounded(figure: float) -> str:
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}"


def report(results: dict[str, Measured]) -> None:
    ours = results["StarDB"]
    print("| | " + " | ".join(results) + " |\n|---|" + "---|" * len(results))
    for name in [*ours.rates, *ours.costs]:
        cells = []
        for measured in results.values():
            figure, own = (measured.rates | measured.costs)[name], (ours.rates | ours.costs)[name]
            cells.append("" if figure is None else rounded(figure))
            if figure and own and measured is not ours:
                cells[-1] += f" ({own / figure if name in ours.rates else figure / own:,.1f}x)"
        print(f"| {name} | " + " | ".join(cells) + " |")
    print("\nIn brackets: how many times better StarDB's figure is.")
    for peer in list(results)[1:]:
        ratios = [results[peer].costs[f"{query}, ms"] / ours.costs[f"{query}, ms"] for query in workload.QUERIES]
        print(f"Queries against {peer}, geometric mean: {statistics.geometric_mean(ratios):.1f}x.")
    for name, measured in results.items():
        print(f"First runs on {name}, ms:", ", ".join(f"{query} {rounded(ms)}" for query, ms in measured.cold.items()))
    for query in [query for query in workload.QUERIES if query != "topk"]:
        answers = [answer for run, answer in zip(workload.runs()[1], ours.answers, strict=True) if run.query == query]
        print(f"{query} matches {statistics.median(sum(row[1] for row in answer) for answer in answers):,.0f} rows.")


def report_everyday(results: dict[str, dict[str, Runs]], title: str, queries: list[str]) -> None:
    peers = list(results)[1:]
    print("| ms | First run | " + " | ".join(results) + " | Times the best |\n|" + "---|" * (len(results) + 3))
    ratios = []
    for query in queries:
        ours = results["StarDB"][query]
        theirs = [results[peer][query].warm_ms for peer in peers if query in results[peer]]
        ratios += [min(theirs) / ours.warm_ms] if theirs else []
        cells = [rounded(runs[query].warm_ms) if query in runs else "" for runs in results.values()]
        ratio = f"{ratios[-1]:.1f}" if theirs else ""
        print(f"| {query} | {rounded(ours.seconds[0] * 1000)} | {' | '.join(cells)} | {ratio} |")
    if ratios:
        print(f"{title} queries against the best peer, geometric mean: {statistics.geometric_mean(ratios):.1f}x.")


def differences(six: dict[str, Measured], daily: dict[str, dict[str, Runs]]) -> Iterator[str]:
    for peer in list(six)[1:]:
        for run, ours, theirs in zip(workload.runs()[1], six["StarDB"].answers, six[peer].answers, strict=True):
            is_estimate = (peer, run.query) == ("ClickHouse", "join")
            if not (agrees_but_for_rounded_points if is_estimate else agrees)(ours, theirs):
                yield f"{peer} answers {run.query} after {run.after} differently"
    for peer in list(daily)[1:]:
        for query, runs in daily[peer].items():
            is_estimate = peer == "ClickHouse" and query in everyday.ESTIMATED_BY_CLICKHOUSE
            test = agrees_but_for_rounded_points if is_estimate else agrees
            if not all(map(test, daily["StarDB"][query].answers, runs.answers)):
                yield f"{peer} answers {query} differently"


def other_figures(arguments: argparse.Namespace, batches: list[Path], ours: Measured) -> Iterator[str]:
    binary, rows = arguments.stardb, arguments.rows
    if not arguments.no_inserts:
        yield from traffic.measure(binary, batches)
        yield from connectors.measure(binary, batches)
    if not arguments.no_standing:
        yield from standing.measure(binary, batches, rows, "PostGIS" in arguments.peers)
        yield from kinds.measure(binary, batches, rows, kinds.CASES)
        yield from event_time.measure(binary, rows)
        if arguments.flink:
            yield from windows.measure(binary, arguments.flink, batches, rows)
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
    parser.add_argument("--flink", type=Path, help="a Python that has apache-flink, which needs Java")
    parser.add_argument("--rows", type=int, default=city.ROWS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument(
        "--no-inserts", action="store_true", help="skip the ways in and out, which need PostGIS and Mosquitto"
    )
    parser.add_argument("--no-strain", action="store_true", help="skip the figures that have no peer")
    parser.add_argument("--no-storage", action="store_true", help="skip sizes, keys, deletions and little memory")
    parser.add_argument("--no-standing", action="store_true", help="skip the continuous queries")
    parser.add_argument("--no-cluster", action="store_true", help="skip the clusters")
    arguments = parser.parse_args()
    if "PostGIS" in arguments.peers or not arguments.no_inserts:
        servers.postgres_programs()
    for peer, package in (("ClickHouse", "chdb"), ("DuckDB", "duckdb")):
        if peer in arguments.peers and not importlib.util.find_spec(package):
            sys.exit(f"{peer} is missing. Install it with: pip install {package}")

    results, daily, notes = {}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), arguments.rows)
        print(f"{sum(batch.stat().st_size for batch in batches) / arguments.rows:.0f} bytes a row as CSV", flush=True)
        for name in ["StarDB", *arguments.peers]:
            print(f"measuring {name}", flush=True)
            if name == "DuckDB":
                with systems.duckdb(batches) as duckdb:
                    daily[name] = ask_everyday(name, duckdb.send)
                continue
            with systems.started(name, arguments.stardb) as system:
                results[name] = measure(system, batches, arguments.rows)
                system.prepare_everyday()
                daily[name] = ask_everyday(name, system.send)
                for count in () if arguments.no_inserts else CLIENTS:
                    results[name].rates[f"INSERTs/s, {count} at once"] = system.inserts(count)
                if isinstance(system, systems.StarDB) and not arguments.no_strain:
                    notes += [strain.during_ingest(system, batches), strain.restart(system, results[name])]
        report(results)
        further = list(everyday.further(everyday.constants()[0]))
        report_everyday(daily, "Everyday", [query for query in daily["StarDB"] if query not in further])
        report_everyday(daily, "Further", further)
        for note in itertools.chain(notes, other_figures(arguments, batches, results["StarDB"])):
            print(note, flush=True)
    if different := "\n".join(differences(results, daily)):
        sys.exit(different)
    print(f"All answers agree with those of {len(arguments.peers)} peers.")


main()
