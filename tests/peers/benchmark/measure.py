"""Times one system's ingest and queries, and compares answers."""

import math
import os
import statistics
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from . import systems, workload

PAUSE_SECONDS = 10
SELECT_CLIENTS = 4
# ClickHouse's polygon dictionary rounds each point to 32 bits, which moves a few across a border.
ROUNDED_JOIN_TOLERANCE = 0.005


@dataclass
class Measured:
    """A system's figures by name, and its answer to each timed run."""

    rates: dict[str, float | None] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    answers: list[systems.Answer] = field(default_factory=list)
    load_seconds: float = 0
    bytes: int = 0


def plain(answer: systems.Answer) -> systems.Answer:
    return sorted(tuple(f"{cell:%F %T}" if isinstance(cell, datetime) else cell for cell in row) for row in answer)


def ask_all(system: systems.System) -> Measured:
    measured = Measured()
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
        measured.answers.append(plain(answer))
    measured.costs = {f"{query}, ms": statistics.median(times) * 1000 for query, times in durations.items()}
    return measured


def measure(system: systems.System, batches: list[Path], rows: int, clients: tuple[int, ...]) -> Measured:
    os.sync()
    rate = system.load(batches)
    measured = ask_all(system)
    measured.load_seconds, measured.bytes = rows / rate, system.bytes()
    measured.rates["ingest, rows/s"] = rate
    measured.costs["bytes a row"] = measured.bytes / rows
    for count in clients:
        measured.rates[f"INSERTs/s, {count} at once"] = system.inserts(count)
    if clients:
        measured.rates[f"prepared SELECT 1/s, {SELECT_CLIENTS} at once"] = system.empty_selects(SELECT_CLIENTS)
    return measured


def agrees(ours: systems.Answer, theirs: systems.Answer) -> bool:
    cells = (pair for rows in zip(ours, theirs, strict=True) for pair in zip(*rows, strict=True))
    return len(ours) == len(theirs) and all(math.isclose(a, b) if isinstance(a, float) else a == b for a, b in cells)


def agrees_but_for_rounded_points(ours: systems.Answer, theirs: systems.Answer) -> bool:
    mine, other = ({zone: count for zone, count in answer} for answer in (ours, theirs))
    moved = sum(abs(mine.get(zone, 0) - other.get(zone, 0)) for zone in mine | other)
    return bool(moved <= ROUNDED_JOIN_TOLERANCE * sum(mine.values()))
