"""Times one system's ingest and queries, and compares answers."""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from . import everyday, systems, workload

PAUSE_SECONDS = 10
# ClickHouse's polygon dictionary rounds each point to 32 bits, which moves a few across a border.
ROUNDED_JOIN_TOLERANCE = 0.005
# A peer that has taken this long twice is not asked that everyday query again, since others take far less.
HOPELESS_SECONDS = 2


@dataclass
class Measured:
    """A system's figures by name, and its answer to each timed run."""

    rates: dict[str, float | None] = field(default_factory=dict)
    costs: dict[str, float] = field(default_factory=dict)
    # The first run of each query, in ms.
    cold: dict[str, float] = field(default_factory=dict)
    answers: list[systems.Answer] = field(default_factory=list)
    load_seconds: float = 0
    bytes: int = 0


@dataclass
class Runs:
    """The runs of one everyday query, of which the first is cold."""

    seconds: list[float] = field(default_factory=list)
    answers: list[systems.Answer] = field(default_factory=list)

    @property
    def warm_ms(self) -> float:
        return statistics.median(self.seconds[1:]) * 1000


def plain(answer: systems.Answer) -> systems.Answer:
    """The rows in order, with times as text to the second."""

    def plain_cell(cell: object) -> object:
        if isinstance(cell, datetime):
            return f"{cell:%F %T}"
        return cell[:19] if isinstance(cell, str) and cell.startswith("2024-") else cell

    return sorted(tuple(map(plain_cell, row)) for row in answer)


def timed(send: Callable[[str], systems.Received], sql: str) -> tuple[float, systems.Answer]:
    start = time.perf_counter()
    received = send(sql)
    return time.perf_counter() - start, plain(received())


def ask_all(system: systems.System) -> Measured:
    measured = Measured()
    warm_up, counted = workload.runs()
    for run in warm_up:
        measured.cold.setdefault(run.query, timed(system.send, system.sql(run))[0] * 1000)
    time.sleep(PAUSE_SECONDS)
    durations: dict[str, list[float]] = {query: [] for query in workload.QUERIES}
    for run in counted:
        seconds, answer = timed(system.send, system.sql(run))
        durations[run.query].append(seconds)
        measured.answers.append(answer)
    measured.costs = {f"{query}, ms": statistics.median(times) * 1000 for query, times in durations.items()}
    return measured


def ask_everyday(name: str, send: Callable[[str], systems.Received]) -> dict[str, Runs]:
    texts = [everyday.DIALECTS[name](constants) for constants in everyday.constants()]
    results = {query: Runs() for query in texts[0]}
    for query, runs in results.items():
        for text in texts:
            if name == "StarDB" or len(runs.seconds) < 2 or min(runs.seconds) < HOPELESS_SECONDS:
                seconds, answer = timed(send, text[query])
                runs.seconds.append(seconds)
                runs.answers.append(answer)
    return results


def measure(system: systems.System, batches: list[Path], rows: int) -> Measured:
    os.sync()
    rate = system.load(batches)
    measured = ask_all(system)
    measured.load_seconds, measured.bytes = rows / rate, system.bytes()
    measured.rates["ingest, rows/s"] = rate
    measured.costs["bytes a row"] = measured.bytes / rows
    return measured


def agrees(ours: systems.Answer, theirs: systems.Answer) -> bool:
    cells = (pair for rows in zip(ours, theirs, strict=True) for pair in zip(*rows, strict=True))
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=1e-8) if isinstance(a, float) else a == b for a, b in cells
    )


def agrees_but_for_rounded_points(ours: systems.Answer, theirs: systems.Answer) -> bool:
    """Whether the rows' last cells differ little in all."""
    mine, other = ({row[:-1]: row[-1] for row in answer} for answer in (ours, theirs))
    moved = sum(abs(mine.get(zone, 0) - other.get(zone, 0)) for zone in mine | other)
    return bool(moved <= ROUNDED_JOIN_TOLERANCE * sum(mine.values()))
