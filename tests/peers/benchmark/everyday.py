"""The queries that a fleet or a city asks every day, in each system's own SQL. Every run has its own constants."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from . import city
from .workload import polygon, wkt

# The first run is cold, and is reported by itself.
RUNS = 8
BOROUGH, ZONE = (950, 0.6), (70, 0.0157)
FLEETS = 40
# ClickHouse's distances are estimates, and its polygon dictionary rounds points to 32 bits.
ESTIMATED_BY_CLICKHOUSE = {"within 500 m", "distance driven", "zones with a fare", "vehicles by zone"}


@dataclass
class Constants:
    borough: city.Points
    zones: tuple[city.Points, city.Points]
    words: tuple[str, str]
    x: float
    y: float
    vehicle: int
    topic: str
    fare: float
    grid: float
    delay: timedelta

    def time(self, hours_ago: float) -> str:
        return f"'{city.START + city.DAY - timedelta(hours=hours_ago) + self.delay:%F %T.%f}'"

    def since(self, hours: float) -> str:
        return f"time > {self.time(hours)}"

    def until(self) -> str:
        return f"time < '{city.START + city.DAY - self.delay:%F %T.%f}'"


def constants() -> list[Constants]:
    random = np.random.default_rng(3)
    sample = city.points(random, 100_000)

    def draw() -> Constants:
        x, y = random.normal(city.CORE, city.CORE_SPREAD / 2).round(6).tolist()
        return Constants(
            borough=polygon(random, sample, *BOROUGH),
            zones=(polygon(random, sample, *ZONE), polygon(random, sample, *ZONE)),
            words=(city.word(int(random.integers(150, 190))), city.word(int(random.integers(190, 230)))),
            x=x,
            y=y,
            vehicle=int(random.integers(city.VEHICLES)),
            topic=f"topic{random.integers(2, 6)}",
            fare=round(random.uniform(15, 25), 2),
            grid=random.uniform(0.004, 0.006),
            delay=timedelta(seconds=random.uniform(0, 30)),
        )

    return [draw() for _ in range(RUNS)]


def standard(run: Constants) -> dict[str, str]:
    """The queries in standard SQL, which a system replaces where it has a better way."""
    return {
        "track": f"SELECT time, lon, lat FROM pings WHERE vehicle = {run.vehicle} ORDER BY time",
        "last row": f"SELECT time, lon, lat FROM pings WHERE vehicle = {run.vehicle + 1} ORDER BY time DESC LIMIT 1",
        "newest 100": f"SELECT time, vehicle, lon, lat FROM pings WHERE {run.until()} ORDER BY time DESC LIMIT 100",
        "nearest 10": "SELECT time, vehicle FROM pings "
        f"ORDER BY (lon - {run.x}) * (lon - {run.x}) + (lat - {run.y}) * (lat - {run.y}) LIMIT 10",
        "latest of each": "SELECT DISTINCT ON (vehicle) vehicle, time, lon, lat FROM pings "
        f"WHERE {run.since(6)} ORDER BY vehicle, time DESC",
        "filtered count": f"SELECT topic, count(*) FILTER (WHERE fare > {run.fare}), sum(fare * 1.1) FROM pings "
        f"WHERE {run.since(12)} GROUP BY 1",
        "top vehicles": f"SELECT vehicle, sum(fare) FROM pings WHERE {run.since(12)} "
        "GROUP BY 1 ORDER BY 2 DESC LIMIT 10",
        "percentile": "SELECT topic, percentile_cont(0.95) WITHIN GROUP (ORDER BY fare) FROM pings "
        f"WHERE {run.since(6)} GROUP BY 1",
        "grid": f"SELECT x * {run.grid}, y * {run.grid}, n FROM (SELECT round(lon / {run.grid}) x, "
        f"round(lat / {run.grid}) y, count(*) n FROM pings WHERE {run.since(12)} GROUP BY 1, 2) cells",
        "like": f"SELECT count(*) FROM pings WHERE text LIKE '%{run.words[0]} %' AND {run.since(12)}",
        "by fleet": "SELECT fleet, count(*), avg(fare) FROM pings JOIN vehicles ON vehicle = id "
        f"WHERE {run.since(12)} GROUP BY 1",
        **further(run),
    }


def further(run: Constants) -> dict[str, str]:
    """Queries of further kinds, which have a mean of their own."""
    zone = box(run)
    return {
        "silent vehicles": f"SELECT vehicle, max(time) FROM pings WHERE {run.since(6)} GROUP BY 1 "
        f"HAVING NOT max(time) > {run.time(0.5)}",
        "fare histogram": f"SELECT floor(fare / {run.fare / 4}), count(*) FROM pings WHERE {run.since(12)} GROUP BY 1",
        "one fleet, by IN": f"SELECT topic, count(*), max(fare) FROM pings WHERE {run.since(12)} "
        f"AND vehicle IN (SELECT id FROM vehicles WHERE id % {FLEETS} = {run.vehicle % FLEETS}) GROUP BY 1",
        "unseen, by NOT EXISTS": "SELECT id FROM vehicles WHERE NOT EXISTS "
        f"(SELECT 1 FROM pings WHERE vehicle = id AND {run.since(0.5)})",
        "rollup": "SELECT coalesce(topic, ''), count(*), sum(fare) FROM pings "
        f"WHERE {run.since(12)} GROUP BY ROLLUP (topic)",
        "top 3 of each": "SELECT topic, fare FROM (SELECT topic, fare, row_number() OVER "
        f"(PARTITION BY topic ORDER BY fare DESC) place FROM pings WHERE {run.since(6)}) ranked WHERE place <= 3",
        "moving average": "SELECT n, avg(CAST(n AS double precision)) OVER (ORDER BY m ROWS 9 PRECEDING) FROM "
        f"(SELECT date_trunc('minute', time) m, count(*) n FROM pings WHERE {run.since(6)} GROUP BY 1) minutes",
        "regular expression": f"SELECT count(*) FROM pings WHERE text ~ '{run.words[0]} .*{run.words[1]}' "
        f"AND {run.since(12)}",
        "came back": f"SELECT count(*) FROM (SELECT DISTINCT vehicle FROM pings WHERE {zone} AND {run.since(6)} "
        f"INTERSECT SELECT DISTINCT vehicle FROM pings WHERE {zone} AND NOT {run.since(12)}) twice",
        "correlation": f"SELECT topic, corr(fare, lat), stddev_samp(fare) FROM pings WHERE {run.since(6)} GROUP BY 1",
    }


def in_borough(run: Constants, inside: str, hour: str, five_minutes: str) -> dict[str, str]:
    rows = f"FROM pings WHERE {inside}"
    return {
        "borough with a fare": f"SELECT topic, count(*) {rows} AND fare > {run.fare} AND {run.since(12)} GROUP BY 1",
        "hours of a topic": f"SELECT {hour}, count(*) {rows} AND topic = '{run.topic}' GROUP BY 1",
        "vehicles by topic": f"SELECT topic, count(DISTINCT vehicle) {rows} AND {run.since(6)} GROUP BY 1",
        "five minutes": f"SELECT {five_minutes}, count(*), avg(fare) {rows} GROUP BY 1",
    }


def distance_driven(run: Constants, step: str) -> str:
    return (
        f"SELECT vehicle, sum(step) FROM (SELECT vehicle, {step} step FROM pings WHERE {run.since(1)} "
        "WINDOW w AS (PARTITION BY vehicle ORDER BY time)) steps WHERE step IS NOT NULL GROUP BY 1"
    )


def postgis(run: Constants) -> dict[str, str]:
    def inside(ring: city.Points) -> str:
        return f"ST_Intersects('SRID=4326;{wkt(ring)}'::geometry, loc)"

    point = f"ST_Point({run.x}, {run.y}, 4326)"
    zones = "FROM pings JOIN zones ON ST_Intersects(geom, loc)"
    bins = "date_bin('5 minutes', time, '2000-01-01')"
    return {
        **standard(run),
        **in_borough(run, inside(run.borough), "date_trunc('hour', time)", bins),
        "nearest 10": f"SELECT time, vehicle FROM pings ORDER BY loc <-> {point} LIMIT 10",
        "within 500 m": f"SELECT count(*) FROM pings WHERE loc && ST_Expand({point}, 0.006) "
        f"AND ST_DWithin(loc::geography, {point}::geography, 500)",
        "distance driven": distance_driven(run, "ST_DistanceSphere(loc, lag(loc) OVER w)"),
        "either word": "SELECT count(*) FROM pings "
        f"WHERE string_to_array(text, ' ') && ARRAY['{run.words[0]}', '{run.words[1]}']",
        "either zone": f"SELECT count(*) FROM pings WHERE {inside(run.zones[0])} OR {inside(run.zones[1])}",
        "zones with a fare": f"SELECT name, count(*) {zones} WHERE fare > {run.fare} AND {run.since(6)} GROUP BY 1",
        "vehicles by zone": f"SELECT name, count(DISTINCT vehicle) {zones} WHERE {run.since(1)} GROUP BY 1",
    }


def stardb(run: Constants) -> dict[str, str]:
    return {
        **postgis(run),
        "grid": f"SELECT ST_X(cell), ST_Y(cell), n FROM (SELECT ST_SnapToGrid(loc, {run.grid}) cell, count(*) n "
        f"FROM pings WHERE {run.since(12)} GROUP BY 1) cells",
        "h3": f"SELECT h3_latlng_to_cell(loc, 8), count(*) FROM pings WHERE {run.since(6)} GROUP BY 1",
        "either word": "SELECT count(*) FROM pings "
        f"WHERE text CONTAINS '{run.words[0]}' OR text CONTAINS '{run.words[1]}'",
    }


def clickhouse_inside(ring: city.Points) -> str:
    (west, south), (east, north) = ring.min(axis=0), ring.max(axis=0)
    return (
        f"(lon BETWEEN {west} AND {east} AND lat BETWEEN {south} AND {north} "
        f"AND pointInPolygon((lon, lat), {[tuple(point) for point in ring.tolist()]}))"
    )


def box(run: Constants) -> str:
    return f"lon BETWEEN {run.x - 0.006} AND {run.x + 0.006} AND lat BETWEEN {run.y - 0.006} AND {run.y + 0.006}"


def clickhouse(run: Constants) -> dict[str, str]:
    zone = "dictGet(zone_of, 'name', (lon, lat)) AS zone"
    step = "greatCircleDistance(lon, lat, lag(toNullable(lon)) OVER w, lag(toNullable(lat)) OVER w)"
    return {
        **standard(run),
        **in_borough(run, clickhouse_inside(run.borough), "toStartOfHour(time)", "toStartOfFiveMinutes(time)"),
        "latest of each": "SELECT vehicle, max(time), argMax(lon, time), argMax(lat, time) FROM pings "
        f"WHERE {run.since(6)} GROUP BY 1 ORDER BY 1",
        "within 500 m": f"SELECT count() FROM pings WHERE {box(run)} "
        f"AND geoDistance(lon, lat, {run.x}, {run.y}) <= 500",
        "percentile": f"SELECT topic, quantileExactInclusive(0.95)(fare) FROM pings WHERE {run.since(6)} GROUP BY 1",
        "h3": "SELECT h3ToString(cell), n FROM (SELECT geoToH3(lat, lon, 8) cell, count() n FROM pings "
        f"WHERE {run.since(6)} GROUP BY 1)",
        "distance driven": distance_driven(run, step),
        "regular expression": "SELECT count() FROM pings "
        f"WHERE match(text, '{run.words[0]} .*{run.words[1]}') AND {run.since(12)}",
        "unseen, by NOT EXISTS": "SELECT id FROM vehicles "
        f"WHERE id NOT IN (SELECT vehicle FROM pings WHERE {run.since(0.5)})",
        "correlation": "SELECT topic, corrStable(fare, lat), stddevSamp(fare) FROM pings "
        f"WHERE {run.since(6)} GROUP BY 1",
        "either word": "SELECT count() FROM pings "
        f"WHERE hasToken(text, '{run.words[0]}') OR hasToken(text, '{run.words[1]}')",
        "either zone": "SELECT count() FROM pings WHERE " + " OR ".join(map(clickhouse_inside, run.zones)),
        "zones with a fare": f"SELECT {zone}, count() FROM pings WHERE fare > {run.fare} AND {run.since(6)} "
        "GROUP BY 1 HAVING zone != ''",
        "vehicles by zone": f"SELECT {zone}, uniqExact(vehicle) FROM pings WHERE {run.since(1)} "
        "GROUP BY 1 HAVING zone != ''",
    }


def duckdb(run: Constants) -> dict[str, str]:
    """Those that need no extension."""
    haversine = (
        "2 * 6371008.7714 * asin(sqrt(sin(radians(lat - lag(lat) OVER w) / 2) ^ 2 "
        "+ cos(radians(lat)) * cos(radians(lag(lat) OVER w)) * sin(radians(lon - lag(lon) OVER w) / 2) ^ 2))"
    )
    return {
        **standard(run),
        "latest of each": "SELECT vehicle, max(time), arg_max(lon, time), arg_max(lat, time) FROM pings "
        f"WHERE {run.since(6)} GROUP BY 1 ORDER BY 1",
        "distance driven": distance_driven(run, haversine),
        "regular expression": "SELECT count(*) FROM pings "
        f"WHERE regexp_matches(text, '{run.words[0]} .*{run.words[1]}') AND {run.since(12)}",
    }


DIALECTS = {"StarDB": stardb, "PostGIS": postgis, "ClickHouse": clickhouse, "DuckDB": duckdb}
