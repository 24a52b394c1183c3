"""StarDB on its own: queries during ingest, a restart, more data than memory, and ten times the rows."""

import itertools
import re
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

from .. import servers
from . import city, systems, workload
from .measure import Measured, agrees, ask_all, plain

GROWTH_QUERIES = ("zone", "borough")


def during_ingest(stardb: systems.StarDB, batches: list[Path]) -> str:
    """Asks the six queries in turn while the same rows are copied into a second stream."""
    loader = threading.Thread(target=systems.copy, args=(stardb.server.connect(), "live", batches))
    timed, durations = workload.runs()[1], []
    runs = itertools.cycle(sorted(timed, key=lambda run: run.after[::-1]))
    loader.start()
    while loader.is_alive():
        sql, start = stardb.sql(next(runs)), time.perf_counter()
        stardb.ask(sql)
        durations.append((time.perf_counter() - start) * 1000)
    stardb.ask("TRUNCATE live")
    cuts = statistics.quantiles(durations, n=100)
    return f"{len(durations):,} queries during ingest: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms."


def restart(stardb: systems.StarDB, measured: Measured) -> str:
    """From starting the process after a kill -9 to the answer of a zone query."""
    run = workload.runs()[1][0]
    stardb.ask("CHECKPOINT")
    stardb.server.stop(signal.SIGKILL)
    start = time.perf_counter()
    stardb.server.start()
    stardb.connection = stardb.server.connect()
    answer = plain(stardb.ask(stardb.sql(run)))
    seconds = time.perf_counter() - start
    if answer != measured.answers[0]:
        raise SystemExit("the answer is different after a restart")
    return f"First answer after a restart: {seconds:.2f} s, {seconds / measured.load_seconds:.2f} of the time to load."


def beyond_memory(binary: Path, batches: list[Path], measured: Measured) -> str:
    limit = measured.bytes // 3
    with servers.stardb(binary, "--memory-limit", f"{limit >> 10}kB") as server:
        stardb = systems.StarDB(server)
        stardb.load(batches)
        limited = ask_all(stardb)
        status = Path(f"/proc/{server.process and server.process.pid}/status").read_text()
    answers = zip(workload.runs()[1], limited.answers, measured.answers, strict=True)
    if not all(agrees(ours, expected) for _, ours, expected in answers):
        raise SystemExit("the answers are different under a memory limit")
    peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10
    times = ", ".join(f"{name} {cost:.1f}" for name, cost in limited.costs.items())
    return (
        f"With a limit of {limit >> 20} MB: the same answers, peak resident memory {peak / limit:.2f} of it; {times}."
    )


def growth(binary: Path, rows: int) -> str:
    """After the usual pause, and again once CHECKPOINT has finished the merges that the load left."""
    costs: dict[str, list[dict[str, float]]] = {"after the pause": [], "merged": []}
    for count in (rows // 2, rows * 5):
        limit = f"{max(count * 320 >> 20, 4096)}MB"
        with tempfile.TemporaryDirectory() as folder, servers.stardb(binary, "--memory-limit", limit) as server:
            stardb = systems.StarDB(server)
            stardb.load(city.write_batches(Path(folder), count))
            costs["after the pause"].append(ask_all(stardb).costs)
            stardb.ask("CHECKPOINT")
            costs["merged"].append(ask_all(stardb).costs)
    lines = []
    for (when, both), query in itertools.product(costs.items(), GROWTH_QUERIES):
        few, many = (cost[f"{query}, ms"] for cost in both)
        lines.append(
            f"{query}, {rows // 2:,} to {rows * 5:,} rows, {when}: {few:.2f} to {many:.2f} ms ({many / few:.1f}x)."
        )
    return "\n".join(lines)
