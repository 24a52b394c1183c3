"""Loads public files, as published and as a spreadsheet might save them, and checks each row against Python's reading.

Takes the binary and the folder of the files.
"""

import csv
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from . import servers

ZONE = "America/New_York"
ISO = ""
# A file's time columns, their format, and its longitude and latitude.
STREAMS = {
    "taxi": (["tpep_pickup_datetime"], ISO, "pickup_longitude", "pickup_latitude"),
    "nyc311": (["Created Date"], "%m/%d/%y %H:%M", "Longitude", "Latitude"),
    "crashes": (["CRASH DATE", "CRASH TIME"], "%m/%d/%Y %H:%M", "LONGITUDE", "LATITUDE"),
    "quakes": (["time"], ISO, "longitude", "latitude"),
    "ships": (["BaseDateTime"], ISO, "LON", "LAT"),
    "buses": (["timestamp"], ISO, "longitude", "latitude"),
    "storms": (["year", "month", "day", "hour"], "%Y %m %d %H", "long", "lat"),
}
POINTS = "SELECT extract(epoch FROM time)::float8, ST_X(loc), ST_Y(loc) FROM t"


def expected(name: str, rows: list[list[str]]) -> Counter[tuple[Any, ...]]:
    times, spelling, lon, lat = STREAMS[name]

    def read(row: dict[str, str]) -> tuple[Any, ...]:
        text = " ".join(row[column] for column in times)
        time = datetime.strptime(text, spelling) if spelling else datetime.fromisoformat(text)
        # Of an hour that comes twice, PostgreSQL takes the second.
        instant = max(time.replace(tzinfo=time.tzinfo or ZoneInfo(ZONE), fold=fold).timestamp() for fold in (0, 1))
        return instant, *((float(row[lon]), float(row[lat])) if row[lon] else (None, None))

    return Counter(read(dict(zip(rows[0], row, strict=True))) for row in rows[1:])


def continental(cell: str) -> str:
    """A number with its marks exchanged, or a date with its day first."""
    if re.fullmatch(r"-?[\d,]*\.?\d+(e-?\d+)?", cell):
        return cell.translate(str.maketrans(".,", ",."))
    cell = re.sub(r"^(\d+)/(\d+)/(\d+)", r"\2.\1.\3", cell)
    return re.sub(r"^(\d{4})-(\d\d)-(\d\d)[T ]", r"\3.\2.\1 ", cell)


def save_untidily(rows: list[list[str]], path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        out, blank = csv.writer(file, delimiter=";", lineterminator="\r"), [""] * len(rows[0])
        header = [name.lower() if name.isupper() else name for name in rows[0]]
        body = [[continental(cell) for cell in row] for row in rows[1:]]
        out.writerows([["Export, as of today", *blank[1:]], blank, header, *body[:5], [], *body[5:], blank])


def main(binary: Path, folder: Path) -> None:
    with servers.stardb(binary) as server, server.connect() as connection, tempfile.TemporaryDirectory() as scratch:

        def ask(sql: str) -> Counter[tuple[Any, ...]]:
            return Counter(connection.execute(sql.encode()).fetchall())

        def load(path: Path, is_right: Callable[[], bool], *flags: str) -> None:
            connection.execute("DROP TABLE IF EXISTS t")
            done = server.load(path, "--into", "t", "--timezone", ZONE, *flags)
            if path.parent != folder and not flags and "--date-order" in done.stderr:
                return load(path, is_right, "--date-order", "dmy")
            if done.returncode or not is_right():
                sys.exit(f"{path} is not loaded as it should be:\n{done.stdout}{done.stderr}")

        def check_csv(path: Path) -> None:
            with path.open(encoding="utf-8-sig", newline="") as file:
                rows = list(csv.reader(file))
            if path.stem not in STREAMS:
                return load(path, lambda: ask("SELECT count(*) FROM t") == {(len(rows) - 1,): 1})
            load(path, lambda: ask(POINTS) == expected(path.stem, rows))
            clean, untidy = ask("SELECT * FROM t"), Path(scratch) / path.name
            save_untidily(rows, untidy)
            load(untidy, lambda: ask("SELECT * FROM t") == clean)

        def check_geojson(path: Path) -> None:
            features = json.loads(path.read_bytes())["features"]
            if path.stem == "quakes":
                points = Counter(
                    (each["properties"]["time"] / 1000, *each["geometry"]["coordinates"][:2]) for each in features
                )
                return load(path, lambda: ask(POINTS) == points)
            kinds = Counter((each["geometry"]["type"].upper(),) for each in features)
            load(path, lambda: ask("SELECT GeometryType(geom) FROM t") == kinds)

        paths = sorted(path for path in folder.iterdir() if path.suffix in (".csv", ".geojson"))
        for path in paths:
            (check_csv if path.suffix == ".csv" else check_geojson)(path)
    print(f"{len(paths)} public files load as they should")


main(Path(sys.argv[1]), Path(sys.argv[2]))
