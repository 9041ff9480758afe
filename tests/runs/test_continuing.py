"""What a run says of the stages that it continues."""

import shutil
from pathlib import Path

import pytest

import ftmagic
from tests.support.reports import complaints, finding
from tests.support.tiny import OF_METHOD, colour_rows

pytestmark = pytest.mark.usefixtures("in_process")

ROWS = colour_rows()
UNSEEN = [{"prompt": "coal?", "completion": "black"}]


def test_evaluation_rows_that_any_stage_trained_on_are_counted(recipe):
    first = ftmagic.train(recipe(data=ROWS[:6], eval_data=ROWS[6:], max_steps=1), "v1")
    second = ftmagic.train(recipe(model=first, data=ROWS[6:9], eval_data=UNSEEN, max_steps=1), "v2")
    assert finding(second.report, "eval-rows-in-training").level == "ok"

    def said(**keys):
        report = ftmagic.plan(recipe(model=second, **keys))
        (only,) = [each for each in report.findings if each.id == "eval-rows-in-training"]
        return only

    assert "Left out 9 evaluation rows" in said(data=UNSEEN, eval_data=ROWS).message
    pairs = OF_METHOD["dpo"]["data"]
    assert "out 9 evaluation" in said(method="dpo", data=pairs[15:], eval_data=pairs[:15]).message

    (second.path / "earlier-runs.json").unlink()  # as release 0.1 stored it
    assert "out 9 evaluation" in said(data=UNSEEN, eval_data=ROWS).message
    shutil.rmtree(first.path)
    assert said(data=UNSEEN, eval_data=ROWS[:6]).level == "not_checked"


@pytest.mark.parametrize("noted", [200, 2])
def test_rows_that_every_stage_holds_out_draw_nothing(recipe, monkeypatch, noted):
    monkeypatch.setattr("ftmagic.data.prepare._HELD_OUT_NOTED", noted)
    first = ftmagic.train(recipe(eval_data=0.25, max_steps=1))
    assert complaints(ftmagic.plan(recipe(model=first, eval_data=0.25))) == []
    wider = ftmagic.plan(recipe(model=first, eval_data=0.5))
    assert (complaints(wider), wider.to_dict()["data"]["eval_rows"]) == ([], 4)
    assert not ftmagic.plan(recipe(model=first, data=UNSEEN, eval_data=ROWS[:1])).ok


def test_the_prompt_is_taken_over_and_the_card_repeats_every_stage(recipe, shell, tiny_model):
    keys = {"system": "Say #1: a colour.", "template_options": {"loud": True}}
    first = ftmagic.train(recipe(**keys, max_steps=2), "v1")
    second = ftmagic.train(recipe(model=first, max_steps=1), "v2")
    assert second.recipe.model_dump(include=set(keys)) == keys
    assert (complaints(second.report), finding(second.report, "continued-without-key").level) == (
        [],
        "fixed",
    )
    assert ftmagic.train(recipe(model=second, max_steps=1), "v2").path == second.path
    own = [row | {"system": "Their own."} for row in ROWS]
    for changes, system in (({"system": None}, None), ({"data": own}, "Their own.")):
        report = ftmagic.plan(recipe(model=first, **changes))
        assert (complaints(report), report.to_dict()["data"]["system"]) == ([], system)

    shutil.rmtree(first.path)
    card = (second.export("adapter").path / "README.md").read_text()
    cells = card.partition("## Versions")[0].replace("\n    ", "\n").split("%%finetune")[1:]
    shell.push({"data": ROWS, "model": str(tiny_model)})
    Path("ftmagic-runs").rename("earlier")
    for cell in cells:
        shell.run_cell("%%finetune" + cell).raise_error()
    weights = f"v2/{second.path.name}/adapter/adapter_model.safetensors"
    assert Path("ftmagic-runs", weights).read_bytes() == Path("earlier", weights).read_bytes()
