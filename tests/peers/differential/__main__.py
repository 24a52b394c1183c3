"""Sends the same seeded random statements to StarDB and to PostgreSQL with PostGIS, and compares the answers."""

import argparse
import sys
from pathlib import Path

from .. import servers
from . import expressions, relations
from .outcome import Database, Tally

COUNTS = {"expressions": 3000, "tables": 400, "streams": 200, "prepared": 75, "continuous": 125}
# More refusals than this share would make the comparison a hollow one.
MAX_REFUSED = 0.03


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nodes", type=int, default=1)
    for mode, count in COUNTS.items():
        parser.add_argument(f"--{mode}", type=int, default=count, metavar="COUNT")
    parser.add_argument("--show-refused", action="store_true")
    arguments = parser.parse_args()
    counts = {mode: getattr(arguments, mode) for mode in COUNTS}
    tally = Tally()
    tally.show_refused = arguments.show_refused
    flags = ["--clock", "manual", "--http", "off"]
    with servers.nodes(arguments.stardb, arguments.nodes, *flags) as nodes, servers.postgis("fsync=off") as postgis:
        ours, theirs = [Database(node.connect()) for node in nodes], Database(postgis.connect())
        expressions.compare(ours, theirs, arguments.seed, counts.pop("expressions"), tally)
        relations.compare(ours, theirs, arguments.seed, counts, tally)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(tally.items())))
    sys.exit(tally["failed"] > 0 or tally["refused"] > MAX_REFUSED * tally.total())


main()
