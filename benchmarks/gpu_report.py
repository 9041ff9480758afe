"""Run the GPU tests, time ftmagic beside tuned TRL, and compare predicted with allocated memory.

It is offline, and writes one Markdown file. Without a GPU, `--shapes tiny` goes through it all.
"""

import argparse
import contextlib
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from contestants import Result, measure_apart, run_baseline, run_ftmagic
from flash import FLASH
from in_process import work_here
from synthetic import LONGEST, SHAPES, WORKLOADS, rows_of, save_model
from tables import print_table
from workloads import ROWS_PER_STEP, SAME_WORK, Conversation

from ftmagic.models.device import DTYPES, find_device
from ftmagic.preflight.planning.precision import best_precision

DEVICE = find_device()
PRECISION = best_precision(DEVICE)[0]
HAS_FLASH = bool(DEVICE.capability) and DEVICE.capability >= (8, 0)
MIXES: list[tuple[str, dict[str, Any]]] = [
    ("long", {"checkpointing": "on"}),
    ("long", {"checkpointing": "offload"}),
    ("long", {"fast_path": "off"}),
    ("long", {"precision": "fp16"}),
    ("long", {"memory_limit": "14GiB"}),
    ("shared", {"batch_size": 32}),
    ("shared", {"checkpointing": "on"}),
    ("short", {"precision": "fp32"}),
    ("pairs", {"checkpointing": "on"}),
    ("groups", {"checkpointing": "on"}),
]


class Bench:
    def __init__(self, shape: str, scratch: Path, steps: int) -> None:
        self.shape, self.scratch, self.steps = shape, scratch, steps
        self.model = save_model(shape, scratch, DTYPES[PRECISION], in_nf4=True)

    def rows(self, workload: str, count: int) -> list[Conversation]:
        return rows_of(workload, count, shortened=20 if self.shape == "tiny" else 1)

    def unsloth(self, workload: str, settings: dict[str, Any]) -> Result | None:
        """In a process of its own, since it must be imported first. It picks its own attention."""
        rows = self.scratch / "rows.json"
        rows.write_text(json.dumps(self.rows(workload, self.steps * ROWS_PER_STEP)))
        spec = {name: settings[name] for name in settings.keys() - {"attention", "padding_free"}}
        spec |= {"library": "unsloth", "precision": PRECISION, "max_length": LONGEST}
        gc.collect()
        torch.cuda.empty_cache()
        quiet = {"UNSLOTH_DISABLE_STATISTICS": "1"}
        return measure_apart(spec | {"rows": str(rows), "model": self.model}, quiet)

    def measure(self, run: Any, workload: str, steps: int, **settings: Any) -> Result | None:
        """None where memory runs out."""
        rows = self.rows(workload, steps * settings.get("batch_size", ROWS_PER_STEP))
        gc.collect()
        if DEVICE.kind == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_per_process_memory_fraction(1.0)
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as output,
            contextlib.redirect_stdout(sys.stderr),
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            result = run(rows, self.model, output, max_length=LONGEST, **settings)
            result["rate"] = result["tokens"] / result["seconds"]
            print("Measured", self.shape, workload, settings, result, flush=True)
            return result
        return None

    def trl(self, workload: str, **settings: Any) -> Result:
        """With as many rows at a time as fit, and gradient checkpointing only if none do."""
        ways = [{"rows_at_once": rows, "gradient_checkpointing": False} for rows in (8, 4, 2, 1)]
        ways += [{"rows_at_once": rows} for rows in (8, 2, 1)]
        for way in ways:
            tried = {"library": "trl", "precision": PRECISION} | way | settings
            if result := self.measure(run_baseline, workload, self.steps, **tried):
                return result | {"settings": way | settings}
        raise MemoryError(f"{self.shape} does not fit on {DEVICE.name}.")

    def speed(self, workloads: list[str]) -> None:
        own = {each: self.measure(run_ftmagic, each, self.steps) for each in workloads}
        tuned = {each: self.trl(each, **_without_padding(each)) for each in workloads}
        baselines = {"Tuned TRL": tuned}
        if DEVICE.kind == "cuda" and find_spec("liger_kernel"):  # last, as it patches for good
            baselines["With Liger"] = {
                each: self.trl(each, **tuned[each]["settings"], use_liger_kernel=True)
                for each in workloads
            }
        if DEVICE.kind == "cuda" and find_spec("unsloth"):
            baselines["Unsloth"] = {
                each: each != "groups" and self.unsloth(each, tuned[each]["settings"])
                for each in workloads
            }
        table = []
        for workload, ours in own.items():
            assert ours, f"ftmagic ran out of memory on {workload} rows"
            row = [workload, f"{ours['rate']:,.0f}", _gib(ours["bytes"]), _error(ours)]
            for theirs in (each[workload] for each in baselines.values()):
                if not theirs:
                    row += ["not measured", "", ""]
                    continue
                assert abs(theirs["losses"][0] / ours["losses"][0] - 1) < SAME_WORK
                rate, ratio = theirs["rate"], ours["rate"] / theirs["rate"]
                row += [f"{rate:,.0f}", _gib(theirs["bytes"]), f"{ratio:.2f}"]
            table.append(row)
        head = [self.shape, "ftmagic, tokens/s", "GiB", "Prediction"]
        print_table(head + [each for name in baselines for each in (name, "GiB", "Ratio")], table)

    def memory(self, workloads: list[str]) -> None:
        table = []
        for workload, keys in (each for each in MIXES if each[0] in workloads):
            if keys.get("precision") == "fp16" and DEVICE.kind != "cuda":
                continue
            result = self.measure(run_ftmagic, workload, 2, **keys)
            assert result, f"ftmagic ran out of memory with {keys}"
            setting = ", ".join(f"`{key}: {value}`" for key, value in keys.items())
            figures = _gib(result["predicted"]), _gib(result["bytes"]), _error(result)
            table.append([workload, setting, *figures])
        print_table([self.shape, "Setting", "Predicted GiB", "Allocated GiB", "Error"], table)


def _without_padding(workload: str) -> dict[str, Any]:
    """TRL's DPO and GRPO have no such option."""
    is_possible = HAS_FLASH and workload not in ("pairs", "groups")
    return {"padding_free": True, "attention": FLASH} if is_possible else {}


def _gib(count: int) -> str:
    return f"{count / 2**30:.1f}"


def _error(result: Result) -> str:
    """On a CPU the peak is that of the whole process, which is not what is predicted."""
    return f"{result['predicted'] / result['bytes'] - 1:+.1%}" if DEVICE.kind == "cuda" else ""


def _files_with_gpu_tests() -> list[Path]:
    """The others may need a browser's or Spark's packages to be collected."""
    files = sorted((Path(__file__).parents[1] / "tests").rglob("test_*.py"))
    return [each for each in files if "mark.gpu" in each.read_text(encoding="utf-8")]


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "--gpu", "-m", "gpu", "-q", "--tb=short"]
    command += [*map(str, _files_with_gpu_tests())]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    print(f"```text\n{done.stdout[-6000:]}```\n")
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["tests", "speed", "memory"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[*SHAPES][:2])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--steps", type=int, default=7, help="the first of them is not timed")
    parser.add_argument("--to", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    work_here()
    with (
        options.to.open("w", buffering=1) as report,
        contextlib.redirect_stdout(report),
        tempfile.TemporaryDirectory() as scratch,
    ):
        names = ("torch", "transformers", "trl", "peft", "bitsandbytes")
        stack = ", ".join(f"{name} {version(name)}" for name in names)
        print(f"# ftmagic on {DEVICE.name}\n\nIn {PRECISION}, with {stack}.\n")
        passed = "tests" not in options.parts or run_tests()
        # Memory comes first, because Liger changes how a family of models computes from then on.
        for part in (each for each in ("memory", "speed") if each in options.parts):
            for shape in options.shapes:
                started = time.monotonic()
                getattr(Bench(shape, Path(scratch), options.steps), part)(options.workloads)
                print(f"That took {(time.monotonic() - started) / 60:.1f} minutes.\n")
    print(options.to.read_text())
    sys.exit(not passed)


if __name__ == "__main__":
    main()
