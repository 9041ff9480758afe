"""The time and the peak memory of scoring many labels on many rows, with the baseline's fit."""

import argparse
import random
import resource
import time
from contextlib import nullcontext

from tables import print_table

import ftmagic
from ftmagic.inference.evaluator import Evaluator
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.serving.predictor import Example, Prediction, Recorded
from ftmagic.tasks.inferring import infer_task

_BASELINE_ROWS = 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=int, default=500)
    parser.add_argument("--rows", type=int, default=100_000)
    options, rng = parser.parse_args(), random.Random(0)
    words = ["".join(rng.choices("abcdefghiklmnoprstu", k=6)) for _ in range(30_000)]

    def example() -> Example:
        label = rng.randrange(options.labels)
        own = rng.choices(words[10 * label : 10 * label + 10], k=2)
        return Example(" ".join([*own, *rng.choices(words, k=10)]), f"label {label}")

    training, rows = ([example() for _ in range(options.rows)] for _ in range(2))
    answers = [(row if rng.random() < 0.8 else rng.choice(rows)).reference for row in rows]
    model, began = Recorded(list(map(Prediction, answers))), time.monotonic()
    task = infer_task(PartialRecipe(), [], training, is_chat=True)
    sides = nullcontext(model), nullcontext(model)
    scores = Evaluator.of(task, rows, model).scores(*sides, training[:_BASELINE_ROWS])
    baseline = ftmagic.Evaluation(scores).scores.baseline.accuracy
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    figures = f"{time.monotonic() - began:.0f}", f"{peak:,.0f}", f"{baseline:.1%}"
    print_table(["Seconds", "Peak MiB", "The baseline's accuracy"], [list(figures)])


if __name__ == "__main__":
    main()
