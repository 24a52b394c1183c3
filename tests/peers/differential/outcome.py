"""What a server answers, and how two answers differ in names, types, values or SQLSTATE."""

import math
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import psycopg
from psycopg.rows import TupleRow

# Sums run in another order, and libraries round differently. A geodesic area is approximate in both.
FLOAT_TOLERANCE = {"float4": 1e-6, "float8": 1e-9}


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

    def run(self, sql: str) -> None:
        self.connection.execute(sql.encode())

    def ask(self, sql: str, is_ordered: bool = False) -> Outcome:
        try:
            result = self.connection.execute(sql.encode()).pgresult
        except psycopg.DatabaseError as error:
            return Outcome(error.sqlstate or "?", error.diag.message_primary or "")
        assert result
        fields = range(result.nfields)
        cells = ([result.get_value(row, column) for column in fields] for row in range(result.ntuples))
        rows = [[None if cell is None else cell.decode() for cell in row] for row in cells]
        columns = [((result.fname(column) or b"").decode(), self.types[result.ftype(column)]) for column in fields]
        return Outcome(
            columns=columns, rows=rows if is_ordered else sorted(rows, key=lambda row: sort_key(row, columns))
        )


def sort_key(row: list[str | None], columns: list[tuple[str, str]]) -> list[tuple[Decimal, str]]:
    numeric = ("numeric", *FLOAT_TOLERANCE)
    cells = zip(row, columns, strict=True)
    return [
        (Decimal(cell), "") if cell and cell != "NaN" and kind in numeric else (Decimal(0), repr(cell))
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


class Tally(Counter[str]):
    """Counts the outcomes, and prints the failures. StarDB may refuse a query, but not answer it otherwise."""

    show_refused = False

    def add(self, case: str, ours: Outcome, theirs: Outcome) -> None:
        found = difference(ours, theirs)
        kind = "refused" if ours.sqlstate == "0A000" else "failed"
        self[kind if found else "same error" if ours.sqlstate else "same rows" if ours.rows else "both empty"] += 1
        if found and (kind == "failed" or self.show_refused):
            print(f"{kind} {case}\n    StarDB / PostgreSQL: {found}", flush=True)
