"""Every part of the GPU report, at tiny shapes on a CPU."""

import re
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")  # which puts back what the report patches
def test_it_writes_a_row_for_each_measurement(monkeypatch):
    from trl import DPOTrainer

    monkeypatch.setattr(DPOTrainer, "_prepare_dataset", DPOTrainer._prepare_dataset)
    monkeypatch.syspath_prepend(BENCHMARKS)
    options = "--shapes tiny --workloads shared pairs groups --steps 2"
    monkeypatch.setattr(sys, "argv", ["gpu_report.py", *options.split()])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(BENCHMARKS / "gpu_report.py"), run_name="__main__")
    assert not ended.value.code
    rows = [line.split(" | ") for line in Path("gpu-report.md").read_text().splitlines()]
    each = ["| shared", "| pairs", "| groups"]
    assert [row[0] for row in rows if row[0] in each] == ["| shared", *each, *each]
    assert any(re.match(r"\d+ skipped", row[0]) for row in rows)
