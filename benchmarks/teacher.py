"""A student beside its recorded teacher, before and after a review; calls under a rate limit."""

import argparse
import sys
import time
from pathlib import Path

import pandas as pd
from tables import attempted, print_row, start_table

import ftmagic

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.mock_teacher import MockTeacher

COLUMNS = {"prompt": "text", "completion": "category"}
REVIEWED, ROWS, CALLS_A_SECOND, LATENCY = 300, 5000, 50, 0.3


def student(options: argparse.Namespace, column: str) -> list[str]:
    # An empty answer is replayed as an empty reply.
    pool, test = (
        pd.read_csv(options.tasks / f"teacher_{it}.csv").fillna("") for it in ("pool", "test")
    )
    pool["text"] = pool.text.str.strip()
    truth, said = (dict(zip(pool.text, pool[it], strict=True)) for it in ("category", column))

    def accuracy(answers: pd.Series) -> str:
        return f"{100 * (answers == test.category).mean():.1f}"

    with MockTeacher(said.get) as mock:
        keys = {"data": pool[["text"]], "columns": COLUMNS, "labels": sorted({*truth.values()})}
        keys |= {"teacher": mock.keys, "model": options.model}
        keys |= {"output": options.output, "seed": options.seed}
        first = ftmagic.train(ftmagic.Recipe(**keys), column)
        suspects, calls = first.suspects(REVIEWED), len(mock.calls)
        corrections = suspects[["text"]].assign(category=suspects.text.map(truth))
        second = ftmagic.train(ftmagic.Recipe(**keys, corrections=corrections), column)
    is_wrong = suspects.category != corrections.category
    students = [accuracy(each.predict(test[["text"]]).prediction) for each in (first, second)]
    wrong = [f"{is_wrong[:100].sum()}", f"{100 * (pool[column] != pool.category).mean():.0f}"]
    return [accuracy(test[column]), *students, *wrong, str(len(mock.calls) - calls)]


def students(options: argparse.Namespace) -> None:
    wrong = ["Wrong, of the first 100 suspects", "Wrong, of 100 rows"]
    start_table(["Teacher", "Its accuracy", "Student", "After the review", *wrong, "Calls again"])
    for column in ("strong_teacher", "weak_teacher"):
        if cells := attempted(column, lambda: student(options, column)):  # noqa: B023
            print_row([column, *cells])


def rate_limit(options: argparse.Namespace) -> None:
    rows = pd.DataFrame({"text": [f"Ticket {n} of {time.time()}" for n in range(ROWS)]})
    keys = {"model": "tfidf", "data": rows, "columns": COLUMNS, "labels": ["even", "odd"]}

    def answer(text: str) -> str:
        return "odd" if int(text.split()[1]) % 2 else "even"

    start_table(["Rows", "Calls", "Seconds", "The limit allows", "Ratio"])
    with MockTeacher(answer, LATENCY, CALLS_A_SECOND) as mock:
        recipe = ftmagic.Recipe(**keys, teacher=mock.keys, output=options.output)
        attempted("rate limit", lambda: ftmagic.train(recipe, "limited"))
    seconds, allowed = mock.calls[-1].at + LATENCY - mock.calls[0].at, ROWS / CALLS_A_SECOND
    figures = f"{seconds:.0f}", f"{allowed:.0f}", f"{seconds / allowed:.2f}"
    print_row([f"{ROWS:,}", f"{len(mock.calls):,}", *figures])


def main() -> None:
    parts = {"students": students, "rate_limit": rate_limit}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help="a folder with `teacher_*.csv`")
    parser.add_argument("output", type=Path, help="for the runs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--model", default="auto", help="the student")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
