"""Random whole queries, each of which has only one right answer.

So a LIMIT comes after an ORDER BY of all columns, floats add up exactly, and a division is guarded.
"""

import itertools
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

SMALL = ("a", "b", "c")
BIG = "big"
COLUMNS = {
    "id": "int",
    "k": "int",
    "n": "int",
    "f": "float",
    "d": "dec",
    "t": "text",
    "flag": "bool",
    "time": "time",
}
LITERALS = {
    "int": ["0", "1", "2", "3", "-1", "1", "2"],
    "float": ["0::float8", "'-0'::float8", "1::float8", "0.5::float8", "2::float8", "-1.5::float8"],
    "dec": ["0.00", "1.00", "0.50", "2.25", "-1.50"],
    "text": ["'a'::text", "'b'::text", "'ab'::text", "''::text"],
    "bool": ["true", "false"],
    "time": [f"'2024-01-01 {clock}Z'::timestamptz" for clock in ("00:00", "00:30", "01:00", "02:10", "03:59")],
}
KINDS = ("int", "int", "int", "float", "dec", "text", "text", "bool", "time")
NUMBERS = ("int", "float", "dec")
# In a form, <kind> stands for any expression of that kind, and <same> for one of the form's own kind.
ANY_KIND = [
    "coalesce(<same>, <same>)",
    "nullif(<same>, <same>)",
    "CASE WHEN <bool> THEN <same> END",
    "CASE WHEN <bool> THEN <same> ELSE <same> END",
    "CASE <int> WHEN 1 THEN <same> WHEN <int> THEN <same> ELSE <same> END",
    "greatest(<same>, <same>)",
]
FORMS = {
    "int": ["(<int> + <int>)", "(<int> % 3)", "(6 / nullif(<int>, 0))", "length(<text>)", "(- <int>)"],
    "float": ["(<float> + <int>)", "(<float> * -1)", "round(<float>)"],
    "dec": ["(<dec> + <int>)", "abs(<dec>)"],
    "text": ["(<text> || <text>)", "upper(<text>)", "(<int>)::text"],
    "time": ["(<time> + interval '30 minutes')", "date_trunc('hour', <time>)"],
    "bool": [
        "(<bool> AND <bool>)",
        "(<bool> OR <bool>)",
        "(NOT <bool>)",
        "(<bool> IS NOT TRUE)",
        "(<int> IN (1, 2, <int>))",
        "(<int> NOT IN (0, 5, 7, 9, <int>))",
        "(<float> IN (0, 1, 2, 4))",
        "(<int> BETWEEN <int> AND <dec>)",
        "((<int>, <text>) < (<int>, <text>))",
        "(<text> LIKE 'a%')",
    ],
}
AGGREGATES = {
    "int": ["count(*)", "count(<any>)", "count(DISTINCT <any>)", "sum(<int>::int)", "min(<int>)", "max(<int>)"],
    "float": ["sum(<float>)", "min(<float>)", "max(<float>)"],
    "dec": ["sum(<dec>)", "sum(DISTINCT <int>)", "max(<dec>)"],
    "text": ["min(<text>)", "max(<text>)"],
    "bool": ["bool_and(<bool>)", "bool_or(<bool>)"],
    "time": ["min(<time>)", "max(<time>)"],
}
COMPARISONS = ("=", "=", "=", "<>", "<", "<=", ">", ">=")
DIRECTIONS = ("", "", " DESC", " NULLS FIRST", " DESC NULLS LAST")
JOINS = ("JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN")
SET_OPERATORS = ("UNION", "UNION ALL", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL")
BOUNDS = ("UNBOUNDED PRECEDING", "2 PRECEDING", "1 PRECEDING", "CURRENT ROW", "1 FOLLOWING", "UNBOUNDED FOLLOWING")


@dataclass(frozen=True)
class Column:
    sql: str
    kind: str


@dataclass(frozen=True)
class Scope:
    """What an expression may name, and how many more levels of query it may have."""

    depth: int
    own: Sequence[Column] = ()
    outer: Sequence[Column] = ()
    ctes: Sequence[tuple[str, Sequence[str]]] = ()
    has_big: bool = False

    def inner(self) -> "Scope":
        return Scope(self.depth - 1, (), [*self.outer, *self.own], self.ctes, self.has_big and not self.own)

    def flat(self) -> "Scope":
        return replace(self, depth=0)


class Queries:
    def __init__(self, choices: random.Random) -> None:
        self.random = choices
        self.pick = choices.choice
        self.numbers = itertools.count(1)

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def kinds(self, most: int = 3) -> list[str]:
        return [self.pick(KINDS) for _ in range(self.random.randint(1, most))]

    def statement(self, has_big: bool) -> tuple[str, bool]:
        """A query, and whether its rows have an order."""
        self.numbers, kinds = itertools.count(1), self.kinds()
        sql = self.query(Scope(self.pick((1, 2, 2, 3)), has_big=has_big), kinds, may_limit=False)
        return (f"{sql} {self.total_order(len(kinds))}", True) if self.chance(0.5) else (sql, False)

    def change(self) -> str:
        scope = Scope(2, self.table_columns("x"))
        condition = f"WHERE {self.condition(scope)} RETURNING x.id, x.k, x.t"
        if self.chance(0.5):
            return f"DELETE FROM {self.pick(SMALL)} x {condition}"
        values = f"k = {self.value('int', scope)}, t = {self.value('text', scope)}"
        return f"UPDATE {self.pick(SMALL)} x SET {values} {condition}"

    def total_order(self, columns: int) -> str:
        positions = self.random.sample(range(1, columns + 1), columns)
        return "ORDER BY " + ", ".join(f"{position}{self.pick(DIRECTIONS)}" for position in positions)

    def query(self, scope: Scope, kinds: Sequence[str], may_limit: bool = True) -> str:
        start = ""
        if scope.depth > 0 and self.chance(0.15):
            start, scope = self.with_clause(scope)
        if scope.depth > 0 and self.chance(0.15):
            left, right = (self.query(replace(scope, depth=scope.depth - 1), kinds) for _ in range(2))
            body = f"({left}) {self.pick(SET_OPERATORS)} ({right})"
        else:
            body = self.select(scope, kinds)
        if may_limit and self.chance(0.15):
            body += f" {self.total_order(len(kinds))} LIMIT {self.pick('01135')} OFFSET {self.pick('0001')}"
        return start + body

    def with_clause(self, scope: Scope) -> tuple[str, Scope]:
        name, kinds = f"w{next(self.numbers)}", self.kinds()
        if self.chance(0.2):
            kinds = ["int", "int"]
            step = f"SELECT r.c1 + 1, s.k FROM {name} r JOIN {self.pick(SMALL)} s ON s.id = r.c2 WHERE r.c1 < 3"
            body = f"SELECT 0 AS c1, k AS c2 FROM {self.pick(SMALL)} {self.pick(('UNION', 'UNION ALL'))} {step}"
            clause = f"WITH RECURSIVE {name} AS ({body}) "
        else:
            clause = f"WITH {name} AS {self.pick(('', '', 'MATERIALIZED '))}({self.query(scope.inner(), kinds)}) "
        return clause, replace(scope, ctes=[*scope.ctes, (name, kinds)])

    def select(self, scope: Scope, kinds: Sequence[str]) -> str:
        items, columns = self.joins(scope, self.pick((1, 1, 1, 2, 2, 3) if scope.depth > 0 else (1, 1, 1, 2)))
        scope = replace(scope, own=columns)
        rest = f"FROM {items}"
        if self.chance(0.8 if scope.outer else 0.45):
            rest += f" WHERE {self.condition(scope)}"
        form = self.random.random()
        if form < 0.3:
            clauses, values = self.grouped(scope, kinds)
            rest += clauses
        elif form < 0.42:
            values = self.windowed(scope, kinds)
        else:
            values = [self.value(kind, scope) for kind in kinds]
        named = ", ".join(f"{value} AS c{number}" for number, value in enumerate(values, 1))
        if len(kinds) > 1 and self.chance(0.04):
            order = ", ".join(f"{number}{self.pick(DIRECTIONS)}" for number in range(1, len(kinds) + 1))
            return f"SELECT * FROM (SELECT DISTINCT ON (1) {named} {rest} ORDER BY {order}) firsts"
        return f"SELECT {'DISTINCT ' * self.chance(0.1)}{named} {rest}"

    def table_columns(self, alias: str) -> list[Column]:
        return [Column(f"{alias}.{name}", kind) for name, kind in COLUMNS.items()]

    def item(self, scope: Scope) -> tuple[str, list[Column]]:
        """An item of FROM. If the scope has columns of its own, then the item may be LATERAL."""
        alias, kinds, form = f"r{next(self.numbers)}", self.kinds(), self.random.random()
        lateral = "LATERAL " * bool(scope.own)
        if scope.ctes and form < 0.5:
            sql, cte_kinds = self.pick(scope.ctes)
            kinds = list(cte_kinds)
        elif scope.has_big and not scope.outer and form < 0.3:
            if self.chance(0.3):
                rows = f"SELECT * FROM {BIG} WHERE id % 9000 < 2 AND {self.region()}"
                return f"({rows}) {alias}", self.table_columns(alias)
            sql, kinds = f"({self.summary_of_big()})", ["int", "int", "float", "dec"]
        elif form < 0.4 and scope.depth > 0:
            sql = f"{lateral}({self.query(scope.inner(), kinds)})"
        elif form > 0.95:
            rows = ", ".join(f"({', '.join(self.value(kind, scope.inner().flat()) for kind in kinds)})" for _ in "12")
            sql = f"{lateral}(VALUES {rows})"
        elif form > 0.9:
            first, second = (self.value("int", scope.inner().flat()) for _ in "12")
            call = self.pick((f"generate_series(1, {first} % 4)", f"unnest(ARRAY[{first}, {second}])"))
            sql, kinds = f"{call} WITH ORDINALITY", ["int", "int"]
        else:
            return f"{self.pick(SMALL)} {alias}", self.table_columns(alias)
        names = [f"c{number}" for number in range(1, len(kinds) + 1)]
        columns = [Column(f"{alias}.{name}", kind) for name, kind in zip(names, kinds, strict=True)]
        return f"{sql} {alias} ({', '.join(names)})", columns

    def region(self) -> str:
        west, south = self.random.randrange(4), self.random.randrange(4)
        box = f"ST_MakeEnvelope({west}, {south}, {west + self.pick((0.5, 2))}, {south + 1.5}, 4326)"
        return f"ST_Intersects(loc, {box}) AND time {self.pick(('>', '>=', '<'))} {self.pick(LITERALS['time'])}"

    def summary_of_big(self) -> str:
        return f"SELECT k, count(*), sum(f), max(d) FROM {BIG} WHERE {self.region()} GROUP BY k"

    def joins(self, scope: Scope, count: int) -> tuple[str, list[Column]]:
        if count == 1:
            return self.item(replace(scope, own=()))
        if self.chance(0.12):
            return self.merged_join()
        is_nested = count == 3 and self.chance(0.3)
        left, columns = self.joins(scope, 1 if is_nested else count - 1)
        kind = self.pick(JOINS)
        if is_nested:
            right, more = self.joins(scope, 2)
            right = right if more[0].sql.startswith("j") else f"({right})"
        else:
            right, more = self.item(replace(scope, own=columns if kind in JOINS[:3] and self.chance(0.5) else ()))
        both = replace(scope, own=[*columns, *more], depth=scope.depth * self.chance(0.2))
        # PostgreSQL wants an equality of the two sides for a FULL JOIN.
        condition = self.comparison(columns, more, "=" if kind == "FULL JOIN" or self.chance(0.7) else None)
        if self.chance(0.3):
            condition += f" {'AND' if kind == 'FULL JOIN' else self.pick(('AND', 'OR'))} {self.value('bool', both)}"
        elif kind in JOINS[:3] and self.chance(0.15):
            condition = "true"
        return f"{left} {kind} {right} ON {condition}", list(both.own)

    def merged_join(self) -> tuple[str, list[Column]]:
        """A join with USING or NATURAL, under an alias so that its merged columns have a qualifier."""
        alias, kind, keys = f"j{next(self.numbers)}", self.pick(JOINS), self.random.sample("kfdt", self.pick((1, 2)))
        left = f"(SELECT {', '.join(keys)}, id FROM {self.pick(SMALL)}) l"
        right = f"(SELECT n, {', '.join(keys).replace('k', self.pick(('k', 'n AS k')))} FROM {self.pick(SMALL)}) r"
        join = self.pick((f"{left} {kind} {right} USING ({', '.join(keys)})", f"{left} NATURAL {kind} {right}"))
        return f"({join}) {alias}", [Column(f"{alias}.{name}", COLUMNS[name]) for name in [*keys, "id", "n"]]

    def comparison(self, left: Sequence[Column], right: Sequence[Column], operator: str | None) -> str:
        pairs = [(a, b) for a in left for b in right if a.kind == b.kind or {a.kind, b.kind} <= set(NUMBERS)]
        if not pairs:
            return f"{self.pick(left).sql}::text IS NULL = ({self.pick(right).sql} IS NULL)"
        first, second = self.pick(pairs)
        return f"{first.sql} {operator or self.pick((*COMPARISONS, 'IS NOT DISTINCT FROM'))} {second.sql}"

    def condition(self, scope: Scope) -> str:
        parts = [self.value("bool", scope) for _ in range(self.pick((0, 0, 1) if scope.outer else (1, 1, 2)))]
        if scope.outer:
            parts.append(self.comparison(scope.own, scope.outer, "=" if self.chance(0.6) else None))
        if scope.depth > 0 and self.chance(0.3):
            parts.append(self.subquery("bool", scope))
        return self.pick((" AND ", " AND ", " AND ", " OR ")).join(parts)

    def grouped(self, scope: Scope, kinds: Sequence[str]) -> tuple[str, list[str]]:
        keys = self.random.sample(scope.own, min(len(scope.own), self.pick((0, 1, 1, 2, 2))))
        names = [key.sql for key in keys]
        results = [*keys, *(Column(self.aggregate(kind, scope), kind) for kind in [*kinds, "int"])]
        listed = ", ".join(names)
        if keys and self.chance(0.3):
            sets = f"GROUPING SETS (({listed}), ({names[-1]}), {self.pick(('()', f'({names[0]})'))})"
            listed = self.pick((f"ROLLUP ({listed})", f"CUBE ({listed})", sets))
            results.append(Column(f"GROUPING({', '.join(names)})", "int"))
        # An aggregate within a subquery is the outer query's only if it has just that query's columns.
        groups = replace(scope, own=results, depth=0)
        clauses = f" GROUP BY {listed}" * bool(keys)
        if self.chance(0.25):
            clauses += f" HAVING {self.value('bool', groups)}"
        if self.chance(0.15):
            return clauses, self.windowed(groups, kinds)
        # PostgreSQL does not let a subquery use a key that a FULL JOIN has merged.
        over_keys = replace(scope, own=[key for key in keys if not key.sql.startswith("j")])
        return clauses, [self.value(kind, over_keys if self.chance(0.15) else groups) for kind in kinds]

    def aggregate(self, kind: str, scope: Scope, is_over_window: bool = False) -> str:
        own = replace(scope, outer=(), depth=scope.depth * self.chance(0.1))
        if kind == "text" and not is_over_window and self.chance(0.3):
            text = self.value(kind, own.flat())
            return f"string_agg({text}, ',' ORDER BY {text}{self.pick(DIRECTIONS)})"
        forms = [form for form in AGGREGATES[kind] if not (is_over_window and "DISTINCT" in form)]
        call = self.fill(self.pick(forms), kind, own, 1)
        # Over groups the columns are aggregates, which FILTER does not take.
        may_filter = not any("(" in column.sql for column in scope.own)
        return f"{call} FILTER (WHERE {self.value('bool', own.flat())})" if may_filter and self.chance(0.15) else call

    def windowed(self, scope: Scope, kinds: Sequence[str]) -> list[str]:
        """Functions that tell peers apart share one order, in which only equal rows are peers."""
        flat = scope.flat()
        total = ", ".join(f"{key.sql}{self.pick(DIRECTIONS)}" for key in self.random.sample(scope.own, len(scope.own)))
        partition = f"PARTITION BY {self.pick(scope.own).sql} " * self.chance(0.5)
        values = []
        for kind in kinds:
            start, end = sorted((self.random.randrange(5), self.random.randrange(1, 6)))
            between, operand = f"BETWEEN {BOUNDS[start]} AND {BOUNDS[end]}", self.value(kind, flat)
            peers = f"{partition}ORDER BY {self.value(self.pick(NUMBERS), flat)}{self.pick(DIRECTIONS)}"
            aggregate = self.aggregate(kind, flat, is_over_window=True)
            forms = [
                operand,
                f"{aggregate} OVER ({partition})",
                f"{aggregate} OVER ({peers})",
                f"{aggregate} OVER ({peers} {self.pick(('RANGE', 'GROUPS'))} {between})",
                f"{aggregate} OVER ({partition}ORDER BY {total} ROWS {between})",
                f"{self.pick(('lag', 'lead'))}({operand}, {self.pick('012')}) OVER ({partition}ORDER BY {total})",
                f"{self.pick(('first', 'last'))}_value({operand}) OVER ({partition}ORDER BY {total} ROWS {between})",
            ]
            if kind == "int":
                forms += [f"rank() OVER ({peers})", f"dense_rank() OVER ({peers})"]
                forms += [f"{self.pick(('row_number()', 'ntile(3)'))} OVER ({partition}ORDER BY {total})"]
            values.append(self.pick(forms))
        return values

    def subquery(self, kind: str, scope: Scope) -> str:
        inner = scope.inner() if self.chance(0.8) else replace(scope.inner(), outer=())
        if kind == "bool" and self.chance(0.85):
            if self.chance(0.4):
                return f"{self.pick(('', 'NOT '))}EXISTS ({self.query(inner, self.kinds(2))})"
            kinds = self.kinds(2 if self.chance(0.3) else 1)
            operands = ", ".join(self.value(each, scope.flat()) for each in kinds)
            test = self.pick(("IN", "NOT IN", f"{self.pick(COMPARISONS)} {self.pick(('ANY', 'ALL'))}"))
            return f"(({operands}) {test} ({self.query(inner, kinds)}))"
        if kind == "int" and self.chance(0.1):
            return f"cardinality(ARRAY({self.query(inner, self.kinds(1))}))"
        if self.chance(0.4):
            return f"({self.query(inner, [kind], may_limit=False)} {self.total_order(1)} LIMIT 1)"
        items, columns = self.joins(inner, self.pick((1, 1, 2)))
        inner = replace(inner, own=columns)
        if self.chance(0.15) and items.split()[0] in SMALL and " JOIN " not in items:
            key = self.value("int", scope.flat())
            return f"(SELECT {self.value(kind, inner)} FROM {items} WHERE {columns[0].sql} = {key})"
        return f"(SELECT {self.aggregate(kind, inner)} FROM {items} WHERE {self.condition(inner)})"

    def fill(self, form: str, kind: str, scope: Scope, size: int) -> str:
        def hole(found: re.Match[str]) -> str:
            return self.value({"same": kind, "any": self.pick(KINDS)}.get(found[1], found[1]), scope, size)

        return re.sub(r"<([a-z]+)>", hole, form)

    def value(self, kind: str, scope: Scope, size: int = 2) -> str:
        if scope.depth > 0 and self.chance(0.1):
            return self.subquery(kind, scope)
        if size > 0 and kind == "bool" and self.chance(0.55):
            first = self.pick(KINDS)
            second = self.pick(NUMBERS) if first in NUMBERS and self.chance(0.3) else first
            operator = self.pick((*COMPARISONS, "IS DISTINCT FROM"))
            form = f"(<{first}> IS {self.pick(('', 'NOT '))}NULL)" if self.chance(0.2) else None
            return self.fill(form or f"(<{first}> {operator} <{second}>)", kind, scope, size - 1)
        if size > 0 and self.chance(0.6 if kind == "bool" else 0.25):
            return self.fill(self.pick(self.pick((ANY_KIND, FORMS[kind], FORMS[kind]))), kind, scope, size - 1)
        columns = [column for column in (scope.outer if self.chance(0.15) else scope.own) if column.kind == kind]
        columns = columns or [column for column in (*scope.own, *scope.outer) if column.kind == kind]
        return self.pick(columns).sql if columns and self.chance(0.85) else f"({self.pick(LITERALS[kind])})"
