"""Whether a threshold's promise holds, what it answers, and what a fallback adds."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from tables import attempted, print_row, start_table

import ftmagic
from ftmagic.api.asking import examples_for
from ftmagic.inference.evaluator import as_scored
from ftmagic.inference.proving import Evidence
from ftmagic.runs.held_model import held_model
from ftmagic.serving.gate import Gate

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.mock_teacher import MockTeacher

COLUMNS = {"prompt": "text", "completion": "category"}
SPLITS, PROVING_ROWS = 200, 1500


def trained(options: argparse.Namespace, name: str, data: object, **keys: object) -> ftmagic.Run:
    keys = {"columns": COLUMNS} | keys
    return ftmagic.train(ftmagic.Recipe(data=data, output=options.output, **keys), name)


def on_banking77(options: argparse.Namespace) -> ftmagic.Run:
    return trained(options, "bank", options.data / "banking77/train.csv")


def table(options: argparse.Namespace, name: str) -> pd.DataFrame:
    path = options.data / name
    return pd.read_json(path, lines=True) if path.suffix == ".jsonl" else pd.read_csv(path)


def over_splits(run: ftmagic.Run, rows: pd.DataFrame, metric: str, target: float) -> list[str]:
    """All rows stand for the population. The other half is a sample of it, with its own noise."""
    task = run.task
    examples = [as_scored(task, each) for each in examples_for(run._watch, rows)]
    with held_model(run._watch).predictor(task) as predictor:
        answers = predictor.predict(examples)

    def evidence(chosen: np.ndarray) -> Evidence:
        pair = ([each[n] for n in chosen] for each in (examples, answers))
        return Evidence(task, metric, *pair, Gate())

    def is_broken(among: Evidence, threshold: float) -> bool:
        wrong = among.trials.are_wrong[among.trials.sureness >= threshold]
        return bool(wrong.sum() > (1 - target) * len(wrong))

    everything, half, results = evidence(np.arange(len(rows))), len(rows) // 2, []
    sureness = np.array(list(map(everything.gate_at(0).sureness, answers)))
    for seed in range(SPLITS):
        draw = np.random.RandomState(seed)
        order, drawn = draw.permutation(len(rows)), draw.randint(len(rows), size=half)
        split, independent = (
            it.threshold_for(count) if (count := it.most_proven(target)) else None
            for it in (evidence(each).trials for each in (order[:half], drawn))
        )
        results.append(
            [
                split is not None,
                np.nan if split is None else (sureness >= split).mean(),
                split is not None and is_broken(everything, split),
                independent is not None and is_broken(everything, independent),
                split is not None and is_broken(evidence(order[half:]), split),
            ]
        )
    return [f"{half:,}", *(f"{100 * n:.1f}" for n in np.nanmean(results, axis=0))]


def splits(options: argparse.Namespace) -> None:
    def top_ups(name: str) -> pd.DataFrame:
        rows = table(options, f"banking77/{name}.csv")
        return rows.assign(category=rows.category.str.contains("top_up|topping_up"))

    def cases() -> list[tuple[str, ftmagic.Run, pd.DataFrame, dict[str, float]]]:
        pairs = {"columns": {"prompt": ["abt", "buy"], "completion": "same"}, "model": "similarity"}
        products = trained(options, "products", options.data / "tasks/products_train.csv", **pairs)
        binary = trained(options, "top_ups", top_ups("ten_shot"), model="tfidf")
        test = table(options, "banking77/test.csv")
        return [
            ("BANKING77", on_banking77(options), test, {"accuracy": 0.98}),
            ("Top-ups", binary, top_ups("test"), {"precision": 0.95, "recall": 0.9}),
            ("Products", products, table(options, "tasks/products_test.csv"), {"recall": 0.8}),
        ]

    broken = ["Broken on all rows", "Broken, drawn with replacement", "Below it on the other half"]
    start_table(["Table", "Promise", "Proving rows", "Proven", "Coverage", *broken])
    for name, run, rows, promises in attempted("splits", cases) or ():
        for promise in promises.items():
            print_row([name, "{}={}".format(*promise), *over_splits(run, rows, *promise)])


def banking77(options: argparse.Namespace) -> None:
    strangers = [
        table(options, f"tasks/{it}") for it in ("weather_slots_train.csv", "emotions_test.jsonl")
    ]

    def measure(seed: int) -> list[str]:
        run, test = on_banking77(options), table(options, "banking77/test.csv")
        proving = test.sample(PROVING_ROWS, random_state=seed)
        sure = run.threshold(0.98, data=proving)
        rest = run.predict(test.drop(proving.index), threshold=sure)
        answered = rest.dropna(subset="prediction")
        shares = [sure.coverage, len(answered) / len(rest)]
        shares.append((answered.prediction == answered.category).mean())
        shares += [
            run.predict(it.text, threshold=sure).prediction.isna().mean() for it in strangers
        ]
        plain = [(run.predict(it.text).confidence < sure.value).mean() for it in strangers]
        return [f"{100 * n:.1f}" for n in (*shares, *plain)]

    away = [f"{it} {how}" for how in ("turned away", "unsure") for it in ("Weather", "Emotions")]
    start_table(["Seed", "Coverage", "On the other rows", "Accuracy there", *away])
    for seed in range(5):
        if cells := attempted(f"seed {seed}", lambda: measure(seed)):  # noqa: B023
            print_row([str(seed), *cells])


def fallback(options: argparse.Namespace) -> None:
    pool, test = (table(options, f"tasks/teacher_{it}.csv").fillna("") for it in ("pool", "test"))
    both = pd.concat([pool, test])
    said = dict(zip(both.text.str.strip(), both.strong_teacher, strict=True))

    def measure(name: str) -> list[str]:
        with MockTeacher(lambda text: said[text.strip()]) as mock:
            if name == "The teacher's labels":
                keys = {"labels": sorted({*pool.category}), "teacher": mock.keys}
                sure = (run := trained(options, "student", pool[["text"]], **keys)).threshold(0.9)
            elif name == "Ten rows a label":
                run = trained(options, "ten", options.data / "banking77/ten_shot.csv")
                sure = run.threshold(0.95, data=pool)
            else:
                sure = (run := on_banking77(options)).threshold(0.98, data=pool)
            rows = run.predict(test[["text"]], threshold=sure, fallback=mock.keys)
        answers = rows.best_guess, test.strong_teacher, rows.prediction
        shares = [(each == test.category).mean() for each in answers]
        return [sure.name, *(f"{100 * n:.1f}" for n in (*shares, rows.reason.isna().mean()))]

    start_table(["Trained on", "Threshold", "Model alone", "Teacher alone", "Both", "Calls saved"])
    for name in ("All of BANKING77", "Ten rows a label", "The teacher's labels"):
        if cells := attempted(name, lambda: measure(name)):  # noqa: B023
            print_row([name, *cells])


def main() -> None:
    parts = {"splits": splits, "banking77": banking77, "fallback": fallback}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with `banking77` and `tasks`")
    parser.add_argument("output", type=Path, help="for the runs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
