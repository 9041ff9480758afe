"""Runs that release 0.2 stored. The files in `release_0_2` are never made anew, or edited."""

import json
import shutil
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import ftmagic
from ftmagic.records.files import files_under
from ftmagic.records.folder import RunFolder
from ftmagic.runs.history import History
from tests.records import test_format_1
from tests.support.runs import calibrated, state_of

STORED = Path(__file__).with_name("release_0_2")
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def copied(isolated, hub):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    base, commit = test_format_1.STORED / "base", test_format_1.EXPECTED["commit"]
    hub.add("example/format-1", base, commit=commit)
    hub.add("example/seeing", STORED / "seeing", commit="2" * 40)


def test_a_finished_sweep_opens_whole_and_its_recipe_finds_it():
    (folder,), then = Path("runs/swept").iterdir(), EXPECTED["swept"]
    run = ftmagic.train(ftmagic.Recipe.from_yaml("swept.yaml"), "swept")
    assert (run.path, len([*folder.glob("attempts/*")])) == (folder.absolute(), 1)
    assert run.history.loss.tolist() == then["losses"]
    assert (run.candidates.status.tolist(), run.recipe.learning_rate) == (["dropped", "won"], 0.1)
    assert run.scores.to_dict() | {"summary": ""} == then["scores"] | {"summary": ""}
    confidence = run.predict(["1 2 sky?"]).confidence[0]
    assert confidence == pytest.approx(calibrated(run, then["confidence"]), abs=1e-3)


@pytest.mark.full_stack  # an older transformers need not read what a newer one saved
@pytest.mark.parametrize("name", ["best", "liked", "reader"])
def test_a_stopped_run_is_found_and_resumed(name):
    (folder,), then = Path("runs", name).iterdir(), EXPECTED[name]
    run = ftmagic.train(ftmagic.Recipe.from_yaml(f"{name}.yaml"), name)
    assert (run.path, state_of(run).began_after) == (folder.absolute(), 3)
    assert run.history.learning_rate.tolist() == pytest.approx(then["rates"])
    assert run.history.loss.tolist() == pytest.approx(then["losses"], abs=1e-3)
    assert state_of(run).adapter_step == then["kept"]


@pytest.mark.full_stack
@pytest.mark.parametrize(
    "stored", ["format_1/runs/finished", "format_1/runs/stopped", "runs/swept", "runs/best"]
)
def test_a_run_of_either_release_predicts_and_serves_what_it_scores(stored):
    shutil.copytree(test_format_1.STORED, "format_1")
    (folder,) = Path(stored).iterdir()
    before = {path: path.read_bytes() for path in files_under(folder)}
    run = ftmagic.open_run(folder)
    rows = run.evaluate().rows
    table = pd.DataFrame({run.task.prompt_columns[0]: rows.input})
    predicted = run.predict(table).prediction.tolist()
    assert (run.task.kind, predicted) == ("label", rows.tuned.tolist())
    served = mlflow.pyfunc.load_model(str(run.export("mlflow", Path("served"))))
    assert served.predict(table).prediction.tolist() == predicted
    kept = (path for path in files_under(folder) if path.parent.name != "calibrations")
    assert {path: path.read_bytes() for path in kept} == before


@pytest.mark.parametrize(("loading", "is_flat"), [({}, True), ({"loading": 2}, False)])
def test_the_layout_is_told_from_what_format_1_stored(loading, is_flat):
    folder = RunFolder(next(Path("runs/swept").iterdir()))
    (folder.path / "earlier-runs.json").write_text(json.dumps([{"run": "a/b"} | loading]))
    run = History(folder)
    assert run.earlier_runs()[0].layout.is_flat == is_flat
    assert run.trained.model.layout.mamba_classes
