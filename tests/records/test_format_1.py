"""Runs that release 0.1 stored. The files in `format_1` are never made anew, and never edited."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ftmagic
from ftmagic.cli import main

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
    assert run.export("adapter").logit_difference == 0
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
