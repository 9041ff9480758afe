"""Runs of release 0.2 that drew warnings of what is now refused, left out or taken over.

The files in `release_0_2_warned` are never made anew, or edited.
"""

import json
import platform
import shutil
from pathlib import Path

import pytest

import ftmagic
from ftmagic.runs import migration
from tests.records import test_format_1
from tests.support.reports import complaints
from tests.support.runs import model_of, state_of

STORED = Path(__file__).with_name("release_0_2_warned")
LOSSES = json.loads((STORED / "expected.json").read_text())

# An older transformers need not read what a newer one saved.
pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.full_stack]


@pytest.fixture(autouse=True)
def copied(isolated, hub):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    base, commit = test_format_1.STORED / "base", test_format_1.EXPECTED["commit"]
    hub.add("example/format-1", base, commit=commit)


def cell(name, *edit):
    text = Path(f"{name}.yaml").read_text()
    return ftmagic.train(ftmagic.Recipe.from_yaml(text.replace(*edit) if edit else text), name)


@pytest.mark.parametrize("name", ["warned", "stage"])
def test_it_is_found_and_resumes_as_it_began(name):
    (folder,), run = Path("runs", name).iterdir(), cell(name)
    assert (run.path, state_of(run).began_after) == (folder.absolute(), 3)
    assert run.history.loss.tolist() == pytest.approx(LOSSES[name], abs=1e-3)
    assert cell(name).path == run.path
    assert name == "stage" or run.history.dropna(subset="eval_loss").step.tolist() == [2, 4, 6]


def test_in_use_it_gets_the_system_prompt_that_its_rows_shared():
    tuned = model_of(ftmagic.open_run("runs/warned"))
    assert "Name the colour." in tuned.tokenizer.decode(tuned.encode("sky?", None).ids)


def test_a_cell_that_evaluates_otherwise_is_another_run():
    with pytest.raises(ftmagic.RecipeError, match="for a comment"):  # as any new run is
        cell("warned", "eval_steps: 2", "eval_steps: 3")


def test_under_another_python_it_is_found_and_then_known_by_its_source(monkeypatch):
    by_bytecode = migration._by_bytecode
    monkeypatch.setattr(platform, "python_version_tuple", lambda: ("3", "99", "0"))
    monkeypatch.setattr(
        migration, "_by_bytecode", lambda part: "other" if callable(part) else by_bytecode(part)
    )
    judge = Path("judge.py").read_text()

    def is_found_after(*edit):
        Path("judge.py").write_text(judge.replace(*edit))
        try:
            return cell("warned")
        except ftmagic.RecipeError:  # which refuses a new run of this cell
            return None

    assert not is_found_after("MOST = 5", "MOST = 50")
    run = is_found_after("", "")
    assert (state_of(run).began_after, "reward-values-changed" in complaints(run.report)) == (
        3,
        True,
    )
    assert cell("warned").path == run.path
    assert not is_found_after("<= MOST", "> MOST")
