"""ftmagic against TRL and plain `Trainer`, each tuned by a sweep. It prints Markdown.

Every measurement is a process of its own. Contestants take turns, and medians are reported.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import torch
from contestants import measure_apart
from tables import print_table
from workloads import MODEL, ROWS_PER_STEP, SAME_WORK, SAMPLES, conversations, skip_without

from ftmagic.host.variables import KEEPING_FREED_MEMORY
from ftmagic.models.device import DTYPES, find_device
from ftmagic.models.libraries import linear
from ftmagic.preflight.planning.precision import best_precision

Spec = dict[str, Any]

DEVICE = find_device()
SUPERVISED = ("long", "short")
# With one to warm up. Short steps are noisy, so more of them are timed.
SWEPT_STEPS = {"long": 2, "short": 4, "pairs": 2, "groups": 2}


class Bench:
    def __init__(self, options: argparse.Namespace, workload: str) -> None:
        self.options, self.workload = options, workload

    def measure(self, spec: Spec, rows: int) -> dict[str, Any]:
        """A setting that fails, as by running out of memory, has no speed."""
        spec = dict(spec)
        allocator = KEEPING_FREED_MEMORY if spec.pop("keeps_freed_memory", False) else {}
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump(conversations(self.workload, self.options.samples, rows), file)
            file.flush()
            result = measure_apart(
                spec | {"rows": file.name, "model": self.options.model}, allocator
            )
        return result or {"rate": 0, "bytes": 0, "losses": [], "grad_norms": []}

    def tune(self, library: str, **fixed: Any) -> Spec:
        """One setting at a time, keeping whichever value is the fastest."""
        best = {"library": library, "precision": self.options.precision, "rows_at_once": 1} | fixed
        best |= {"gradient_checkpointing": False}
        if self.options.tuned is not None:
            return best | self.options.tuned.get(library, self.options.tuned)
        rows = SWEPT_STEPS[self.workload] * ROWS_PER_STEP
        rate = found = self.measure(best, rows)["rate"]
        tried = [f"start {rate:.0f}"]
        for change in _changes(library, self.workload, self.options.precision):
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
        if self.workload in SUPERVISED:
            tuned["Tuned `Trainer`"] = self.tune("trainer")
        if DEVICE.kind == "cuda" and find_spec("liger_kernel"):
            tuned["Tuned TRL with Liger"] = self.tune("trl", use_liger_kernel=True)
        # Where bf16 is emulated, TRL's default takes hours.
        alike, results = {"precision": self.options.precision}, {}
        if self.options.tuned is None:
            results["TRL's defaults"] = self.measure({"library": "trl"} | alike, self.options.rows)
        # Its worker sets this itself, but to be dictated to it works in the measuring process.
        own = alike | {"keeps_freed_memory": self.workload == "groups"}
        results |= self.race(tuned | {"ftmagic": own}, self.options.rows)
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
        own = results.pop("ftmagic")
        for name, each in results.items():
            if gaps := [abs(a - b) for a, b in zip(each["losses"], own["losses"], strict=False)]:
                norms = zip(each["grad_norms"], own["grad_norms"], strict=True)
                print(f"{name}: losses within {max(gaps):.1g} of ftmagic's, and gradient norms")
                print(f"within {max(abs(a / b - 1) for a, b in norms):.1%}.\n")
                assert gaps[0] < SAME_WORK * abs(own["losses"][0])


def _changes(library: str, workload: str, precision: str) -> Iterator[Spec]:
    if DEVICE.kind == "cpu":
        yield {"keeps_freed_memory": True}
    yield from ({"rows_at_once": rows} for rows in (2, 4, 8))
    if precision == "bf16":
        yield {"autocast": False}
    if precision != "fp32":
        yield {"precision": "fp32"}
    if library == "trl" and workload in SUPERVISED:
        yield {"padding_free": True}


def _flops(name: str) -> int:
    """For a token: the frozen linear layers, forward and back, without attention or the head."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        body = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).base_model
    return 4 * sum(m.weight.numel() for m in body.modules() if isinstance(m, torch.nn.Linear))


def _matrix_rate(precision: str) -> float:
    side = 8192 if DEVICE.kind == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=DTYPES[precision], device=DEVICE.torch_name)

    def once() -> float:
        started = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        return 2 * side**3 / (time.perf_counter() - started)

    return max(once() for _ in range(20))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SWEPT_STEPS, default=[*SWEPT_STEPS])
    parser.add_argument("--precision", choices=DTYPES, default=best_precision(DEVICE)[0])
    parser.add_argument("--tuned", type=json.loads, help="what a sweep kept, or that by library")
    parser.add_argument("--rows", type=int, default=64 + ROWS_PER_STEP)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=Path, default=SAMPLES)
    options = parser.parse_args()
    skip_without(options.samples)
    rate = _matrix_rate(precision := options.precision)
    print(f"On {DEVICE.name}, {precision} matrices multiply at {rate / 1e9:,.0f} GFLOP/s.\n")
    for workload in options.workloads:
        Bench(options, workload).compare(rate)


if __name__ == "__main__":
    main()
