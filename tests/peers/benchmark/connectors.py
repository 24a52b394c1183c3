"""Rows by POST and from Kafka beside COPY, and the time from an MQTT publish to a webhook's call."""

import argparse
import contextlib
import ctypes
import http.client
import http.server
import json
import queue
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import confluent_kafka
import paho.mqtt.client as mqtt

from .. import servers
from . import city, systems
from .traffic import NAMES, as_object

ROWS = 2_000_000
RUNS = 3
ALERTS = 500
# The mock cluster keeps only 5 MB of each partition.
PARTITION_ROWS = 16_000
QUERY = (
    "AS SELECT (value ->> 'time')::timestamptz, (value ->> 'lon')::float8, (value ->> 'lat')::float8, "
    "(value ->> 'vehicle')::int, value ->> 'topic', (value ->> 'fare')::float8, value ->> 'text' FROM message"
)
# Stores the rows, given a server and its HTTP port.
Way = Callable[[systems.StarDB, int], object]


def mock_kafka(messages: list[bytes]) -> str:
    """Starts librdkafka's mock cluster with the topic `pings`, and gives its address."""
    [path] = Path(confluent_kafka.__file__).parents[1].glob("confluent_kafka.libs/librdkafka*")
    library = ctypes.CDLL(str(path))
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    client = ctypes.c_void_p(library.rd_kafka_new(0, None, None, 0))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(client, 1))
    partitions = len(messages) // PARTITION_ROWS + 1
    library.rd_kafka_mock_topic_create(cluster, b"pings", partitions, 1)
    address: str = library.rd_kafka_mock_cluster_bootstraps(cluster).decode()
    producer = confluent_kafka.Producer({"bootstrap.servers": address, "linger.ms": 500})
    for number, message in enumerate(messages):
        producer.produce("pings", message, partition=number // PARTITION_ROWS)
        if (number + 1) % PARTITION_ROWS == 0:
            producer.flush()
    producer.flush()
    return address


def post(bodies: list[bytes], media_type: str, _: systems.StarDB, port: int) -> None:
    web = http.client.HTTPConnection("127.0.0.1", port)
    for body in bodies:
        web.request("POST", "/streams/pings", body, {"Content-Type": media_type})
        response = web.getresponse()
        answer = response.read()
        if response.status != 200:
            raise SystemExit(answer.decode())


def consume(address: str, query: str, rows: int, stardb: systems.StarDB, _: int) -> None:
    stardb.ask(f"CREATE SOURCE bus INTO pings FROM KAFKA '{address}' WITH (topic = 'pings') {query}")
    while stardb.ask("SELECT position FROM star.sources")[0][0] < rows:
        time.sleep(0.02)


def rate(binary: Path, rows: int, way: Way) -> float:
    port = servers.free_port()
    with servers.stardb(binary, f"--http=127.0.0.1:{port}") as server:
        stardb = systems.StarDB(server)
        stardb.ask(f"CREATE STREAM pings ({systems.COLUMNS}, {systems.LOCATION}) WITH (stop_words = 'none')")
        start = time.perf_counter()
        way(stardb, port)
        seconds = time.perf_counter() - start
        if stardb.ask("SELECT count(*) FROM pings") != [(rows,)]:
            raise SystemExit("a way in has not stored each row once")
        return rows / seconds


def rates(binary: Path, batches: list[Path]) -> Iterator[str]:
    texts = [batch.read_text() for batch in batches]
    objects = [[json.dumps(as_object(line.split(","))).encode() for line in text.splitlines()] for text in texts]
    messages = [message for batch in objects for message in batch]
    rows, kafka = len(messages), mock_kafka(messages)
    ways: dict[str, Way] = {
        "COPY": lambda stardb, _: systems.copy(stardb.connection, "pings", batches),
        "POST: JSON Lines": partial(post, [b"\n".join(batch) for batch in objects], "application/x-ndjson"),
        "POST: a JSON array": partial(post, [b"[%b]" % b",".join(batch) for batch in objects], "application/json"),
        "POST: CSV": partial(post, [f"{','.join(NAMES)}\n{text}".encode() for text in texts], "text/csv"),
        "Kafka: JSON": partial(consume, kafka, "", rows),
        "Kafka: JSON through a query": partial(consume, kafka, QUERY, rows),
    }
    runs = [[rate(binary, rows, way) for way in ways.values()] for _ in range(RUNS)]
    medians = [statistics.median(own) for own in zip(*runs, strict=True)]
    for name, median in zip(ways, medians, strict=True):
        yield f"{name}: {median:,.0f} rows/s, {median / medians[0]:.2f} of COPY."


@contextlib.contextmanager
def mosquitto() -> Iterator[int]:
    port = servers.free_port()
    with tempfile.NamedTemporaryFile("w") as settings:
        settings.write(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")
        settings.flush()
        with subprocess.Popen(["mosquitto", "-c", settings.name], stderr=subprocess.DEVNULL) as broker:
            try:
                yield port
            finally:
                broker.terminate()


def alert_delay(binary: Path) -> str:
    """The guide's five statements, with a van that enters and leaves the depot in turn."""
    calls: queue.Queue[float] = queue.Queue()

    class Webhook(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self) -> None:
            self.rfile.read(int(self.headers["Content-Length"]))
            calls.put(time.perf_counter())
            self.send_response_only(204)
            self.end_headers()

    hook = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook)
    threading.Thread(target=hook.serve_forever, daemon=True).start()
    with mosquitto() as port, servers.stardb(binary) as server, server.connect() as connection:
        for statement in (
            "CREATE STREAM pings (time timestamptz, van text, loc geometry(Point, 4326))",
            "CREATE TABLE zones AS SELECT 'depot' AS name, bbox(0, 0, 2, 2) AS geom",
            f"CREATE SOURCE trackers INTO pings FROM MQTT 'mqtt://127.0.0.1:{port}' WITH (topic = 'fleet/+/gps')",
            "CREATE CONTINUOUS QUERY fence AS SELECT * FROM crossings('pings', 'van', 'zones', 'name')",
            f"CREATE SINK alerts FROM fence INTO WEBHOOK 'http://127.0.0.1:{hook.server_port}/' WITH (secret = 's')",
        ):
            connection.execute(statement.encode())
        while connection.execute("SELECT state FROM star.sources").fetchone() != ("running",):
            time.sleep(0.05)
        tracker = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        tracker.connect("127.0.0.1", port)
        tracker.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        tracker.loop_start()
        delays = []
        for number in range(ALERTS):
            start = time.perf_counter()
            tracker.publish("fleet/v7/gps", json.dumps({"van": "v7", "lon": 1 + 2 * (number % 2), "lat": 1}), qos=1)
            delays.append((calls.get(timeout=10) - start) * 1000)
            time.sleep(0.01)
        tracker.loop_stop()
    hook.shutdown()
    quantiles = statistics.quantiles(delays, n=100)
    return f"From an MQTT publish to the webhook's call: p50 {quantiles[49]:.1f} ms, p99 {quantiles[98]:.1f} ms."


def measure(binary: Path, batches: list[Path]) -> Iterator[str]:
    yield alert_delay(binary)
    yield from rates(binary, batches[: ROWS // city.BATCH_ROWS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), city.ROWS, most=ROWS // city.BATCH_ROWS)
        for line in measure(parser.parse_args().stardb, batches):
            print(line, flush=True)


if __name__ == "__main__":
    main()
