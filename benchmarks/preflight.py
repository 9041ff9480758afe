"""What knowing beforehand costs: the plan of a 7B model, and the trial step."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from workloads import MODEL, SAMPLES, conversations, recipe_keys, skip_without

REPEATS = 3


def plan_seven_billion(samples: Path, folder: Path) -> None:
    """Mistral-7B's config is transformers' default. The weights' file is never opened."""
    from transformers import AutoConfig, AutoTokenizer

    AutoConfig.for_model("mistral", vocab_size=49_152).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    rows, recipe = folder / "rows.json", folder / "recipe.yaml"
    rows.write_text(json.dumps([{"messages": r} for r in conversations("long", samples, 256)]))
    recipe.write_text(json.dumps({"model": str(folder), "data": str(rows)}))
    command = [sys.executable, "-m", "ftmagic", "plan", recipe, "--gpu", "T4", "--json"]
    seconds = []
    for _ in range(REPEATS):
        started = time.monotonic()
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        seconds.append(time.monotonic() - started)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    billions = report["model"]["parameters"] / 1e9
    print(f"A plan for {billions:.1f}B parameters: {median(seconds):.1f} s, {peak:.2f} GiB.")


def time_the_trial(workload: str, samples: Path) -> None:
    from in_process import work_here

    import ftmagic
    from ftmagic.runs.worker import flow, verify

    work_here()
    ratios = []

    def timed(job: Any, planner: Any, trainer: Any, *others: Any) -> None:
        started = time.monotonic()
        with mock.patch.object(verify, "run_trial", wraps=verify.run_trial) as trial:
            verify.verify_plan(job, planner, trainer, *others)
        seconds, heaviest = time.monotonic() - started, trial.call_args.args[1]["rows"]
        trainer.use(())
        ratios.append(seconds / min(_stock_pass(trainer, heaviest) for _ in range(2)))

    asked = ftmagic.Recipe(**recipe_keys(conversations(workload, samples, 72), MODEL))
    with mock.patch.object(flow, "verify_plan", timed):
        for _ in range(REPEATS):
            ftmagic.check(asked)
    print(f"The trial on {workload} rows: {median(ratios):.1f} stock passes.")


def _stock_pass(trainer: Any, rows: Any) -> float:
    started = time.monotonic()
    trainer.log_probs(trainer.collate((rows, 0))).sum().backward()
    return time.monotonic() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=Path, default=SAMPLES)
    skip_without(samples := parser.parse_args().samples)
    with tempfile.TemporaryDirectory() as scratch:
        plan_seven_billion(samples, Path(scratch))
    for name in ("long", "short"):
        time_the_trial(name, samples)
