"""What the defaults score on ten intents of BANKING77, and what sweeping costs."""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

from defaults import MODELS, ROWS, score_alone
from in_process import work_here
from tables import print_table
from tasks import task_named

import ftmagic
from ftmagic.runs.worker.scorer import DecoderScorer


def timed(output: str, **keys: Any) -> tuple[ftmagic.Run, float]:
    """The whole of a cell: loading, the trial steps, training and the closing scores."""
    recipe, began = ftmagic.Recipe(model=MODELS["135M"], output=output, **keys), time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):
        return ftmagic.train(recipe), time.monotonic() - began


@contextlib.contextmanager
def scoring_timed() -> Iterator[list[float]]:
    """The seconds of each time that the main metric is taken while training."""
    seconds, watched = [], DecoderScorer.watched

    def timing(scorer: DecoderScorer) -> dict[str, float]:
        began, scores = time.monotonic(), watched(scorer)
        seconds.append(time.monotonic() - began)
        return scores

    with mock.patch.object(DecoderScorer, "watched", timing):
        yield seconds


def intents(output: str, banking77: Path, seeds: list[int]) -> None:
    keys = {
        "data": str(banking77 / "ten_train.csv"),
        "columns": {"prompt": "text", "completion": "category"},
        "system": (banking77 / "ten_system.txt").read_text().strip(),
    }

    def row(name: str, **more: Any) -> list[str]:
        with scoring_timed() as scoring:
            run, seconds = timed(output, **keys, **more)
        scores = run.evaluate(banking77 / "ten_test.csv", ["accuracy"]).scores.iloc[0]
        cells = [name, *(f"{100 * scores[side]:.0f}" for side in ("tuned", "base", "baseline"))]
        cells.append(f"{sum(scoring) / seconds:.0%}")
        print(*cells, f"{seconds:.0f} s", flush=True)
        return [*cells, f"{seconds:.0f}"]

    rows = [row(f"Seed {seed}", seed=seed) for seed in seeds]
    print_table(["Run", "Tuned", "Base", "Baseline", "Main metric", "Seconds"], rows)
    print(f"A mean of {fmean(float(each[1]) for each in rows):.1f}.\n")


def sweep(output: str, banking77: Path, seeds: list[int]) -> None:
    keys, unseen = task_named("bookings", banking77, ROWS["135M"])
    keys |= {"eval_data": unseen[:24], "seed": seeds[0], "quantization": "none", "metrics": "none"}

    def row(name: str, **more: Any) -> tuple[ftmagic.Run, list[str]]:
        run, seconds = timed(output, **keys, **more)
        score = score_alone(run, "bookings", unseen[24:])
        print(name, f"{score:.1f}", f"{seconds:.0f} s", flush=True)
        return run, [name, f"{score:.1f}", f"{seconds:.0f}"]

    swept, whole = row("Sweep", sweep="auto")
    tried = swept.candidates.set_index("learning_rate")["status"]
    alone = [row(f"{rate:g} ({status})", learning_rate=rate)[1] for rate, status in tried.items()]
    print_table(["Run", "Field accuracy on other rows", "Seconds"], [*alone, whole])
    share = float(whole[-1]) / sum(float(each[-1]) for each in alone)
    print(f"The sweep took {share:.2f} of the time of its candidates' runs.\n")


def main() -> None:
    parts = {"intents": intents, "sweep": sweep}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with train.csv, test.csv, ten_*")
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    work_here()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as output:
            parts[name](output, options.banking77, options.seeds)


if __name__ == "__main__":
    main()
