"""Three queries over a window of two hours that moves every 30 minutes, beside Flink SQL."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from .. import servers
from . import city, systems
from .measure import agrees
from .standing import REPLAYED_BATCHES, Replay

WINDOW = "FROM pings [RANGE 2 hours]"
HOP = (
    "FROM TABLE(HOP(TABLE pings, DESCRIPTOR(ts), INTERVAL '30' MINUTE, INTERVAL '2' HOUR)) "
    "GROUP BY window_start, window_end"
)
END = "DATE_FORMAT(window_end, 'yyyy-MM-dd HH:mm:ss')"
# Each as StarDB's and as Flink's.
QUERIES = {
    "Count and average by topic": (
        f"SELECT topic, Count(), avg(fare) {WINDOW} GROUP BY 1",
        f"SELECT {END}, topic, count(*), avg(fare) {HOP}, topic",
    ),
    "The ten busiest vehicles": (
        f"SELECT vehicle, Count() {WINDOW} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
        f"SELECT {END}, vehicle, n FROM (SELECT *, row_number() OVER (PARTITION BY window_start, window_end "
        f"ORDER BY n DESC, vehicle) place FROM (SELECT window_start, window_end, vehicle, count(*) n {HOP}, vehicle)) "
        "WHERE place <= 10",
    ),
    "Distinct vehicles by topic": (
        f"SELECT topic, count(DISTINCT vehicle) {WINDOW} GROUP BY 1",
        f"SELECT {END}, topic, count(DISTINCT vehicle) {HOP}, topic",
    ),
}


def in_stardb(binary: Path, query: str, batches: list[Path], rows: int) -> tuple[float, systems.Answer]:
    """The rows a second, and each window's rows after the time at which it ends."""
    with servers.stardb(binary, "--clock", "manual") as server:
        replay = Replay(server, batches, rows)
        replay.stardb.ask(f"CREATE CONTINUOUS QUERY q AS {query} SYNC 30 minutes")
        with replay.listening(["q"]) as heard:
            rate = replay.rate(moves_clock=True)
    messages = [json.loads(payload) for payload in heard["q"]]
    return rate, sorted(
        (f"{datetime.fromisoformat(message['time']):%F %T}", *row.values())
        for message in messages
        for row in message["rows"]
    )


def in_flink(python: Path, query: str, batches: list[Path]) -> tuple[float, systems.Answer]:
    with tempfile.TemporaryDirectory() as folder:
        for batch in batches:
            Path(folder, batch.name).symlink_to(batch)
        command = [str(python), "-I", str(Path(__file__).with_name("flink_job.py")), folder, query]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    return systems.count_rows(batches) / report["seconds"], sorted(map(tuple, report["rows"]))


def measure(binary: Path, flink: Path, batches: list[Path], rows: int) -> Iterator[str]:
    batches = batches[:REPLAYED_BATCHES]
    yield "| Rows a second | StarDB | Flink |\n|---|---|---|"
    for name, (our_query, their_query) in QUERIES.items():
        rate, answer = in_stardb(binary, our_query, batches, rows)
        their_rate, their_answer = in_flink(flink, their_query, batches)
        # Once its input has ended, Flink gives the windows that end later too.
        if not agrees(answer, [row for row in their_answer if row[0] <= answer[-1][0]]):
            raise SystemExit(f"Flink answers differently: {name}")
        yield f"| {name} | {rate:,.0f} | {their_rate:,.0f} ({rate / their_rate:.1f}x) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    parser.add_argument("flink", type=Path, help="a Python that has apache-flink")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), city.ROWS, None, REPLAYED_BATCHES)
        for line in measure(arguments.stardb, arguments.flink, batches, city.ROWS):
            print(line, flush=True)


if __name__ == "__main__":
    main()
