"""Compares names, types, values and SQLSTATEs. StarDB may refuse a query, but not answer it otherwise."""

import argparse
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

import psycopg
from psycopg.rows import TupleRow

from .. import servers
from .grammar import COLUMNS, Grammar

ZONES = ("UTC", "America/New_York", "Asia/Kathmandu")
# Sums run in another order, and libraries round differently. A geodesic area is approximate in both.
FLOAT_TOLERANCE = {"float4": 1e-6, "float8": 1e-9}
# More refusals than this share would make the comparison a hollow one.
MAX_REFUSED = 0.03


@dataclass
class Outcome:
    sqlstate: str = ""
    message: str = ""
    columns: list[tuple[str, str]] = field(default_factory=list)
    rows: list[list[str | None]] = field(default_factory=list)


class Database:
    def __init__(self, connection: psycopg.Connection[TupleRow]) -> None:
        self.connection = connection
        # StarDB describes a varchar result as text.
        self.types: dict[int, str] = dict(
            connection.execute("SELECT oid, replace(typname, 'varchar', 'text') FROM pg_type").fetchall()
        )

    def ask(self, sql: str) -> Outcome:
        try:
            result = self.connection.execute(sql.encode()).pgresult
        except psycopg.DatabaseError as error:
            return Outcome(error.sqlstate or "?", error.diag.message_primary or "")
        assert result
        fields = range(result.nfields)
        cells = ([result.get_value(row, column) for column in fields] for row in range(result.ntuples))
        rows = [[None if cell is None else cell.decode() for cell in row] for row in cells]
        columns = [((result.fname(column) or b"").decode(), self.types[result.ftype(column)]) for column in fields]
        return Outcome(columns=columns, rows=sorted(rows, key=lambda row: sort_key(row, columns)))


def sort_key(row: list[str | None], columns: list[tuple[str, str]]) -> list[tuple[float, str]]:
    numeric = ("numeric", *FLOAT_TOLERANCE)
    cells = zip(row, columns, strict=True)
    return [
        (float(cell), "") if cell and cell != "NaN" and kind in numeric else (0, repr(cell))
        for cell, (_, kind) in cells
    ]


def same_value(ours: str | None, theirs: str | None, kind: str) -> bool:
    if ours == theirs or ours is None or theirs is None:
        return ours == theirs
    if kind == "_numeric":
        elements = (
            [None if part == "NULL" else Decimal(part) for part in cell[1:-1].split(",")] for cell in (ours, theirs)
        )
        return next(elements) == next(elements)
    if kind in FLOAT_TOLERANCE:
        return math.isclose(float(ours), float(theirs), rel_tol=FLOAT_TOLERANCE[kind], abs_tol=1e-9)
    # A numeric's trailing zeros follow its type here, and each value there.
    return kind == "numeric" and Decimal(ours) == Decimal(theirs)


def difference(ours: Outcome, theirs: Outcome) -> str | None:
    if ours.sqlstate or theirs.sqlstate:
        # When several values are bad, which one is met first is not defined.
        both_bad_values = ours.sqlstate[:2] == theirs.sqlstate[:2] == "22"
        if ours.sqlstate == theirs.sqlstate or both_bad_values:
            return None
        return f"{ours.sqlstate or 'rows'} {ours.message} / {theirs.sqlstate or 'rows'} {theirs.message}"
    if ours.columns != theirs.columns:
        return f"{ours.columns} / {theirs.columns}"
    if len(ours.rows) != len(theirs.rows):
        return f"{len(ours.rows)} rows / {len(theirs.rows)} rows"
    for mine, other in zip(ours.rows, theirs.rows, strict=True):
        if not all(same_value(a, b, kind) for a, b, (_, kind) in zip(mine, other, ours.columns, strict=True)):
            return f"{mine} / {other}"
    return None


def has_non_finite(outcome: Outcome) -> bool:
    return any(cell in ("NaN", "Infinity", "-Infinity") for row in outcome.rows for cell in row)


def compare(ours: Database, theirs: Database, grammar: Grammar, count: int, show_refused: bool) -> Counter[str]:
    columns = ", ".join(f"c_{kind} {name}" for kind, name in COLUMNS.items())
    rows = grammar.rows(40)
    ours.connection.execute(f"CREATE STREAM s (id int, {columns}) WITH (time = none, location = none)".encode())
    theirs.connection.execute(f"CREATE TABLE s (id int, {columns})".encode())
    for database in (ours, theirs):
        database.connection.execute(f"INSERT INTO s VALUES {rows}".encode())
    tally: Counter[str] = Counter()
    for _ in range(count):
        zone, sql = grammar.random.choice(ZONES), grammar.query()
        for database in (ours, theirs):
            database.ask(f"SET TimeZone = '{zone}'")
        mine, other = ours.ask(sql), theirs.ask(sql)
        found = difference(mine, other)
        # StarDB may meet a bad value that PostgreSQL never computes.
        is_bad_value = mine.sqlstate[:2] == "22" and not other.sqlstate
        # Whether a sum overflows before it meets an infinity or NaN depends on the order of the rows.
        is_by_order = other.sqlstate == "22003" and "sum(c_float)" in sql and has_non_finite(mine)
        kind = "refused" if mine.sqlstate == "0A000" or is_bad_value or is_by_order else "failed"
        tally[kind if found else "same error" if mine.sqlstate else "same rows"] += 1
        if found and (kind == "failed" or show_refused):
            print(f"{kind} in {zone}: {sql}\n    StarDB / PostgreSQL: {found}")
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--queries", type=int, default=3000)
    parser.add_argument("--show-refused", action="store_true")
    arguments = parser.parse_args()
    with servers.stardb(arguments.stardb) as stardb, servers.postgis() as postgis:
        ours, theirs = Database(stardb.connect()), Database(postgis.connect())
        tally = compare(ours, theirs, Grammar(arguments.seed), arguments.queries, arguments.show_refused)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(tally.items())))
    sys.exit(tally["failed"] > 0 or tally["refused"] > MAX_REFUSED * arguments.queries)


main()
