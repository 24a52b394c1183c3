"""Random expressions of every type, in a few fixed shapes of query."""

from .grammar import COLUMNS, Grammar
from .outcome import Database, Outcome, Tally

ZONES = ("UTC", "America/New_York", "Asia/Kathmandu")


def has_non_finite(outcome: Outcome) -> bool:
    return any(cell in ("NaN", "Infinity", "-Infinity") for row in outcome.rows for cell in row)


def compare(nodes: list[Database], theirs: Database, seed: int, count: int, tally: Tally) -> None:
    grammar, ours = Grammar(seed), nodes[0]
    columns = ", ".join(f"c_{kind} {name}" for kind, name in COLUMNS.items())
    rows = grammar.rows(40)
    ours.run(f"CREATE STREAM s (id int, {columns}) WITH (time = none, location = none)")
    theirs.run(f"CREATE TABLE s (id int, {columns})")
    for database in (ours, theirs):
        database.run(f"INSERT INTO s VALUES {rows}")
    for _ in range(count):
        zone, sql = grammar.random.choice(ZONES), grammar.query()
        for database in (ours, theirs):
            database.run(f"SET TimeZone = '{zone}'")
        mine, other = ours.ask(sql), theirs.ask(sql)
        # Whether a sum overflows before it meets an infinity or NaN depends on the order of the rows.
        if not (other.sqlstate == "22003" and "sum(c_float)" in sql and has_non_finite(mine)):
            tally.add(f"in {zone}: {sql}", mine, other)
    for database in (ours, theirs):
        database.run("RESET TimeZone")
