"""Runs that release 0.1 stored. The files in `format_1*` are never made anew, and never edited."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ftmagic
from ftmagic.ui.cli import main
from tests.support.reports import complaints
from tests.support.runs import state_of

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def copied(isolated, hub):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    hub.add("example/format-1", STORED / "base", commit=EXPECTED["commit"])


def test_a_finished_run_opens_whole(capsys):
    (folder,) = Path("runs/finished").iterdir()
    run = ftmagic.open_run(folder)
    assert (run.status, run.report.ok, run.history.loss.tolist()) == (
        "finished",
        True,
        EXPECTED["losses"],
    )
    assert run.history.eval_loss.count() > 0
    assert run.report.settings["quantization"].observed
    assert "Finished" in run._repr_html_()
    logits = run.load()[0](input_ids=torch.tensor([[5, 6, 7]])).logits[0, -1, :4]
    assert logits.tolist() == pytest.approx(EXPECTED["logits"], abs=1e-4)
    adapter = run.export("adapter")
    assert adapter.logit_difference == 0
    config = json.loads((adapter.path / "adapter_config.json").read_text())
    assert config["revision"] == EXPECTED["commit"]
    assert main(["runs", "runs"]) == 0
    assert "stopped" in capsys.readouterr().out


def test_its_recipe_finds_it_and_resumes_a_stopped_one():
    recipe = ftmagic.Recipe.from_yaml("recipe.yaml")
    for name in ("finished", "stopped"):
        (folder,) = Path("runs", name).iterdir()
        run = ftmagic.train(recipe, name)
        assert run.path == folder.absolute()
        assert run.history.loss.tolist() == pytest.approx(EXPECTED["losses"], abs=1e-4)
        assert len(list(folder.glob("attempts/*"))) == (1 if name == "finished" else 2)


@pytest.mark.parametrize(
    "lost", [["events"], ["request.json"], ["events", "request.json", "report.json"]]
)
def test_a_stopped_one_resumes_without_its_records(lost):
    (folder,) = Path("runs/stopped").iterdir()
    for path in (folder / "attempts/001" / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if "report.json" in lost:
        with pytest.raises(ftmagic.FtmagicError, match="how it was trained is lost"):
            ftmagic.open_run(folder).export("adapter")
    run = ftmagic.train(ftmagic.Recipe.from_yaml("recipe.yaml"), "stopped")
    assert (run.path, state_of(run).began_after) == (folder.absolute(), 3)
    assert run.history.loss.iloc[-1] == pytest.approx(EXPECTED["losses"][-1], abs=1e-4)
    assert ("resume-stale-run" in complaints(run.report)) == ("report.json" in lost)


@pytest.mark.parametrize("stated", ["", "epochs: 3"])
def test_one_that_left_all_on_auto_resumes_with_what_that_then_meant(stated):
    shutil.rmtree("runs")
    shutil.copytree(STORED.with_name("format_1_defaults"), ".", dirs_exist_ok=True)
    then, (folder,) = json.loads(Path("expected.json").read_text()), Path("runs/stopped").iterdir()
    recipe = ftmagic.Recipe.from_yaml(Path("recipe.yaml").read_text() + stated)
    run = ftmagic.train(recipe, "stopped")
    assert (run.path, state_of(run).began_after, state_of(run).adapter_step) == (
        folder.absolute(),
        2,
        15,
    )
    assert run.history.learning_rate.tolist() == pytest.approx(then["rates"])
    assert run.history.loss.tolist() == pytest.approx(then["losses"], abs=1e-4)
    assert ftmagic.train(recipe, "stopped").path == run.path
    now = ftmagic.plan(recipe).to_dict()
    assert (now["plan"]["learning_rate"], now["plan"]["warmup_updates"] > 0) == (2e-3, True)
    assert (now["data"]["eval_rows"], run.scores.to_dict()["rows"]) == (21, 5)
