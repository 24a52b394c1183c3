"""Random expressions and queries, by the rules in grammar.txt."""

import random
import re
from pathlib import Path

COLUMNS = {
    "small": "int2",
    "int": "int4",
    "big": "int8",
    "real": "float4",
    "float": "float8",
    "dec": "numeric(12,3)",
    "text": "text",
    "bool": "bool",
    "date": "date",
    "stamp": "timestamp",
    "zoned": "timestamptz",
    "span": "interval",
    "json": "jsonb",
    "list": "int4[]",
    "point": "geometry",
    "shape": "geometry",
}


def read_rules() -> dict[str, list[str]]:
    sections = Path(__file__).with_suffix(".txt").read_text().split("\n\n[")[1:]
    return {header.removesuffix("]"): lines for header, *lines in map(str.splitlines, sections)}


class Grammar:
    def __init__(self, seed: int) -> None:
        self.random, self.rules = random.Random(seed), read_rules()

    def pick(self, kind: str) -> str:
        return self.random.choice(self.rules[kind])

    def literal(self, kind: str) -> str:
        return f"{'NULL' if self.random.random() < 0.08 else self.pick(f'{kind} literal')}::{COLUMNS[kind]}"

    def fill(self, template: str, depth: int) -> str:
        return re.sub(r"<([a-z]+)>", lambda hole: self.expand(hole[1], depth), template)

    def expand(self, kind: str, depth: int) -> str:
        if kind == "any":
            return self.fill(self.pick(self.random.choice(list(COLUMNS))), depth - 1)
        if kind not in COLUMNS:
            return self.fill(self.pick(kind), depth)
        if depth > 0 and self.random.random() < 0.4:
            return f"({self.fill(self.pick(kind), depth - 1)})"
        return f"c_{kind}" if self.random.random() < 0.7 else f"({self.literal(kind)})"

    def query(self) -> str:
        return self.fill(self.pick("query"), 2)

    def rows(self, count: int) -> str:
        return ", ".join(f"({number}, {', '.join(map(self.literal, COLUMNS))})" for number in range(count))
