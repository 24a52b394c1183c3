"""The seeded rows and zones: one day in a city with a dense core."""

import io
import string
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

Points = NDArray[np.float64]

START = datetime(2024, 3, 1, tzinfo=UTC)
DAY = timedelta(days=1)
ROWS, BATCH_ROWS = 10_000_000, 100_000
SOUTH_WEST, NORTH_EAST = np.array([-74.25, 40.50]), np.array([-73.70, 40.92])
CORE, CORE_SPREAD = np.array([-73.98, 40.75]), np.array([0.02, 0.03])
VOCABULARY, VEHICLES, TOPICS, ZONES = 50_000, 50_000, 20, 263


def word(rank: int) -> str:
    """The word of a rank from 0. Frequent words are short."""
    number, letters = rank * 9 + 26**2, ""
    while number:
        number, letter = divmod(number, 26)
        letters += string.ascii_lowercase[letter]
    return letters


def points(random: np.random.Generator, count: int) -> Points:
    core = random.normal(CORE, CORE_SPREAD, (count, 2))
    anywhere = random.uniform(SOUTH_WEST, NORTH_EAST, (count, 2))
    return np.where(random.random((count, 1)) < 0.6, core, anywhere).round(6)


def zipf(random: np.random.Generator, size: int, count: int) -> NDArray[np.intp]:
    weights = np.cumsum(1 / np.arange(1, size + 1))
    return np.asarray(np.searchsorted(weights, random.random(count) * weights[-1]))


class Fleet:
    """Vehicles that take turns to report, and drive about 80 m between two reports, on courses that bend."""

    STEP = np.array([0.00095, 0.00072])

    def __init__(self) -> None:
        self.random = np.random.default_rng(5)
        self.places, self.courses = points(self.random, VEHICLES), self.random.uniform(0, 2 * np.pi, VEHICLES)

    def report(self) -> Points:
        self.courses += self.random.normal(0, 0.3, VEHICLES)
        self.places = self.places + self.STEP * np.column_stack([np.cos(self.courses), np.sin(self.courses)])
        return np.asarray(self.places.round(6))


def write_batches(folder: Path, rows: int, fleet: Fleet | None = None, most: int | None = None) -> list[Path]:
    """Writes the day's rows in time order, as a CSV file for each transaction. Without a fleet, vehicles jump."""
    random = np.random.default_rng(1)
    words = pa.array([word(rank) for rank in range(VOCABULARY)])
    topics = pa.array([f"topic{number}" for number in range(TOPICS)])
    files = []
    for first in range(0, rows, BATCH_ROWS)[:most]:
        count = min(BATCH_ROWS, rows - first)
        seconds = (first + np.arange(count) + random.random(count)) * (DAY.total_seconds() / rows)
        places, vehicles = points(random, count), random.integers(0, VEHICLES, count)
        if fleet:
            places = np.concatenate([fleet.report() for _ in range(0, count, VEHICLES)])[:count]
            vehicles = np.arange(count) % VEHICLES
        columns = {
            "time": pa.array((START.timestamp() * 1e6 + seconds * 1e6).astype(np.int64), pa.timestamp("us")),
            "lon": places[:, 0],
            "lat": places[:, 1],
            "vehicle": vehicles,
            "topic": topics.take(zipf(random, TOPICS, count)),
            "fare": (2.5 + random.exponential(11, count)).round(2),
            "text": pc.binary_join_element_wise(*(words.take(zipf(random, VOCABULARY, count)) for _ in range(8)), " "),
        }
        text = io.BytesIO()
        pyarrow.csv.write_csv(
            pa.table(columns), text, pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
        )
        files.append(folder / f"{first:010}.csv")
        files[-1].write_bytes(text.getvalue())
    return files


def zones() -> dict[str, Points]:
    """Rings that tile the city: cells of a grid, finer in the core, bent so that borders wander.

    They have 99,000 vertices in all, as New York's taxi zones do.
    """
    columns, rows, side = 17, 16, np.linspace(0, 1, 94, endpoint=False)
    one, zero = np.ones_like(side), np.zeros_like(side)
    square = np.column_stack([np.r_[side, one, 1 - side, zero], np.r_[zero, side, one, 1 - side]])
    rings = {}
    for cell in range(ZONES):
        place = square + divmod(cell, rows)
        place += sum(size * np.sin(place[:, ::-1] * pace) for size, pace in ((0.08, 5.3), (0.02, 17.1), (0.002, 97)))
        place = place / [columns, rows] * 2 - 1
        reach = np.where(place < 0, CORE - SOUTH_WEST, NORTH_EAST - CORE)
        # Rounded to what a 32-bit float holds, which is how ClickHouse's dictionary keeps them.
        rings[f"zone{cell:03}"] = (
            (CORE + reach * (0.35 * place + 0.65 * place**3)).astype(np.float32).astype(np.float64)
        )
    return rings
