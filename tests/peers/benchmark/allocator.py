"""Compares the server's allocator with tuned mimalloc alone: `python -m peers.benchmark.allocator BINARY`."""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import servers
from . import city, systems, workload

THREADS = (2, 16)
# Keep free pages as long as the server does, and back them with huge pages.
MIMALLOC_TUNING = ("MIMALLOC_PURGE_DELAY=10000", "MIMALLOC_ALLOW_THP=2", "MIMALLOC_ARENA_EAGER_COMMIT=1")
# A sort, a large GROUP BY and a hash join, each of which allocates many large buffers.
HEAVY_QUERIES = (
    "SELECT sum(fare) FROM (SELECT fare FROM pings WHERE vehicle % 8 = 0 ORDER BY lat OFFSET 1) sorted",
    "SELECT count(*) FROM (SELECT vehicle % 5000, lower(topic), max(fare + 1) FROM pings GROUP BY 1, 2) groups",
    "SELECT count(*) FROM pings a JOIN pings b ON a.time = b.time WHERE a.vehicle < 2000 AND b.fare > 20",
)


def launcher(allocator: str) -> list[str]:
    """What to run the server under. With too few addresses for its large blocks, it leaves them to mimalloc."""
    if allocator == "StarDB":
        return []
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return ["prlimit", f"--as={3 * memory}", "env", *MIMALLOC_TUNING]


def seconds_to_ask(server: servers.Server, queries: list[str], clients: int) -> float:
    def ask(share: list[str]) -> None:
        with server.connect() as connection:
            for sql in share:
                connection.execute(sql.encode()).fetchall()

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, [queries[client::clients] for client in range(clients)]))
    return time.perf_counter() - start


def measure(binary: Path, batches: list[Path], allocator: str, threads: int) -> dict[str, float]:
    os.sync()
    with servers.stardb(binary, "--threads", str(threads), launcher=launcher(allocator)) as server:
        stardb = systems.StarDB(server)
        figures = {"Ingest, rows/s": stardb.load(batches)}
        stardb.ask("CHECKPOINT")
        six = [stardb.sql(run) for runs in workload.runs() for run in runs]
        figures["The six queries, ms each"] = seconds_to_ask(server, six, threads) * 1000 / len(six)
        heavy = list(HEAVY_QUERIES) * 4
        figures["Sorts, groups and joins, ms each"] = seconds_to_ask(server, heavy, 2) * 1000 / len(heavy)
        assert server.process
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        figures["Peak resident memory, MB"] = int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1024
        return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = [(allocator, threads) for threads in THREADS for allocator in ("StarDB", "mimalloc")]
    samples: dict[str, dict[tuple[str, int], list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), arguments.rows)
        for case in cases * arguments.rounds:
            for name, figure in measure(arguments.binary, batches, *case).items():
                samples[name][case].append(figure)
    print("| | " + " | ".join(f"{allocator}, {threads} threads" for allocator, threads in cases) + " |")
    for name, by_case in samples.items():
        cells = (f"{statistics.median(each):,.1f} ({min(each):,.1f} to {max(each):,.1f})" for each in by_case.values())
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
