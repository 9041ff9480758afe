"""ftmagic against TRL and plain `Trainer`, each tuned by a sweep. It prints Markdown.

Every measurement is a process of its own. Contestants take turns, and medians are reported.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from tables import print_table
from workloads import MODEL, ROWS_PER_STEP, SAME_WORK, SAMPLES, skip_without

from ftmagic.models.device import DTYPES, find_device
from ftmagic.preflight.planning.precision import best_precision

Spec = dict[str, Any]

DEVICE = find_device()
PRECISION = best_precision(DEVICE)[0]
# With one to warm up. Short steps are noisy, so more of them are timed.
SWEPT_STEPS = {"long": 2, "short": 4, "pairs": 2}
KEEPING_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Bench:
    def __init__(self, options: argparse.Namespace, workload: str) -> None:
        self.options, self.workload = options, workload

    def measure(self, spec: Spec, rows: int) -> dict[str, Any]:
        """A setting that fails, as by running out of memory, has no speed."""
        spec = dict(spec)
        allocator = KEEPING_FREED_MEMORY if spec.pop("keeps_freed_memory", False) else {}
        spec |= {"workload": self.workload, "rows": rows, "model": self.options.model}
        spec |= {"samples": str(self.options.samples)}
        command = [sys.executable, Path(__file__).with_name("contestants.py"), json.dumps(spec)]
        environ = os.environ | allocator | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, env=environ, capture_output=True, text=True)
        if done.returncode:
            print(spec, "failed:", done.stderr[-400:], file=sys.stderr)
            return {"rate": 0, "bytes": 0, "losses": []}
        result = json.loads(done.stdout.splitlines()[-1])
        result["rate"] = result["tokens"] / result["seconds"]
        print(spec, result, file=sys.stderr)
        return result

    def tune(self, library: str, **fixed: Any) -> Spec:
        """One setting at a time, keeping whichever value is the fastest."""
        best = {"library": library, "precision": PRECISION, "rows_at_once": 1} | fixed
        best |= {"gradient_checkpointing": False}
        rows = SWEPT_STEPS[self.workload] * ROWS_PER_STEP
        rate = found = self.measure(best, rows)["rate"]
        tried = [f"start {rate:.0f}"]
        for change in _changes(library, self.workload):
            ((name, value),) = change.items()
            if change == {"rows_at_once": 8} and found < 0.7 * rate:
                continue  # 4 was far slower already
            found = self.measure(best | change, rows)["rate"]
            tried.append(f"`{name}={value}` {found:.0f}{' (kept)' * (found > rate)}")
            if found > rate:
                best, rate = best | change, found
        print(f"Sweep of {library}, {self.workload} rows, in tokens a second: {', '.join(tried)}\n")
        return best

    def race(self, specs: dict[str, Spec], rows: int) -> dict[str, dict[str, Any]]:
        runs = [
            {name: self.measure(spec, rows) for name, spec in specs.items()}
            for _ in range(self.options.repeats)
        ]
        return {
            name: runs[0][name]
            | {k: median(run[name][k] for run in runs) for k in ("rate", "bytes")}
            for name in specs
        }

    def compare(self, matrix_rate: float) -> None:
        tuned = {"Tuned TRL": self.tune("trl")}
        if self.workload != "pairs":
            tuned["Tuned `Trainer`"] = self.tune("trainer")
        if DEVICE.kind == "cuda" and find_spec("liger_kernel"):
            tuned["Tuned TRL with Liger"] = self.tune("trl", use_liger_kernel=True)
        # Where bf16 is emulated, TRL's default takes hours.
        usual = self.measure({"library": "trl", "precision": PRECISION}, self.options.rows)
        results = {"TRL's defaults": usual} | self.race(tuned | {"ftmagic": {}}, self.options.rows)
        fastest, work = max(results[name]["rate"] for name in tuned), _flops(self.options.model)
        print_table(
            [f"{self.workload.title()} rows", "Tokens/s", "Ratio", "Peak MiB", "Of matrix rate"],
            [
                [
                    name,
                    f"{each['rate']:.0f}",
                    f"{each['rate'] / fastest:.2f}",
                    f"{each['bytes'] / 2**20:,.0f}",
                    f"{each['rate'] * work / matrix_rate:.0%}",
                ]
                for name, each in results.items()
            ],
        )
        own = results.pop("ftmagic")["losses"]
        for name, each in results.items():
            if gaps := [abs(a - b) for a, b in zip(each["losses"], own, strict=False)]:
                print(f"{name}: losses within {max(gaps):.1g} of ftmagic's.\n")
                assert gaps[0] < SAME_WORK * own[0]


def _changes(library: str, workload: str) -> Iterator[Spec]:
    if DEVICE.kind == "cpu":
        yield {"keeps_freed_memory": True}
    yield from ({"rows_at_once": rows} for rows in (2, 4, 8))
    if PRECISION == "bf16":
        yield {"autocast": False}
    if PRECISION != "fp32":
        yield {"precision": "fp32"}
    if library == "trl" and workload != "pairs":
        yield {"padding_free": True}


def _flops(name: str) -> int:
    """For a token: the frozen linear layers, forward and back, without attention or the head."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        body = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).base_model
    return 4 * sum(m.weight.numel() for m in body.modules() if isinstance(m, torch.nn.Linear))


def _matrix_rate() -> float:
    side = 8192 if DEVICE.kind == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=DTYPES[PRECISION], device=DEVICE.torch_name)

    def once() -> float:
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        return 2 * side**3 / (time.perf_counter() - started)

    return max(once() for _ in range(20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", default=["long", "short", "pairs"])
    parser.add_argument("--rows", type=int, default=64 + ROWS_PER_STEP)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=Path, default=SAMPLES)
    options = parser.parse_args()
    skip_without(options.samples)
    rate = _matrix_rate()
    print(f"On {DEVICE.name}, {PRECISION} matrices multiply at {rate / 1e9:,.0f} GFLOP/s.\n")
    for workload in options.workloads:
        Bench(options, workload).compare(rate)


if __name__ == "__main__":
    main()
