"""Ingest with a zone, a street and a topic extracted from every row, against plain ingest."""

import statistics
from pathlib import Path

import numpy as np

from .. import servers
from . import city, systems

STREETS, BLOCKS, ROUNDS = 300, 100, 3
EXTRACTED = (
    "zone text GENERATED ALWAYS AS (region_of(loc, 'zones', 'name')), "
    "street text GENERATED ALWAYS AS (nearest_of(loc, 'streets', 'name')), "
    "theme text GENERATED ALWAYS AS (topic_of(text, 'themes'))"
)


def add_streets(system: systems.StarDB) -> None:
    """A crooked grid over the city, with a row for each block of each street."""
    random = np.random.default_rng(1)
    system.ask("CREATE TABLE streets (name text, geom geometry)")
    with system.connection.cursor().copy("COPY streets FROM STDIN") as sink:
        for street in range(2 * STREETS):
            across = (street // 2 + random.random(BLOCKS + 1) / 2) / STREETS
            line = np.column_stack([across, np.linspace(0, 1, BLOCKS + 1)][:: 1 if street % 2 else -1])
            ends = [f"{lon} {lat}" for lon, lat in city.SOUTH_WEST + line * (city.NORTH_EAST - city.SOUTH_WEST)]
            for block in range(BLOCKS):
                sink.write_row((f"street {street}", f"LINESTRING({ends[block]}, {ends[block + 1]})"))


def measure(binary: Path, batches: list[Path]) -> str:
    rates: dict[str, list[float]] = {"": [], f", {EXTRACTED}": []}
    for columns in [*rates] * ROUNDS:
        with servers.stardb(binary) as server:
            system = systems.StarDB(server)
            if columns:
                add_streets(system)
                system.ask(f"CREATE TABLE archive ({systems.COLUMNS})")
                systems.copy(system.connection, "archive", batches[:1])
                system.ask("CREATE TOPIC MODEL themes FROM (SELECT text FROM archive) WITH (iterations = 100)")
            system.ask(f"CREATE STREAM pings ({systems.COLUMNS}, {systems.LOCATION}{columns})")
            rates[columns].append(systems.copy(system.connection, "pings", batches))
            if columns:
                [found] = system.ask("SELECT count(zone), count(street), count(theme) FROM pings")
                assert min(found) > 0.9 * systems.count_rows(batches), found
    plain, extracted = map(statistics.median, rates.values())
    return f"Ingest with zone, street and topic: {extracted:,.0f} rows/s, {extracted / plain:.2f} of the plain rate."
