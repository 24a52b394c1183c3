"""Topic models against scikit-learn's: the manual's recipe, the topics found, and the speed of inference.

Takes the binary, and optionally a CSV file of `text` and `domain` in place of made-up texts.
"""

import contextlib
import csv
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psycopg
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.metrics import normalized_mutual_info_score

from . import servers

MANUAL = Path(__file__).resolve().parents[2] / "docs/extracted.md"
TOPICS, SEEDS = 10, (1, 2, 3)


def made_up() -> list[tuple[str, str]]:
    pick = random.Random(1)

    def text(domain: int) -> str:
        return " ".join(f"w{pick.choice([domain, domain, domain, TOPICS])}x{pick.randrange(20)}" for _ in range(8))

    return [(text(row % TOPICS), str(row % TOPICS)) for row in range(1000)]


def seconds(task: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        task()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(3))


def check_cancel(connection: psycopg.Connection[Any]) -> None:
    """The first notice of progress comes while training runs, and a cancel then ends it."""
    connection.add_notice_handler(lambda _: connection.cancel())
    with contextlib.suppress(psycopg.errors.QueryCanceled):
        connection.execute("CREATE TOPIC MODEL slow FROM (SELECT text FROM texts) WITH (iterations = 100000)")
        sys.exit("the training was not cancelled")


def main(binary: Path, rows: list[tuple[str, str]]) -> None:
    texts, domains = [text for text, _ in rows], [domain for _, domain in rows]
    with servers.stardb(binary) as server, server.connect() as connection, tempfile.TemporaryDirectory() as folder:
        connection.execute("CREATE TABLE texts (n int, text text)")
        with connection.cursor().copy("COPY texts FROM STDIN") as sink:
            for row in enumerate(texts):
                sink.write_row(row)

        def topics_of(model: str) -> list[str]:
            return [
                str(row[0])
                for row in connection.execute(f"SELECT topic_of(text, '{model}') FROM texts ORDER BY n".encode())
            ]

        recipe: dict[str, Any] = {"texts": texts}
        with contextlib.chdir(folder):
            exec(MANUAL.read_text().split("```python")[1].split("```")[0], recipe)
        server.load(Path(folder) / "exported.csv", "--table").check_returncode()
        connection.execute("CREATE TOPIC MODEL imported FROM WEIGHTS (SELECT topic, term, weight FROM exported)")
        words, lda = recipe["words"], recipe["lda"]
        labels: dict[int, str] = dict(connection.execute("SELECT topic, label FROM star.topics").fetchall())
        counts = words.transform(texts)
        pairs = zip(topics_of("imported"), lda.transform(counts).argmax(axis=1), counts.getnnz(axis=1), strict=True)
        same = statistics.mean(ours == labels[theirs] for ours, theirs, known in pairs if known)

        scores: dict[str, list[float]] = {"StarDB": [], "scikit-learn": []}
        for seed in SEEDS:
            options = f"WITH (topics = {TOPICS}, seed = {seed})"
            connection.execute(f"CREATE OR REPLACE TOPIC MODEL own FROM (SELECT text FROM texts) {options}".encode())
            theirs = LatentDirichletAllocation(TOPICS, random_state=seed).fit_transform(counts).argmax(axis=1)
            for name, found in zip(scores, [topics_of("own"), theirs], strict=True):
                scores[name].append(normalized_mutual_info_score(domains, found))
        ours_time = seconds(lambda: connection.execute("SELECT count(topic_of(text, 'own')) FROM texts"))
        their_time = seconds(lambda: lda.transform(words.transform(texts)))
        check_cancel(connection)
    ours, peer = map(statistics.mean, scores.values())
    print(f"NMI {ours:.2f}, and scikit-learn's {peer:.2f}. Inference is {their_time / ours_time:.0f} times as fast.")
    print(f"An imported model gives {same:.1%} of the texts the topic that scikit-learn gives them.")
    if ours < peer or same < 0.995:
        sys.exit("the topics are worse than they should be")


def read(path: str) -> list[tuple[str, str]]:
    with open(path, encoding="utf-8", newline="") as file:
        return [(row["text"], row["domain"]) for row in csv.DictReader(file)]


main(Path(sys.argv[1]), read(sys.argv[2]) if len(sys.argv) > 2 else made_up())
