"""The work that a cluster does, since two cores cannot show it running faster, and how soon it recovers."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psycopg

from .. import servers
from . import city, kinds, standing, systems, workload
from .measure import PAUSE_SECONDS, agrees, plain

SIZES = (1, 2, 4, 8)
COPIES = 2
SMALL_ROWS, SMALL_COMMITS = 100, 2000
GENERAL_BATCHES, GENERAL_RUNS, INSERTING_CLIENTS = 20, 20, 32
GENERAL = """SELECT topic, count(*) FILTER (WHERE fare > {}), sum(fare * 1.1) FROM pings
    WHERE text LIKE '%a%b%' GROUP BY 1"""
SPREAD_QUERIES, SPREAD_BATCHES, MOVING_SECONDS = 20_000, 8, 30
HOT_ROWS, HOT_SECONDS, BALANCED = 2000, 40, 1.3


def seconds_used(task: Path) -> float:
    user, system = (task / "stat").read_text().rsplit(")")[1].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cpu_seconds(server: servers.Server) -> float:
    assert server.process
    return seconds_used(Path(f"/proc/{server.process.pid}"))


def engine_seconds(server: servers.Server) -> dict[Path, float]:
    """The CPU time of each thread that runs continuous queries."""
    assert server.process
    seconds = {}
    for task in Path(f"/proc/{server.process.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (task / "comm").read_text().startswith(("queries", "heavy queries")):
                seconds[task] = seconds_used(task)
    return seconds


@dataclass
class Work:
    cpu_seconds: float
    sent_bytes: int
    busiest_share: float

    def cells(self, count: int, unit: float) -> list[str]:
        return [
            f"{self.cpu_seconds / count * unit:.2f}",
            f"{self.sent_bytes / count:,.0f}",
            f"{self.busiest_share:.0%}",
        ]


def work_of(nodes: list[servers.Server], task: Callable[[], object]) -> Work:
    def sent() -> int:
        with nodes[0].connect() as connection:
            return int(connection.execute("SELECT sum(sent_bytes) FROM star.nodes").fetchall()[0][0])

    sent_before, before = sent(), [cpu_seconds(node) for node in nodes]
    task()
    used = [cpu_seconds(node) - earlier for node, earlier in zip(nodes, before, strict=True)]
    return Work(sum(used), sent() - sent_before, max(used) / sum(used))


def scaling(binary: Path, batches: list[Path], size: int) -> tuple[list[Work], list[systems.Answer]]:
    """The work of bulk rows, of small commits, of queries and of ten idle seconds, and the answers."""
    with servers.cluster(binary, size) as nodes:
        system = systems.StarDB(nodes[0])
        system.load([])
        connections = [node.connect() for node in nodes]
        answers: list[systems.Answer] = []

        def load() -> None:
            for position, batch in enumerate(batches):
                systems.copy(connections[position % size], "pings", [batch])
            time.sleep(PAUSE_SECONDS)

        def ask(runs: list[workload.Run]) -> None:
            queries = enumerate(system.sql(run).encode() for run in runs)
            answers[:] = [plain(connections[position % size].execute(sql).fetchall()) for position, sql in queries]

        def trickle(first: int) -> None:
            lines = batches[0].read_bytes().splitlines(keepends=True)
            for commit in range(first, SMALL_COMMITS, size):
                with connections[first].cursor().copy("COPY pings FROM STDIN (FORMAT csv)") as sink:
                    sink.write(b"".join(lines[commit * SMALL_ROWS % len(lines) :][:SMALL_ROWS]))

        loading, (warm_up, timed) = work_of(nodes, load), workload.runs()
        ask(warm_up)
        time.sleep(PAUSE_SECONDS)
        asking = work_of(nodes, lambda: ask(timed))
        idle = work_of(nodes, lambda: time.sleep(PAUSE_SECONDS))
        with ThreadPoolExecutor(size) as pool:
            trickling = work_of(nodes, lambda: list(pool.map(trickle, range(size))))
        return [loading, trickling, asking, idle], answers


def general_work(binary: Path, batches: list[Path], size: int) -> tuple[Work, systems.Answer, float]:
    """The work of aggregates that no index or view answers, the last answer, and single-row INSERTs a second."""
    with servers.cluster(binary, size) as nodes:
        system = systems.StarDB(nodes[0])
        answers: list[systems.Answer] = []
        system.load(batches[:GENERAL_BATCHES])
        time.sleep(PAUSE_SECONDS)
        work = work_of(nodes, lambda: answers.extend(system.ask(GENERAL.format(fare)) for fare in range(GENERAL_RUNS)))
        return work, plain(answers[-1]), system.inserts(INSERTING_CLIENTS)


def general(binary: Path, batches: list[Path]) -> Iterator[str]:
    runs = {size: general_work(binary, batches, size) for size in (1, 4)}
    if not agrees(runs[1][1], runs[4][1]):
        raise SystemExit("four nodes answer the general aggregate differently from one")
    for size, (work, _, inserts) in runs.items():
        cpu, sent, _ = work.cells(GENERAL_RUNS, 1e3)
        yield f"{size} nodes: a general aggregate takes {cpu} ms of CPU and {sent} bytes; {inserts:,.0f} INSERTs/s."


def spread_queries(binary: Path, batches: list[Path], size: int, kind: str) -> str:
    """How the work of many regional continuous queries is shared, once they have moved to their cells."""
    case = kinds.Case(kind, SPREAD_QUERIES)
    queries = [case.query(number, box) for number, box in enumerate(standing.boxes(case.queries))]
    with servers.cluster(binary, size, "--clock", "manual") as nodes:
        replay = standing.Replay(nodes[0], batches, city.ROWS)
        standing.create_all(replay.stardb.connection, queries)

        def ingest(first: int) -> None:
            systems.copy(replay.stardb.connection, "pings", batches[first : first + SPREAD_BATCHES])

        replay.set_clock(SPREAD_BATCHES)
        ingest(0)
        # A statement that moves the clock or reads a query does some of the engines' work on other threads.
        replay.set_clock(2 * SPREAD_BATCHES)
        time.sleep(MOVING_SECONDS)
        before = [engine_seconds(node) for node in nodes]
        ingest(SPREAD_BATCHES)
        time.sleep(PAUSE_SECONDS)
        used = [
            sum(seconds - earlier.get(task, 0) for task, seconds in engine_seconds(node).items())
            for node, earlier in zip(nodes, before, strict=True)
        ]
        replay.stardb.ask("SELECT star.set_clock(date_trunc('minute', now()) + interval '1 minute')")
        kinds.check(replay, queries, {})
    work = f"{sum(used):.1f} s of CPU, of which the busiest node has {max(used) / sum(used):.0%}"
    return f"{size} nodes: {case.queries:,} continuous queries of the kind '{kind}' take {work}."


def failover(binary: Path, role: str) -> float:
    """The longest gap between two commits that need every node, when one is killed."""
    with servers.cluster(binary, 3) as nodes:
        victim = nodes[0].connect().execute("SELECT min(id) FROM star.nodes WHERE role = %s", [role]).fetchall()[0][0]
        connection = nodes[victim % 3].connect()
        insert = "INSERT INTO s SELECT ST_Point(n % 40, n / 40) FROM generate_series(0, 1599) n"
        connection.execute(f"CREATE STREAM s (loc geometry); {insert}".encode())
        start = time.perf_counter()
        nodes[victim - 1].stop(signal.SIGKILL)
        while True:
            with contextlib.suppress(psycopg.OperationalError):
                connection.execute(insert.encode())
                return time.perf_counter() - start


def hot_spot(binary: Path, size: int) -> float:
    """How long after a hot spot has moved the busiest node gets too much of it, by the rows that each leads."""
    random = np.random.default_rng(3)
    with servers.cluster(binary, size) as nodes:
        connection, recovered = nodes[0].connect(), 0.0
        connection.execute("CREATE STREAM s (loc geometry)")
        for centre in ([-74, 40.7], [2.35, 48.85]):
            start, recovered = time.perf_counter(), 0.0
            while (elapsed := time.perf_counter() - start) < HOT_SECONDS:
                points = random.normal(centre, 0.02, (HOT_ROWS, 2))
                with connection.cursor().copy("COPY s FROM STDIN") as sink:
                    sink.write("".join(f"POINT({x} {y})\n" for x, y in points))
                sides = ", ".join(f"ST_{side}(cell)" for side in ("XMin", "YMin", "XMax", "YMax"))
                shares = np.zeros(size + 1)
                leaves = connection.execute(
                    f"SELECT node, {sides} FROM star.partitions WHERE cell IS NOT NULL".encode()
                )
                for node, *box in leaves:
                    shares[node] += ((points >= box[:2]) & (points < box[2:])).all(axis=1).sum()
                recovered = elapsed if shares.max() > BALANCED * HOT_ROWS / size else recovered
                time.sleep(0.1)
        return recovered


def measure(binary: Path, batches: list[Path], rows: int) -> list[str]:
    runs = {size: scaling(binary, batches, size) for size in SIZES}
    (alone, *_), expected = runs[1]
    columns = {}
    for size, ((loading, trickling, asking, idle), answers) in runs.items():
        if not all(map(agrees, answers, expected)):
            raise SystemExit(f"{size} nodes answer differently from one")
        per_copy = loading.cpu_seconds / min(size, COPIES) / alone.cpu_seconds
        columns[size] = [
            *loading.cells(rows, 1e6),
            f"{per_copy:.2f}",
            *trickling.cells(SMALL_COMMITS, 1e3),
            *asking.cells(len(answers), 1e3),
            f"{idle.cpu_seconds / PAUSE_SECONDS * 1e3:.0f}",
        ]
    small = f"a commit of {SMALL_ROWS} rows"
    names = [
        *("CPU µs a row", "bytes sent a row", "busiest node's share of the load", "CPU a copy, over one node's"),
        *(f"CPU ms {small}", f"bytes sent {small}", "busiest node's share of those"),
        *("CPU ms a query", "bytes sent a query", "busiest node's share of the queries", "idle CPU, ms a second"),
    ]
    lines = ["", "| Nodes | " + " | ".join(map(str, SIZES)) + " |", "|---|" + "---|" * len(SIZES)]
    lines += [f"| {name} | " + " | ".join(cells) + " |" for name, *cells in zip(names, *columns.values(), strict=True)]
    gaps = ", ".join(f"{failover(binary, role):.1f} s after the {role} is killed" for role in ("leader", "follower"))
    balances = ", ".join(f"{hot_spot(binary, size):.0f} s with {size} nodes" for size in (3, 8))
    lines += ["", *general(binary, batches)]
    lines += [spread_queries(binary, batches, size, kind) for kind in ("count", "rows with a word") for size in (2, 8)]
    return [*lines, f"Writes resume {gaps}.", f"After a hot spot moves, the load is even within {balances}."]
