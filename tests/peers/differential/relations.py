"""Whole queries over tables, over indexed streams, prepared, and as continuous queries, and the changes of tables."""

import random
import time
from datetime import UTC, datetime, timedelta

from .outcome import Database, Tally
from .queries import BIG, COLUMNS, LITERALS, SMALL, Queries

# The small relations get other rows after so many queries.
QUERIES_A_ROUND = 25
# Enough for a scan to run on several threads.
BIG_ROWS = 40_000
DEFINITION = """(id int, k int, n bigint, f float8, d numeric(8, 2), t text, flag bool, time timestamptz NOT NULL,
    loc geometry(Point, 4326))"""
FILL_BIG = f"""INSERT INTO {BIG} SELECT i, nullif(i % 7, 6), i % 1000, i % 9 / 2.0, nullif(i % 11, 3) / 4.0,
    (ARRAY['a', 'b', 'ab', ''])[i % 5], i % 3 = 0, '2024-01-01'::timestamptz + i % 239 * interval '1 minute',
    ST_Point(i % 197 / 50.0, i % 211 / 50.0, 4326) FROM generate_series(1, {BIG_ROWS}) i"""
START = datetime(2024, 1, 2, tzinfo=UTC)


def rows(choices: random.Random, first_id: int) -> str:
    def value(name: str) -> str:
        return "NULL" if name != "time" and choices.random() < 0.15 else choices.choice(LITERALS[COLUMNS[name]])

    def row(number: int) -> str:
        point = f"'SRID=4326;POINT({choices.randrange(5)} {choices.randrange(5)})'"
        return f"({number}, {', '.join(map(value, list(COLUMNS)[1:]))}, {point if number % 5 else 'NULL'})"

    return ", ".join(row(first_id + number) for number in range(choices.randint(1, 4)))


class Comparison:
    """Keeps the same rows in both systems, and sends each statement to any of StarDB's nodes."""

    def __init__(self, nodes: list[Database], theirs: Database, seed: int, tally: Tally) -> None:
        self.nodes, self.theirs, self.tally = nodes, theirs, tally
        self.random = random.Random(seed)
        self.queries = Queries(self.random)
        self.clock = START
        self.changes: list[str] = []
        self.nodes[0].run(f"SELECT star.set_clock('{self.clock}')")
        self.create(BIG, "STREAM")
        self.both(FILL_BIG)
        self.nodes[0].run("CHECKPOINT")
        theirs.run(f"CREATE INDEX ON {BIG} USING gist (loc); CREATE INDEX ON {BIG} (id); ANALYZE {BIG}")

    def node(self) -> Database:
        return self.random.choice(self.nodes)

    def both(self, sql: str) -> None:
        self.node().run(sql)
        self.theirs.run(sql)
        self.changes.append(sql)

    def create(self, name: str, kind: str) -> None:
        self.node().run(f"CREATE {kind} {name} {DEFINITION}")
        self.theirs.run(f"CREATE TABLE {name} {DEFINITION}")

    def add_rows(self, first_id: int) -> None:
        for name in SMALL:
            self.both(f"INSERT INTO {name} VALUES {rows(self.random, first_id)}")

    def round(self, mode: str) -> None:
        kinds = {name: "TABLE" if mode == "tables" or name == SMALL[-1] else "STREAM" for name in SMALL}
        for name, kind in kinds.items():
            self.create(name, kind)
        self.changes, failed = [], self.tally["failed"]
        self.add_rows(1)
        if mode == "continuous":
            self.continuous()
        elif mode == "prepared":
            self.prepared()
        else:
            self.add_rows(5)
            for _ in range(QUERIES_A_ROUND):
                if mode == "tables" and self.random.random() < 0.15:
                    self.change()
                else:
                    self.snapshot(mode)
        if self.tally["failed"] > failed:
            print(f"after: {'; '.join(self.changes)}")
        for name, kind in kinds.items():
            self.node().run(f"DROP {kind} {name} CASCADE")
            self.theirs.run(f"DROP TABLE {name}")

    def snapshot(self, mode: str) -> None:
        sql, is_ordered = self.queries.statement(has_big=mode == "streams")
        self.tally.add(f"over {mode}: {sql}", self.node().ask(sql, is_ordered), self.theirs.ask(sql, is_ordered))

    def change(self) -> None:
        sql, outcomes = self.queries.change(), []
        for database in (self.node(), self.theirs):
            database.run("BEGIN")
            outcomes.append(database.ask(sql))
            database.run("ROLLBACK")
        self.tally.add(f"over tables: {sql}", *outcomes)

    def prepared(self) -> None:
        """Each query runs three times, with other values and other rows, so that the last run has a kept plan."""
        queries = [self.queries.statement(has_big=False) for _ in range(QUERIES_A_ROUND)]
        queries = [(sql.replace(" (1)", " $1").replace("('a'::text)", "$2"), is_ordered) for sql, is_ordered in queries]
        databases = (self.node(), self.theirs)
        for database in databases:
            database.run("DEALLOCATE ALL")
            for number, (sql, _) in enumerate(queries):
                database.ask(f"PREPARE p{number} (int, text) AS {sql}")
        for first_id, values in ((5, "1, 'a'"), (9, "NULL, ''"), (13, "2, 'b'")):
            if first_id > 5:
                self.add_rows(first_id)
            for number, (sql, is_ordered) in enumerate(queries):
                outcomes = (database.ask(f"EXECUTE p{number} ({values})", is_ordered) for database in databases)
                self.tally.add(f"with {values} for: {sql}", *outcomes)

    def continuous(self) -> None:
        """The queries start on some rows, and must then follow new rows and a table's changes."""
        running = {}
        for number in range(QUERIES_A_ROUND):
            sql, _ = self.queries.statement(has_big=False)
            created = self.nodes[0].ask(f"CREATE CONTINUOUS QUERY q{number} AS {sql} SYNC 1 minute")
            if created.sqlstate:
                self.tally.add(f"when continuous: {sql}", created, self.theirs.ask(sql))
            else:
                running[f"q{number}"] = sql
        for first_id in (5, 9):
            self.add_rows(first_id)
            self.both(f"DELETE FROM {SMALL[-1]} WHERE id % 4 = {self.random.randrange(4)}")
            self.both(f"UPDATE {SMALL[-1]} SET k = k + 1, t = 'b' WHERE id % 3 = {self.random.randrange(3)}")
            self.clock += timedelta(minutes=1)
            self.nodes[0].run(f"SELECT star.set_clock('{self.clock}')")
        for name, sql in running.items():
            self.tally.add(f"when continuous: {sql}", self.node().ask(f"SELECT * FROM {name}"), self.theirs.ask(sql))
            self.node().run(f"DROP CONTINUOUS QUERY {name}")

    def build_views(self) -> None:
        """Asks the kinds of aggregate that the queries have until a view answers them."""
        deadline = time.monotonic() + 60
        while not self.node().ask("SELECT FROM star.views WHERE hits > 0").rows:
            assert time.monotonic() < deadline, "no view has been built"
            for _ in range(10):
                self.node().run(self.queries.summary_of_big())


def compare(nodes: list[Database], theirs: Database, seed: int, counts: dict[str, int], tally: Tally) -> None:
    comparison = Comparison(nodes, theirs, seed, tally)
    comparison.build_views()
    for mode, count in counts.items():
        for _ in range(0, count, QUERIES_A_ROUND):
            comparison.round(mode)
