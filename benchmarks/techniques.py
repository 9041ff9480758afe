"""What each technique of the fast path is worth: one step, with that technique taken away."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from in_process import work_here
from tables import print_table
from workloads import MODEL, ROWS_PER_STEP, SAMPLES, conversations, recipe_keys, skip_without

import ftmagic
from ftmagic.engine.fastpath import attention
from ftmagic.engine.probes import PeakMemory, ProfiledPeak
from ftmagic.preflight.planning.techniques import with_dependents
from ftmagic.records.costs import TECHNIQUES
from ftmagic.runs.worker import flow

REPEATS = 5
NOT_HERE = ("fused_norms", "fused_swiglu", "varlen_attention", "image_features")
WAYS = (
    {"nothing": ""}
    | {words: each for each, words in TECHNIQUES.items() if each not in NOT_HERE}
    | {"tiles": "tiles"}
)


def one_step(trainer: Any, plan: Any, without: str) -> float:
    gone = with_dependents({without: ""})
    kept = [each for each in plan.techniques if each not in gone]
    trainer.follow(plan.model_copy(update={"techniques": kept}))
    update = {"rows": [trainer.train_dataset[row] for row in range(ROWS_PER_STEP)]}
    attend = attention.attend_by_kernel if without == "tiles" else attention.attend_in_tiles
    with mock.patch.object(attention, "attend_in_tiles", attend):
        started = time.monotonic()
        trainer.training_step(trainer.model, update)
        return time.monotonic() - started


def peak_of(trainer: Any, plan: Any, without: str) -> int:
    device = trainer.args.device
    with ProfiledPeak(trainer.model) if device.type == "cpu" else PeakMemory(device) as peak:
        one_step(trainer, plan, without)
    return peak.bytes


def take_each_away(workload: str, samples: Path) -> None:
    loaded = []
    keys = recipe_keys(conversations(workload, samples, ROWS_PER_STEP), MODEL)
    with (
        mock.patch.object(
            flow, "verify_plan", lambda job, planner, trainer, *_: loaded.append(trainer)
        ),
        contextlib.redirect_stdout(sys.stderr),
    ):
        ftmagic.check(ftmagic.Recipe(**keys))
    trainer, plan = loaded[0], loaded[0].plan
    one_step(trainer, plan, "")
    peaks = {name: peak_of(trainer, plan, way) for name, way in WAYS.items()}
    runs = [{n: one_step(trainer, plan, way) for n, way in WAYS.items()} for _ in range(REPEATS)]
    print_table(
        [f"{workload.title()} rows, without", "Time", "Tensor memory"],
        [
            [
                name,
                f"{median(run[name] / run['nothing'] for run in runs) - 1:+.0%}",
                f"{peaks[name] / peaks['nothing'] - 1:+.0%}",
            ]
            for name in list(WAYS)[1:]
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, default=SAMPLES)
    skip_without(samples := parser.parse_args().samples)
    work_here()
    for name in ("long", "short"):
        take_each_away(name, samples)
