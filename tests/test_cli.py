import json
import subprocess
from pathlib import Path

import pytest

from ftmagic.ui import demo
from ftmagic.ui.cli import main
from tests.support.kernels import write_recipe
from tests.support.tiny import colour_rows

pytestmark = pytest.mark.usefixtures("in_process")


def as_json(capsys, *arguments):
    code = main([*arguments, "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_each_command_prints_one_object(tiny_model, capsys):
    recipe = write_recipe(tiny_model, colour_rows(), "max_steps: 2")
    code, planned = as_json(capsys, "plan", recipe)
    assert (code, planned["settings"]["precision"]["observed"]) == (0, None)
    assert "not_checked" in {finding["level"] for finding in planned["findings"]}
    code, checked = as_json(capsys, "check", recipe)
    assert (code, checked["observed"]["layers"]) == (0, 4)
    code, trained = as_json(capsys, "train", recipe, "--name", "named")
    assert (code, trained["status"], trained["resumed_from"]) == (0, "finished", None)
    assert Path(trained["adapter"]).match("named/*/adapter")
    assert as_json(capsys, "env")[1]["runtime"] == "local"


@pytest.mark.parametrize(
    ("extra", "id"),
    [
        ("epoch: 1", "recipe-mistake"),
        ("columns: {prompt: nope, completion: completion}", "columns"),
        ("checkpointing: [9]", "checkpointing-impossible"),
    ],
)
def test_a_failure_at_any_stage_is_one_object_too(tiny_model, capsys, extra, id):
    code, result = as_json(capsys, "train", write_recipe(tiny_model, colour_rows(), extra))
    assert (code, result["status"], result["adapter"], result["ok"]) == (1, "failed", None, False)
    assert [f["id"] for f in result["findings"] if f["level"] == "error"] == [id]
    assert {"runtime", "settings", "observed", "memory", "data"} <= result.keys()


def test_a_missing_recipe_is_named(capsys):
    assert main(["plan", "absent.yaml"]) == 1
    assert "`absent.yaml` cannot be read" in capsys.readouterr().err


def test_the_demo_shows_answers_before_and_after(hub, tiny_model, capsys):
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    assert main(["demo", "--output", "kept"]) == 0
    lines = capsys.readouterr().out.splitlines()
    before_last = [line for line in lines if line.startswith("  before ")][-1]
    before, after = (
        [x[10:] for x in lines if x.startswith(f"  {w} ")] for w in ("before", "after")
    )
    assert len(before) == len(after) == len(demo.UNSEEN)
    assert not any(new.startswith(old) for old, new in zip(before, after, strict=True))
    assert list(Path("kept").glob("demo/*/adapter"))
    assert any(line.startswith("exact_match") for line in lines[lines.index(before_last) :])
    assert not demo.UNSEEN.keys() & {row["prompt"] for row in demo.training_rows(270)}


def test_a_warm_python_exits_as_the_command_does(warm):
    words = ([], ["attach", "nothing"], ["env"])
    statuses = [subprocess.run([warm.path, "-m", "ftmagic", *each]).returncode for each in words]
    assert statuses == [2, 1, 0]
