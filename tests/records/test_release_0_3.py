"""Runs that release 0.3 stored. The files in `release_0_3` are never made anew, or edited."""

import json
import shutil
from pathlib import Path

import pytest

import ftmagic
from ftmagic.labelling.local import FunctionTeacher
from tests.records import test_format_1
from tests.support.runs import state_of

STORED = Path(__file__).with_name("release_0_3")
EXPECTED = json.loads((STORED / "expected.json").read_text())

# An older transformers need not read what a newer one saved.
pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.full_stack]


@pytest.fixture(autouse=True)
def copied(isolated, hub):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    base, commit = test_format_1.STORED / "base", test_format_1.EXPECTED["commit"]
    hub.add("example/format-1", base, commit=commit)
    hub.add("example/encoder", STORED / "encoder", commit="3" * 40)


def found(name):
    (folder,) = Path("runs", name).iterdir()
    run = ftmagic.train(ftmagic.Recipe.from_yaml(f"{name}.yaml"), name)
    assert run.path == folder.absolute()
    return run


@pytest.mark.parametrize("name", ["router", "extractor"])
def test_a_finished_run_is_found_and_answers_as_it_did(name, monkeypatch):
    monkeypatch.setattr(FunctionTeacher, "_ask", lambda *_: pytest.fail("the teacher was asked"))
    run, then = found(name), EXPECTED[name]
    assert len([*run.path.glob("attempts/*")]) == 1
    assert run.scores.to_dict().items() >= then["scores"].items()
    result = run.predict([each["prompt"] for each in then["predictions"]], **then["options"])
    rows = json.loads(result.to_json(orient="records"))
    assert rows == [pytest.approx(each, abs=1e-3) for each in then["predictions"]]


def test_a_stopped_run_is_found_and_resumed():
    run, then = found("tagger"), EXPECTED["tagger"]
    assert (run.task.kind, state_of(run).began_after) == ("tags", then["stopped_after"])
    assert run.history.loss.tolist() == pytest.approx(then["losses"], abs=1e-3)
