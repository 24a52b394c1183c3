"""What stored rows cost: their bytes, a unique key, deletions, and far more of them than fit in memory."""

import random
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from .. import servers
from . import city, systems, workload
from .measure import agrees, agrees_but_for_rounded_points, ask_all

# One row in so many is sent again with the next transaction.
RESENT = 20
SMALL_LIMIT = 400 << 20
TABLE_ROWS = (2_000, 2_000_000)
CHANGES = 5_000
# Freed memory goes back to the system within this time.
SETTLING_SECONDS = 25


def memory(server: servers.Server, figure: str) -> int:
    status = Path(f"/proc/{server.process and server.process.pid}/status").read_text()
    return int(re.findall(rf"{figure}:\s*(\d+)", status)[0]) << 10


def sizes_and_deletions(binary: Path, batches: list[Path], rows: int) -> Iterator[str]:
    with servers.stardb(binary) as server:
        stardb = systems.StarDB(server)
        stardb.load(batches)
        before = ask_all(stardb).costs
        stardb.ask("CHECKPOINT")
        time.sleep(SETTLING_SECONDS)
        on_disk = sum(file.stat().st_size for file in server.directory.rglob("*") if file.is_file())
        yield (
            f"Bytes a row: {stardb.bytes() / rows:.1f} in memory, {memory(server, 'VmRSS') / rows:.1f} resident, "
            f"{on_disk / rows:.1f} on disk."
        )
        start = time.perf_counter()
        stardb.ask("DELETE FROM pings WHERE vehicle % 100 = 0")
        seconds = time.perf_counter() - start
        ratios = ", ".join(f"{name[:-4]} {cost / before[name]:.2f}" for name, cost in ask_all(stardb).costs.items())
        yield f"Deleting 1% of the rows takes {seconds:.1f} s. The queries then take this many times as long: {ratios}."


def with_resent_rows(batches: list[Path], folder: Path) -> list[Path]:
    resent: list[bytes] = []
    for batch in batches:
        lines = batch.read_bytes().splitlines(keepends=True)
        (folder / batch.name).write_bytes(b"".join(resent + lines))
        resent = lines[::RESENT]
    return [folder / batch.name for batch in batches]


def unique_key(binary: Path, batches: list[Path]) -> str:
    plain, keyed = [], []
    columns = f"{systems.COLUMNS}, {systems.LOCATION}, UNIQUE (vehicle, time)"
    with tempfile.TemporaryDirectory() as folder:
        resent = with_resent_rows(batches, Path(folder))
        for _ in range(3):
            with servers.stardb(binary) as server:
                stardb = systems.StarDB(server)
                plain.append(stardb.load(batches))
                expected = stardb.ask("SELECT count(*) FROM (SELECT DISTINCT vehicle, time FROM pings) keys")
            with servers.stardb(binary) as server:
                stardb = systems.StarDB(server)
                stardb.ask(f"CREATE STREAM pings ({columns}) WITH (stop_words = 'none', on_duplicate = 'ignore')")
                keyed.append(systems.copy(stardb.connection, "pings", resent))
                if stardb.ask("SELECT count(*) FROM pings") != expected:
                    raise SystemExit("a unique key has not kept each row once")
    rate = statistics.median(keyed)
    return (
        f"Ingest with a unique key and 5% resent: {rate:,.0f} rows/s, {rate / statistics.median(plain):.2f} of plain."
    )


def changes_by_key(binary: Path) -> str:
    """Times UPDATEs in one transaction, so that no fsync hides their cost."""
    costs = []
    with servers.stardb(binary) as server, server.connect() as connection:
        for rows in TABLE_ROWS:
            connection.execute("CREATE TABLE vehicles (id int PRIMARY KEY, trips int)")
            connection.execute("INSERT INTO vehicles SELECT generate_series(1, %s::int), 0", [rows])
            keys = [(key,) for key in random.Random(rows).choices(range(1, rows + 1), k=CHANGES)]
            start = time.perf_counter()
            with connection.transaction():
                connection.cursor().executemany("UPDATE vehicles SET trips = trips + 1 WHERE id = %s", keys)
            costs.append(f"{(time.perf_counter() - start) / CHANGES * 1e6:.0f} µs among {rows:,} rows")
            if connection.execute("SELECT sum(trips) FROM vehicles").fetchall() != [(CHANGES,)]:
                raise SystemExit("an UPDATE by key is lost")
            connection.execute("DROP TABLE vehicles")
    return f"An UPDATE of a table's row by its key: {', '.join(costs)}."


def far_beyond_memory(binary: Path, rows: int, has_clickhouse: bool) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        batches = city.write_batches(Path(folder), rows)
        with servers.stardb(binary, "--memory-limit", f"{SMALL_LIMIT >> 20}MB") as server:
            stardb = systems.StarDB(server)
            stardb.load(batches)
            ours = ask_all(stardb)
            start = time.perf_counter()
            [(distinct,)] = stardb.ask("SELECT count(*) FROM (SELECT DISTINCT vehicle, time FROM pings) keys")
            seconds = time.perf_counter() - start
            peak = memory(server, "VmHWM")
        times = ", ".join(f"{name} {cost:.1f}" for name, cost in ours.costs.items())
        yield f"{rows:,} rows in {SMALL_LIMIT >> 20} MB: {times}; peak resident memory {peak / SMALL_LIMIT:.2f} of it."
        yield f"A DISTINCT over them all finds {distinct:,} in {seconds:.1f} s."
        if not has_clickhouse:
            return
        with systems.started("ClickHouse", binary) as peer:
            peer.load(batches)
            theirs = ask_all(peer)
    for run, own, other in zip(workload.runs()[1], ours.answers, theirs.answers, strict=True):
        if not (agrees_but_for_rounded_points if run.query == "join" else agrees)(own, other):
            raise SystemExit(f"ClickHouse answers {run.query} differently beyond memory")
    ratios = ", ".join(f"{name[:-4]} {theirs.costs[name] / cost:.1f}" for name, cost in ours.costs.items())
    yield f"Times as fast as ClickHouse with all the memory that it wants: {ratios}."


def measure(binary: Path, batches: list[Path], rows: int, has_clickhouse: bool) -> Iterator[str]:
    yield from sizes_and_deletions(binary, batches, rows)
    yield unique_key(binary, batches)
    yield changes_by_key(binary)
    yield from far_beyond_memory(binary, rows * 4, has_clickhouse)
