"""The built wheel, beside whatever pip picks today. `make test-wheel` installs and runs this."""

import sysconfig
from pathlib import Path

import pytest

import ftmagic
from tests.support.reports import errors
from tests.support.tiny import COLOURS, OF_METHOD, things


def test_it_is_the_wheel_that_is_tested():
    assert Path(ftmagic.__file__).is_relative_to(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("method", OF_METHOD)
def test_each_method_trains_predicts_and_exports(recipe, method):
    keys = OF_METHOD[method] | {"learning_rate": 1e-3}
    if "rewards" in keys:  # by value, as a notebook's goes: the worker cannot import the tests
        keys["rewards"] = [lambda completions, **_: [len(set(str(each))) for each in completions]]
    run = ftmagic.train(recipe(**keys))
    assert (run.status, errors(run.report), len(run.history)) == ("finished", [], 4)
    assert run.report.settings["fast_path"].observed == "on"
    assert run.predict(["sky?", "snow?"], max_new_tokens=4).prediction.notna().all()
    export = run.export("merged")
    assert export.logit_difference < export.adapter_effect / 2


@pytest.mark.usefixtures("in_process")
def test_a_classifier_is_scored_and_served(recipe):
    run = ftmagic.train(recipe(data=things(150, 0), learning_rate=3e-3, max_steps=90))
    assert run.scores.to_dict()["tuned"]["accuracy"]["value"] == 1
    prompts = [f"1 2 {thing}?" for thing in COLOURS]
    assert run.predict(prompts).prediction.tolist() == [*COLOURS.values()]
    assert [run.export(each, Path(each)).score for each in ("adapter", "mlflow")] == [1, 1]
