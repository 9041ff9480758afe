import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient.exceptions import CellExecutionError

from tests.support.kernels import execute, launcher_variables, shown
from tests.support.tiny import colour_rows

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"
HEAVY = "import sys; print(sorted({'torch', 'transformers', 'trl'} & sys.modules.keys()))"


@pytest.fixture
def cell(tiny_model):
    return f"%%finetune\nmodel: {tiny_model}\ndata: $rows\nmax_steps: 3\n"


@pytest.fixture
def tiny_stands_in(hub, tiny_model):
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)


def test_the_kernel_trains_without_torch_and_is_left_as_found(cell):
    notebook = execute(
        [
            "import os, sys\nbefore = dict(os.environ), set(sys.modules)",
            "%load_ext ftmagic\n%reload_ext ftmagic\nprint(*set(sys.modules) - before[1])",
            f"rows = {colour_rows()}",
            cell,
            HEAVY,
            "print(dict(os.environ) == before[0], run.status)",
        ]
    )
    _, loading, _, training, heavy, after = notebook.cells
    loaded = {name.partition(".")[0] for name in shown(loading).split()}
    assert loaded - sys.stdlib_module_names - {"IPython"} == {"ftmagic"}
    assert [output.output_type for output in training.outputs] == ["display_data"] * 2
    assert ">Ready<" in shown(training, "text/html")
    assert "FINISHED" in shown(training)
    assert (shown(heavy), shown(after)) == ("[]\n", "True finished\n")


def test_an_expected_failure_stops_run_all_without_a_traceback(cell):
    cells = ["%load_ext ftmagic\nrows = [{'a': 1}]", cell, "open('reached', 'w')"]
    with pytest.raises(CellExecutionError, match="not clear what to learn") as caught:
        execute(cells)
    assert "Traceback" not in str(caught.value)
    assert not Path("reached").exists()


@pytest.mark.full_stack
def test_it_trains_on_a_simulated_databricks_host(cell, monkeypatch):
    stray = launcher_variables(world_size=1)
    host = {"DATABRICKS_RUNTIME_VERSION": "17.3", "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    for name, value in (host | stray).items():
        monkeypatch.setenv(name, value)
    notebook = execute(
        [
            f"import mlflow\nmlflow.autolog()\nrows = {colour_rows()}",
            "from transformers import Trainer\nprint(hasattr(Trainer.train, '__wrapped__'))",
            "%load_ext ftmagic",
            cell + "output: kept",
            "seen = run.report.to_dict()['observed']\n"
            "print(run.status, seen['wrapper'], seen['trackers'], len(mlflow.search_runs()))",
        ]
    )
    _, patched, _, training, after = notebook.cells
    assert shown(patched).endswith("True\n")  # which is what a trainer in the kernel would meet
    for kind in ("text/plain", "text/html"):
        for words in ("Databricks 17.3", "MLflow autologging away", *stray):
            assert words in shown(training, kind)
    assert shown(after).endswith("finished None [] 1\n")


@pytest.mark.usefixtures("tiny_stands_in")
def test_the_quickstart_under_nbclient():
    notebook = execute(nbformat.read(QUICKSTART, as_version=4))
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert "FINISHED" in "".join(map(shown, code))
    printed = [out.text for cell in code for out in cell.outputs if out.output_type == "stream"]
    assert [text for text in printed if "Support for Transformers" not in text] == []  # PEFT's


@pytest.mark.full_stack
@pytest.mark.usefixtures("tiny_stands_in")
def test_the_quickstart_under_nbval():
    Path("quickstart.ipynb").write_bytes(QUICKSTART.read_bytes())
    options = ["--nbval-lax", "--nbval-current-env", "--nbval-cell-timeout=240", "quickstart.ipynb"]
    result = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True)
    assert result.returncode == 0, result.stdout.decode()
    assert list(Path().glob("ftmagic-runs/router/*/adapter/adapter_config.json"))
