"""Every part of the GPU report, at tiny shapes on a CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPORT = Path(__file__).parents[1] / "benchmarks/gpu_report.py"
# What an offline CUDA host has no wheels of.
ABSENT = (
    "deltalake ipykernel jsonschema jupyter_client kernels mlflow nbclient nbformat playwright "
    "polars pyspark"
)
HIDING = f"""
import sys
from importlib.machinery import PathFinder
def find(finder, name, *rest, usual=PathFinder.find_spec):
    return None if name in {ABSENT.split()} else usual(name, *rest)
PathFinder.find_spec = classmethod(find)
"""


def report(options, before=""):
    """`before` is run first in each of the report's processes."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(HIDING + before)
    environ = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    command = [sys.executable, REPORT, "--shapes", "tiny", *options.split()]
    return subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True)


def first_cells(lines):
    return [
        line.split(" | ")[0].removeprefix("| ") for line in lines if re.match(r"\| [a-z]", line)
    ]


def test_it_writes_a_row_for_each_measurement_with_only_an_offline_hosts_packages():
    with report("--workloads shared pairs groups --steps 2") as process:
        printed = process.stdout.read()
    assert (process.returncode, printed) == (0, Path("gpu-report.md").read_text()), printed
    cells = [each.partition(",")[0] for each in first_cells(printed.splitlines())]
    assert cells == [
        *("tiny", "train", "score", "predict", "export", "all"),
        *("tiny", "shared", "shared", "pairs", "groups"),
        *("tiny", "shared", "shared", "pairs", "pairs", "groups", "groups"),
    ]
    assert re.search(r"=+ \d+ skipped", printed)


def test_it_goes_on_after_a_failure_and_prints_as_it_goes():
    breaking = """
import os
if "--only path" in " ".join(sys.orig_argv):
    os._exit(3)  # as a CUDA error may end a process
if "--only memory" in " ".join(sys.orig_argv):
    from ftmagic import Recipe
    usual = Recipe.__init__
    Recipe.__init__ = lambda it, **keys: 1 / 0 if keys["batch_size"] == 32 else usual(it, **keys)
"""
    with report("--parts path memory --workloads shared", breaking) as process:
        assert any("exit code 3" in line for line in process.stdout)
        assert process.poll() is None
        rest = process.stdout.read()
    failed, measured = (line for line in rest.splitlines() if line.startswith("| shared"))
    assert ("ZeroDivisionError" in failed, "failed" in measured) == (True, False)
    assert process.returncode == 1
