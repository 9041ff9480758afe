"""On a GPU: a user's first run, the GPU tests, predicted beside allocated memory, and speed.

It is offline, and prints Markdown as it goes, which it also writes to a file. Each part has a
process of its own, since a CUDA error breaks its process. Without a GPU, `--shapes tiny` goes
through it all.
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
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from contestants import Result, measure_apart, run_baseline, run_ftmagic
from flash import FLASH
from in_process import work_here
from synthetic import LONGEST, SHAPES, WORKLOADS, rows_of, save_model
from tables import FAILED, attempted, print_row, start_table
from users_path import walk
from workloads import ROWS_PER_STEP, SAME_WORK, Conversation

from ftmagic.models.device import DTYPES, find_device
from ftmagic.preflight.planning.precision import best_precision

DEVICE = find_device()
PRECISION = best_precision(DEVICE)[0]
HAS_FLASH = bool(DEVICE.capability) and DEVICE.capability >= (8, 0)
PARTS = ["path", "tests", "memory", "speed"]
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
            contextlib.suppress(torch.OutOfMemoryError),
        ):
            result = run(rows, self.model, output, max_length=LONGEST, **settings)
            result["rate"] = result["tokens"] / result["seconds"]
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

    def ours(self, workload: str, steps: int, **keys: Any) -> Result:
        result = self.measure(run_ftmagic, workload, steps, **keys)
        assert result, "ftmagic ran out of memory"
        return result

    def speed(self, workloads: list[str]) -> None:
        own: dict[str, Result | None] = {}
        tuned: dict[str, Result | None] = {}

        def contest(workload: str, name: str, run: Any, **settings: Any) -> Result | None:
            def measure() -> Result:
                theirs, ours = run(workload, **settings), own.get(workload)
                assert theirs, "it did not run"
                gap = abs(theirs["losses"][0] / ours["losses"][0] - 1) if ours else 0
                assert gap < SAME_WORK, "its first loss is not ftmagic's"
                return theirs

            if result := attempted(f"{workload}, {name}", measure):
                ratio = (
                    f"{ours['rate'] / result['rate']:.2f}" if (ours := own.get(workload)) else ""
                )
                rate = f"{result['rate']:,.0f}"
                print_row([f"{workload}, {name}", rate, _gib(result["bytes"]), ratio])
            return result

        start_table([self.shape, "Tokens/s", "GiB", "ftmagic's speed over it"])
        for each in workloads:
            own[each] = contest(each, "ftmagic", self.ours, steps=self.steps)
            tuned[each] = contest(each, "tuned TRL", self.trl, **_without_padding(each))
        settings = {each: result["settings"] for each, result in tuned.items() if result}
        for each in settings if DEVICE.kind == "cuda" and find_spec("unsloth") else ():
            if each != "groups":
                contest(each, "Unsloth", self.unsloth, settings=settings[each])
        # Liger comes last, because it changes how a family of models computes from then on.
        for each in settings if DEVICE.kind == "cuda" and find_spec("liger_kernel") else ():
            contest(each, "with Liger", self.trl, **settings[each], use_liger_kernel=True)

    def memory(self, workloads: list[str]) -> None:
        start_table([self.shape, "Predicted GiB", "Allocated GiB", "Error"])
        for workload, keys in (each for each in MIXES if each[0] in workloads):
            if keys.get("precision") == "fp16" and DEVICE.kind != "cuda":
                continue
            name = ", ".join([workload, *(f"`{key}: {value}`" for key, value in keys.items())])
            if result := attempted(name, partial(self.ours, workload, 2, **keys)):
                print_row([name, _gib(result["predicted"]), _gib(result["bytes"]), _error(result)])


def _without_padding(workload: str) -> dict[str, Any]:
    """TRL's DPO and GRPO have no such option."""
    is_possible = HAS_FLASH and workload not in ("pairs", "groups")
    return {"padding_free": True, "attention": FLASH} if is_possible else {}


def _gib(count: int) -> str:
    return f"{count / 2**30:.1f}"


def _error(result: Result) -> str:
    """On a CPU the peak is that of the whole process, which is not what is predicted."""
    return f"{result['predicted'] / result['bytes'] - 1:+.1%}" if DEVICE.kind == "cuda" else ""


def tests_command() -> list[str]:
    """Other files of tests may need a browser's or Spark's packages to be collected."""
    files = sorted((Path(__file__).parents[1] / "tests").rglob("test_*.py"))
    marked = [str(each) for each in files if "mark.gpu" in each.read_text(encoding="utf-8")]
    return [sys.executable, "-m", "pytest", "--gpu", "-m", "gpu", "-v", "--tb=short", *marked]


def run_part(part: str, shape: str, options: argparse.Namespace) -> None:
    if part == "path":
        walk(shape, options.scratch)
    else:
        work_here()
        getattr(Bench(shape, options.scratch, options.steps), part)(options.workloads)


def report_lines(options: argparse.Namespace, scratch: str) -> Iterator[str]:
    names = ("torch", "transformers", "trl", "peft", "bitsandbytes")
    stack = ", ".join(f"{name} {version(name)}" for name in names)
    yield f"# ftmagic on {DEVICE.name}\n\nIn {PRECISION}, with {stack}.\n"
    for part in (each for each in PARTS if each in options.parts):
        yield f"\n## {part.capitalize()}\n\n"
        if part == "tests":
            yield from _output_of(tests_command(), fence="```\n")
            continue
        for shape in options.shapes[-1:] if part == "path" else options.shapes:
            own = ["--only", part, shape, "--scratch", scratch]
            yield from _output_of([sys.executable, __file__, *sys.argv[1:], *own])


def _output_of(command: list[str], fence: str = "") -> Iterator[str]:
    started, environ = time.monotonic(), os.environ | {"PYTHONUNBUFFERED": "1"}
    yield fence
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environ) as process:
        yield from process.stdout or ()
    yield fence
    ending = f" It {FAILED}, with exit code {process.returncode}." if process.returncode else ""
    yield f"\nThat took {(time.monotonic() - started) / 60:.1f} minutes.{ending}\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    shapes = {"nargs": "+", "choices": SHAPES, "default": [*SHAPES][:2]}
    parser.add_argument("--shapes", **shapes, help="`path` takes the last of them")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS])
    parser.add_argument("--steps", type=int, default=7, help="the first of them is not timed")
    parser.add_argument("--to", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options, has_failed = parser.parse_args(), False
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    if options.only:
        run_part(*options.only, options)
        return
    with options.to.open("w", buffering=1) as report, tempfile.TemporaryDirectory() as scratch:
        for line in report_lines(options, scratch):
            has_failed |= FAILED in line
            for output in (sys.stdout, report):
                print(line, end="", file=output, flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
