"""Runs three nodes with retention, writers, deletes, queries, listeners, a source and a sink.

Memory, disk and open files must level off.
"""

import argparse
import contextlib
import http.server
import json
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from . import servers

BATCH_ROWS, PAUSE, SAMPLE_SECONDS = 2000, 0.25, 5
ALLOWED_GROWTH = 1.15
SCHEMA = """
    CREATE STREAM pings (time timestamptz, loc geometry(Point, 4326), vehicle int, text text)
      WITH (retention = '2 minutes');
    CREATE TABLE settings (id int PRIMARY KEY, value float8);
    INSERT INTO settings VALUES (1, 0);
    CREATE CONTINUOUS QUERY busy AS
      SELECT Count(), TopK(3) FROM pings WHERE loc INSIDE bbox(0, 0, 0.5, 0.5) AND time AFTER '1 min ago' SYNC 1 second;
    CREATE CONTINUOUS QUERY seen WITH (history = '1 minute') AS
      SELECT Istream(vehicle, ST_X(loc)) FROM pings [PARTITION BY vehicle ROWS 1] WHERE vehicle < 20"""


class Site(http.server.BaseHTTPRequestHandler):
    """A page of new rows for the source, which is bad now and then, and a webhook for the sink."""

    sent: set[int] = set()

    def do_GET(self) -> None:
        rows = [{"lon": random.random(), "lat": random.random(), "vehicle": random.randrange(1000)} for _ in range(200)]
        page = json.dumps(rows).encode()
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(page if random.random() < 0.9 else page[:-5])

    def do_POST(self) -> None:
        self.sent.add(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["seq"])
        self.send_response_only(200 if random.random() < 0.99 else 503)
        self.end_headers()


def delete(node: servers.Server) -> None:
    with node.connect() as connection:
        connection.execute(f"DELETE FROM pings WHERE vehicle = {random.randrange(1000)}".encode())
    time.sleep(2)


def write(node: servers.Server) -> None:
    with node.connect() as connection:
        with connection.cursor().copy("COPY pings (loc, vehicle, text) FROM STDIN") as sink:
            for _ in range(BATCH_ROWS):
                words = f"w{random.randrange(50)} w{random.randrange(10**6)}"
                sink.write_row((f"POINT({random.random()} {random.random()})", random.randrange(1000), words))
        connection.execute("INSERT INTO pings (vehicle) VALUES (1); UPDATE settings SET value = random()")


def ask(node: servers.Server) -> None:
    west = random.random()
    rows = f"FROM pings WHERE loc INSIDE bbox({west}, 0, {west + 0.2}, 1) AND time AFTER '30 seconds ago'"
    with node.connect() as connection:
        connection.execute(f"SELECT minute, Count() {rows} GROUP BY minute".encode())
        connection.execute(f"SELECT vehicle {rows} AND text CONTAINS 'w7' ORDER BY time DESC LIMIT 5".encode())


def listen(node: servers.Server) -> None:
    with node.connect() as connection:
        connection.execute("LISTEN busy; LISTEN seen")
        connection.execute("SELECT Count() FROM pings [RANGE 10 seconds] SYNC 1 second")
        messages = [json.loads(heard.payload) for heard in connection.notifies(timeout=20) if heard.channel == "seen"]
    numbers = sorted({message["seq"] for message in messages})
    if not numbers or numbers[-1] - numbers[0] + 1 != len(numbers):
        raise RuntimeError(f"a listener has heard {numbers}")


def usage(node: servers.Server) -> dict[str, float]:
    assert node.process
    process, size = Path(f"/proc/{node.process.pid}"), 0
    for path in node.directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            size += path.stat().st_size
    resident = int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {"memory, MB": resident / 2**20, "disk, MB": size / 2**20, "open files": len(os.listdir(process / "fd"))}


def soak(nodes: list[servers.Server], seconds: float) -> list[list[dict[str, float]]]:
    def repeat(work: Callable[[servers.Server], None]) -> None:
        while not done.wait(PAUSE):
            work(random.choice(nodes))

    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site)
    threading.Thread(target=site.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{site.server_port}/"
    connection = nodes[0].connect()
    connection.execute(SCHEMA)
    connection.execute(f"CREATE SOURCE page INTO pings FROM HTTP '{url}' WITH (every = '250 ms')".encode())
    connection.execute(f"CREATE SINK hook FROM seen INTO WEBHOOK '{url}'".encode())
    done, samples, end = threading.Event(), [], time.monotonic() + seconds
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(repeat, work) for work in (write, delete, ask, listen, listen)]
        while time.monotonic() < end and not wait(clients, SAMPLE_SECONDS, FIRST_EXCEPTION).done:
            samples.append([usage(node) for node in nodes])
        done.set()
    for client in clients:
        client.result()
    taken = connection.execute("SELECT position FROM star.sources").fetchall()[0][0]
    sent = sorted(Site.sent)
    if taken < seconds or not sent or sent[-1] - sent[0] + 1 != len(sent):
        raise RuntimeError(f"the source has taken {taken} pages, and the sink has sent {len(sent)} of {sent[-1:]}")
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    arguments, grown = parser.parse_args(), []
    with servers.cluster(arguments.binary, 3) as nodes:
        samples = soak(nodes, 60 * arguments.minutes)
    third = len(samples) // 3
    for name in samples[0][0]:
        sums = [sum(node[name] for node in sample) for sample in samples]
        means = [statistics.mean(sums[start : start + third]) for start in (0, third, 2 * third)]
        print(f"{name}, all nodes, mean of each third: " + ", ".join(f"{mean:,.0f}" for mean in means))
        grown += [name] if means[2] > ALLOWED_GROWTH * means[1] else []
    if grown:
        sys.exit("Still growing: " + "; ".join(grown))


main()
