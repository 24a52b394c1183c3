"""Replays bus positions with late, resent and placeless pings, through crashes, on one node and on three.

The stored crossings and hourly counts must be those that PostGIS computes from the clean file.
"""

import csv
import random
import signal
import sys
import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg

from . import servers

Ping = tuple[datetime, int, str | None]
Rows = list[tuple[Any, ...]]

LATENESS = timedelta(minutes=10)
CRASHES = 3
# Circles that overlap, all over Austin.
ZONES = """CREATE TABLE zones (name text, geom geometry);
    INSERT INTO zones SELECT 'z' || x || '_' || y, ST_GeomFromText('POLYGON((' || string_agg(
        round((-97.85 + x * 0.03 + 0.021 * cos(n % 40 * pi() / 20))::numeric, 7) || ' '
        || round((30.15 + y * 0.03 + 0.021 * sin(n % 40 * pi() / 20))::numeric, 7), ', ' ORDER BY n) || '))', 4326)
    FROM generate_series(0, 7) x, generate_series(0, 9) y, generate_series(0, 40) n GROUP BY x, y"""
COLUMNS = "time timestamptz, vehicle int, loc geometry(Point, 4326)"
QUERIES = f"""CREATE STREAM pings ({COLUMNS}, UNIQUE (vehicle, time))
        WITH (retention = '2 hours', on_duplicate = 'ignore');
    CREATE CONTINUOUS QUERY fence INTO events WITH (lateness = '{LATENESS}') AS
        SELECT * FROM crossings('pings', 'vehicle', 'zones', 'name');
    CREATE CONTINUOUS QUERY roll INTO hourly WITH (lateness = '{LATENESS}') AS
        SELECT now() AS time, name, count(*) AS n
        FROM pings [RANGE 1 hour SLIDE 1 hour] JOIN zones ON loc INSIDE geom GROUP BY name"""
STORED = ("SELECT key, time, ST_X(loc), ST_Y(loc), zone, event FROM events", "SELECT time, name, n FROM hourly")
BY_POSTGIS = (
    """SELECT vehicle, time, ST_X(loc), ST_Y(loc), name, CASE WHEN is_in THEN 'enter' ELSE 'exit' END FROM (
        SELECT *, lag(is_in, 1, false) OVER (PARTITION BY vehicle, name ORDER BY time) AS was_in FROM (
            SELECT vehicle, time, loc, name, ST_Intersects(geom, loc) AS is_in FROM pings, zones) p) p
    WHERE is_in <> was_in""",
    """SELECT date_trunc('hour', time) + interval '1 hour', name, count(*)
    FROM pings JOIN zones ON ST_Intersects(geom, loc) GROUP BY 1, 2""",
)


def read(path: Path) -> list[Ping]:
    with path.open(newline="") as file:
        places = {
            (datetime.fromisoformat(row["timestamp"]), int(row["vehicle_id"])): (row["longitude"], row["latitude"])
            for row in csv.DictReader(file)
        }
    return [(when, vehicle, "SRID=4326;POINT({} {})".format(*place)) for (when, vehicle), place in places.items()]


def arrivals(pings: list[Ping], dice: random.Random) -> Iterator[tuple[datetime, Ping]]:
    for ping in pings:
        when, vehicle, _ = ping
        yield when + LATENESS * dice.uniform(0, 0.99) * (dice.random() < 0.2), ping
        if dice.random() < 0.05:
            yield when + LATENESS * dice.uniform(0, 5), ping
        if dice.random() < 0.05:
            yield when, (when + timedelta(milliseconds=1), vehicle, None)


def copy(connection: psycopg.Connection[Any], pings: list[Ping]) -> None:
    with connection.cursor().copy("COPY pings FROM STDIN") as sink:
        for ping in pings:
            sink.write_row(ping)


def deliver(server: servers.Server, pings: list[Ping], now: datetime) -> None:
    """Sends a batch and moves the clock. Like a device, it sends again until that has worked."""
    deadline = time.monotonic() + 120
    while True:
        try:
            with server.connect() as connection:
                copy(connection, pings)
                pings = []
                connection.execute("SELECT star.set_clock(%s)", [now])
                return
        except psycopg.Error:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def busiest(nodes: list[servers.Server]) -> servers.Server:
    """The node that runs the queries."""
    if len(nodes) == 1:
        return nodes[0]
    with nodes[0].connect() as connection:
        query = "SELECT peer_address FROM star.nodes n JOIN star.queries q ON q.node = n.id WHERE q.name = 'fence'"
        [(address,)] = connection.execute(query).fetchall()
    return next(node for node in nodes if node.command[node.command.index("--peer") + 1] == address)


def replay(nodes: list[servers.Server], pings: list[Ping], dice: random.Random) -> list[Rows]:
    waiting = sorted(arrivals(pings, dice), key=lambda arrival: arrival[0])
    with nodes[0].connect() as connection:
        connection.execute("SELECT star.set_clock(%s)", [min(pings)[0] - timedelta(seconds=1)])
        connection.execute(f"{ZONES}; {QUERIES}".encode())
    crashes, sent = sorted(dice.sample(range(len(waiting)), CRASHES)), 0
    while sent < len(waiting):
        batch = waiting[sent : sent + dice.choice([1, 7, 100, 900])]
        sent += len(batch)
        rows = dice.sample([ping for _, ping in batch], len(batch))
        if not crashes or crashes[0] >= sent:
            deliver(dice.choice(nodes), rows, batch[-1][0])
            continue
        # It is killed while it works on a step of the clock. In a cluster, another node takes over before it is back.
        crashes.pop(0)
        victim = busiest(nodes)
        with victim.connect() as connection:
            copy(connection, rows)
            connection.pgconn.send_query(f"SELECT star.set_clock('{batch[-1][0]}')".encode())
            time.sleep(dice.uniform(0, 0.03))
            victim.stop(signal.SIGKILL)
            connection.close()
        for other in [node for node in nodes if node is not victim][:1]:
            deliver(other, [], batch[-1][0])
        victim.start()
        deliver(victim, [], batch[-1][0])
    deliver(nodes[0], [], waiting[-1][0] + timedelta(days=2))
    with nodes[-1].connect() as connection:
        left = connection.execute("SELECT (SELECT count(*) FROM pings), sum(late_rows) FROM star.queries").fetchall()
        if left != [(0, 0)]:
            sys.exit(f"rows are left, or were late: {left}")
        return [sorted(connection.execute(query).fetchall()) for query in STORED]


def main(binary: Path, pings: list[Ping], seed: int) -> None:
    with servers.postgis() as server, server.connect() as connection:
        connection.execute(f"{ZONES}; CREATE TABLE pings ({COLUMNS})".encode())
        copy(connection, pings)
        expected = [sorted(connection.execute(query).fetchall()) for query in BY_POSTGIS]
    for size in (1, 3):
        with servers.nodes(binary, size, "--clock", "manual") as nodes:
            stored = replay(nodes, pings, random.Random(seed))
        for ours, theirs in zip(stored, expected, strict=True):
            if ours != theirs or not ours:
                sys.exit(f"{size} nodes have {len(ours)} rows for {len(theirs)}: {sorted({*ours} ^ {*theirs})[:5]}")
    print(f"{len(expected[0]):,} crossings and {len(expected[1]):,} hourly counts are those of PostGIS.")


main(Path(sys.argv[1]), read(Path(sys.argv[2])), int(sys.argv[3]) if len(sys.argv) > 3 else 0)
