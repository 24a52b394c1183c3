"""The six snapshot queries. Every run has its own polygon, word and time bound."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from . import city

WARM_UP_RUNS = 15
TIMED_RUNS = 15
# A polygon's vertices, which are as many as a taxi zone's on average and as Manhattan's, and its share of the points.
NEIGHBOURHOOD, BOROUGH = (370, 0.0157), (6320, 0.6)
# Each query's polygon, and how far back it looks.
QUERIES = {
    "zone": (NEIGHBOURHOOD, city.DAY),
    "borough": (BOROUGH, timedelta(hours=12)),
    "keyword": (BOROUGH, city.DAY),
    "topk": (NEIGHBOURHOOD, timedelta(hours=6)),
    "recent": (NEIGHBOURHOOD, timedelta(minutes=10)),
    "join": (NEIGHBOURHOOD, timedelta(hours=1)),
}


@dataclass
class Run:
    query: str
    ring: city.Points
    word: str
    after: str


def wkt(ring: city.Points) -> str:
    return "POLYGON((" + ",".join(f"{x!r} {y!r}" for x, y in [*ring.tolist(), ring[0].tolist()]) + "))"


def polygon(random: np.random.Generator, sample: city.Points, vertices: int, share: float) -> city.Points:
    """A ragged ring near the core, sized to hold about a share of the points."""
    centre = city.CORE + random.normal(0, 0.5 * (1 - share) ** 2, 2) * city.CORE_SPREAD
    radius = np.quantile(np.hypot(*((sample - centre) / city.CORE_SPREAD).T), share)
    angles = np.linspace(0, 2 * np.pi, vertices, endpoint=False)
    waves = sum(0.25 / k * np.sin(k * angles + random.uniform(0, 7)) for k in (3, 5, 8, 13, 34, 89))
    radii = radius * (1 + waves + random.normal(0, min(0.005, 5 / vertices), vertices))
    ring: city.Points = centre + np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None] * city.CORE_SPREAD
    return ring.round(9)


def runs() -> tuple[list[Run], list[Run]]:
    """The runs that warm up, and those that count."""
    random = np.random.default_rng(2)
    sample = city.points(random, 100_000)

    def run(query: str) -> Run:
        shape, span = QUERIES[query]
        after = city.START + city.DAY - span + timedelta(seconds=random.uniform(0, 30))
        ring = polygon(random, sample, *shape)
        return Run(query, ring, city.word(int(random.integers(150, 230))), f"{after:%Y-%m-%d %H:%M:%S.%f}")

    warm_up, timed = ([run(query) for query in QUERIES for _ in range(count)] for count in (WARM_UP_RUNS, TIMED_RUNS))
    return warm_up, timed
