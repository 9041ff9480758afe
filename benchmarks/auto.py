"""`model: auto` on five public tables beside its rivals, and the speed of an encoder.

The rivals need `pip install setfit sentence-transformers`.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean

import pandas as pd
import psutil
from rivals import Table, by_a_trainer, by_setfit
from tables import attempted, print_row, start_table

import ftmagic
from ftmagic.records.ladder import ENGLISH_EMBEDDER
from ftmagic.serving.loading import load_classifier
from ftmagic.serving.predictor import Example

_INTENTS = "banking77/test.csv", ["text"], "category", "accuracy"
TABLES = {
    "ten-shot": ("banking77/ten_shot.csv", *_INTENTS),
    "full": ("banking77/train.csv", *_INTENTS),
    "emotions": (
        *("tasks/emotions_train.jsonl", "tasks/emotions_test.jsonl"),
        *(["text"], "emotions", "micro_f1"),
    ),
    "similarity": (
        *("tasks/similarity_train.csv", "tasks/similarity_test.csv"),
        *(["first", "second"], "similarity", "pearson"),
    ),
    "products": (
        *("tasks/products_train.csv", "tasks/products_test.csv"),
        *(["abt", "buy"], "same", "f1"),
    ),
}
# The `Trainer`'s rate, its head's, and its epochs.
TRAINER = {
    "ten-shot": (3e-4, 3e-4, 20),
    "full": (2e-4, 3e-3, 4),
    "emotions": (2e-4, 5e-3, 5),
    "similarity": (1e-4, 1e-4, 4),
    "products": (1e-4, 1e-4, 4),
}
SETFIT_STEPS = 300


def trained(table: Table, output: Path, **keys: object) -> ftmagic.Run:
    columns = {"prompt": table.prompt, "completion": table.answer}
    recipe = ftmagic.Recipe(data=table.train, columns=columns, output=output, **keys)
    return ftmagic.train(recipe, "benchmark")


def score_of(run: ftmagic.Run, table: Table) -> float:
    return table.score(table.targets(run.predict(table.test[table.prompt]).prediction.tolist()))


def timed(call: Callable[[], object]) -> float:
    began = time.monotonic()
    call()
    return time.monotonic() - began


def contest(name: str, table: Table, seed: int, options: argparse.Namespace) -> None:
    """Each candidate that `auto` began and did not choose is then trained alone."""

    def report(contestant: str, measure: Callable[[], float]) -> None:
        began = time.monotonic()
        if (score := attempted(f"{name}, {contestant}", measure)) is not None:
            seconds = time.monotonic() - began
            print_row([name, str(seed), contestant, f"{score:.1f}", f"{seconds:.0f}"])

    def by_ftmagic(model: str) -> float:
        runs.append(trained(table, options.output, model=model, seed=seed))
        return score_of(runs[-1], table)

    runs: list[ftmagic.Run] = []
    if "auto" in options.contestants:
        report("auto", partial(by_ftmagic, "auto"))
    for each in runs[0].candidates.itertuples() if runs else ():
        if each.status == "won":
            print_row([name, str(seed), f"auto chose {each.model}", "", ""])
        elif each.status != "skipped" and "rungs" in options.contestants:
            report(str(each.model), partial(by_ftmagic, str(each.model)))
    if "trainer" in options.contestants:
        report("Trainer", lambda: by_a_trainer(table, seed, *TRAINER[name])[0])
    if "setfit" in options.contestants and table.metric == "accuracy":
        report("SetFit", lambda: by_setfit(table, seed, SETFIT_STEPS))


def scores(options: argparse.Namespace) -> None:
    start_table(["Table", "Seed", "Contestant", "Score", "Seconds, with predicting"])
    for name in options.tables:
        for seed in options.seeds:
            contest(name, Table.read(options.data, *TABLES[name]), seed, options)


def first_score(options: argparse.Namespace) -> None:
    """The default cell on 1,000 rows. Run it twice, since the first time downloads."""
    table = Table.read(options.data, *TABLES["full"])
    columns = {"prompt": "text", "completion": "category"}
    rows = table.train.sample(1000, random_state=0)
    recipe = ftmagic.Recipe(data=rows, columns=columns, output=options.output)
    began, run = time.monotonic(), ftmagic.train(recipe, "first", background=True)
    while run.status == "running" and not run.candidates.get("score", pd.Series()).notna().any():
        time.sleep(0.2)
    first = time.monotonic() - began
    run.wait()
    print(f"First score after {first:.0f} s, and the end after {time.monotonic() - began:.0f} s.")


def speed(options: argparse.Namespace) -> None:
    """MiniLM on all of BANKING77. Of the `Trainer` only the steps are timed, and of ftmagic all."""
    from sentence_transformers import SentenceTransformer

    table = Table.read(options.data, *TABLES["full"])
    start_table(["What", "Accuracy", "Seconds"])
    score, seconds = by_a_trainer(table, 0, *TRAINER["full"])
    print_row(["Trainer", f"{score:.1f}", f"{seconds:.0f}"])
    frozen, tuned = (
        {"model": f"frozen:{ENGLISH_EMBEDDER}"},
        {"model": ENGLISH_EMBEDDER, "epochs": 2},
    )
    for name, keys in {"frozen": frozen, "2 epochs": tuned}.items():
        began = time.monotonic()
        run = attempted(name, partial(trained, table, options.output, eval_data="none", **keys))
        seconds = time.monotonic() - began
        print_row([f"ftmagic, {name}", f"{score_of(run, table):.1f}", f"{seconds:.0f}"])
    texts, embedder = table.test.text.tolist(), SentenceTransformer(ENGLISH_EMBEDDER, device="cpu")
    calls = {"predict": partial(run.predict, texts), "encode": partial(embedder.encode, texts)}
    rounds = [{name: timed(call) for name, call in calls.items()} for _ in range(4)]
    for name in calls:
        print_row([name, "", f"{mean(each[name] for each in rounds[1:]):.2f}"])
    _exactly(run, table)
    _scaling(run, table, options.output)


def _exactly(run: ftmagic.Run, table: Table) -> None:
    """The same model in fp32, as `encode` computes."""
    exact, rows = load_classifier(run.adapter, is_exact=True), [*map(Example, table.test.text)]
    score = table.score(table.targets([each.text for each in exact.predict(rows)]))
    print_row(["in fp32", f"{score:.1f}", f"{timed(partial(exact.predict, rows)):.2f}"])


def _scaling(run: ftmagic.Run, table: Table, folder: Path) -> None:
    """A file to a file, in a process of its own, whose start is not timed."""
    code = """import sys, time, ftmagic
run = ftmagic.open_run(sys.argv[1])
run.predict(["warm"])
began = time.monotonic()
run.predict(sys.argv[2], to=sys.argv[2] + ".parquet")
print(time.monotonic() - began)"""
    for times in (1, 10):
        rows = pd.concat(table.train[["text"]] + f" {n}" for n in range(times))
        rows.to_csv(path := folder / f"{times}.csv", index=False)
        process = psutil.Popen([sys.executable, "-c", code, run.path, path], stdout=subprocess.PIPE)
        peak = 0
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        seconds = float(process.stdout.read().split()[-1])
        print_row([f"{len(rows):,} rows, in {peak / 2**20:,.0f} MiB", "", f"{seconds:.1f}"])


def main() -> None:
    parts = {each.__name__: each for each in (scores, first_score, speed)}
    contestants = ["auto", "rungs", "trainer", "setfit"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with `banking77` and `tasks`")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=[*TABLES])
    parser.add_argument("--contestants", nargs="+", choices=contestants, default=contestants)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as output:
            options.output = Path(output)
            parts[name](options)


if __name__ == "__main__":
    main()
