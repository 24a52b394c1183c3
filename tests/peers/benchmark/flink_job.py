"""Runs one query in Flink over a folder of CSV files, and prints its seconds and rows as JSON.

Flink's Python package pins old versions of others, so this runs in an environment of its own.
"""

import json
import sys
import tempfile
import time
from typing import Any

from pyflink.table import EnvironmentSettings, TableEnvironment

SETTINGS = {
    "parallelism.default": "2",
    "pipeline.object-reuse": "true",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "1 s",
    "table.exec.mini-batch.size": "100000",
}
# Files are read in any order, so the watermark lags by the whole day, and no row is dropped as late.
PINGS = """CREATE TABLE pings (ts timestamp(3), lon double, lat double, vehicle int, topic string, fare double,
    text string, WATERMARK FOR ts AS ts - INTERVAL '1' DAY)
    WITH ('connector' = 'filesystem', 'format' = 'csv', 'path' = '{}')"""


def run(folder: str, query: str) -> tuple[float, list[list[Any]]]:
    environment = TableEnvironment.create(EnvironmentSettings.in_streaming_mode())
    for name, value in SETTINGS.items():
        environment.get_config().set(name, value)
    environment.execute_sql(PINGS.format(folder))
    start = time.perf_counter()
    rows = environment.execute_sql(query).collect()
    answer = [list(row) for row in rows]
    return time.perf_counter() - start, answer


def main() -> None:
    folder, query = sys.argv[1:]
    # The first run warms the JVM up, and one without rows takes the time that a job needs to start.
    run(folder, query)
    with tempfile.TemporaryDirectory() as empty:
        start_up, _ = run(empty, query)
    seconds, rows = run(folder, query)
    print(json.dumps({"seconds": seconds - start_up, "rows": rows}))


if __name__ == "__main__":
    main()
