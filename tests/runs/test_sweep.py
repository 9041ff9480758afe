"""A sweep loads one base, drops the poor candidates, and trains its winner as if alone."""

import json
from unittest import mock

import pytest

import ftmagic
from ftmagic.models import loading
from tests.support import forks
from tests.support.reports import both_forms, finding
from tests.support.runs import failing, outcome
from tests.support.tiny import OF_METHOD, things

KEYS = {"data": things(84, 0), "eval_data": 20, "max_steps": 20}
SWEEP = {"learning_rate": [1e-6, 5e-3, 1e-4], "lora": {"r": [2, 8]}}


@pytest.mark.usefixtures("in_process")
def test_the_winner_is_bound_and_equals_a_run_of_its_own(recipe):
    with mock.patch.object(loading, "load_base", wraps=loading.load_base) as load:
        run = ftmagic.train(recipe(**KEYS, sweep=SWEEP))
    assert load.call_count == 1
    candidates = run.candidates
    assert sorted(candidates.steps) == [3, 3, 3, 3, 7, 7]
    (winner,) = candidates[candidates.status == "won"].to_dict("records")
    assert (winner["learning_rate"], winner["eval_loss"]) == (5e-3, candidates.eval_loss.min())
    alone = ftmagic.train(recipe(**KEYS, learning_rate=5e-3, lora={"r": winner["lora.r"]}), "alone")
    assert outcome(run) == outcome(alone)
    for form in both_forms({"text/plain": repr(run), "text/html": run._repr_html_()}):
        assert form.count("dropped") == 5
        assert "the candidate was chosen on 10 separate validation rows" in form
    config = json.loads((run.export("adapter").path / "adapter_config.json").read_text())
    assert config["r"] == winner["lora.r"]
    assert ftmagic.train(recipe(**KEYS, sweep=SWEEP)).path == run.path
    assert ftmagic.train(recipe(model=run, max_steps=1), "further").status == "finished"


@pytest.mark.usefixtures("in_process")
def test_a_short_run_takes_a_rate_that_is_raised_for_its_length(recipe):
    run = ftmagic.train(recipe(**KEYS, sweep={"learning_rate": [1e-6, 1e-3, 1e-5]}))
    dropped = run.candidates.iloc[0]
    keys = KEYS | {"max_steps": 7, "learning_rate": 1e-3 / 0.35 ** (1 / 3)}
    alone = ftmagic.train(recipe(**keys), "alone").history.eval_loss.iloc[-1]
    assert (dropped.steps, run.candidates.eval_loss[1]) == (3, pytest.approx(alone, abs=1e-4))


@pytest.mark.usefixtures("in_process")
@pytest.mark.slow
def test_of_candidates_that_still_guess_the_label_the_usual_rate_wins(recipe):
    rows = [{"prompt": f"{n}?", "completion": ("red", "blue")[n % 2]} for n in range(96)]
    rows = [row | {"prompt": f"{n // 2}?"} for n, row in enumerate(rows)]  # so each has both
    keys = {"data": rows, "eval_data": 16, "max_steps": 120, "metrics": "none"}
    for own in (rates := [2e-3, 3e-3]):  # whichever of them has the lower loss
        run = ftmagic.train(recipe(**keys, learning_rate=own, sweep={"learning_rate": rates}))
        assert (run.recipe.learning_rate, repr(run).count(", guessing")) == (own, 2)


@pytest.mark.slow
def test_it_resumes_at_the_candidate_that_was_cut_off(recipe, forked):
    asked = recipe(**KEYS, sweep="auto")
    unbroken = ftmagic.train(asked, "unbroken")
    assert unbroken.candidates.learning_rate.tolist() == [2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3]
    forked.faults = [(forks.kill_at, "backward", 20)]
    before = failing(asked).candidates.query("steps > 0")
    assert 0 < len(before) < 6
    run = ftmagic.train(asked)
    assert run.candidates.seconds[0] == before.seconds[0]
    assert run.candidates.drop(columns="seconds").equals(
        unbroken.candidates.drop(columns="seconds")
    )
    assert outcome(run) == outcome(unbroken)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "keys", [OF_METHOD["dpo"], OF_METHOD["grpo"], {"lora": "none"}], ids=["dpo", "grpo", "full"]
)
def test_no_candidate_leaves_a_trace_in_the_next(recipe, keys):
    keys = keys | {"eval_data": 4, "max_steps": 3}
    run = ftmagic.train(recipe(**keys, sweep={"learning_rate": [1e-2, 1e-3]}))
    rate = run.candidates.query("status == 'won'").learning_rate.item()
    alone = ftmagic.train(recipe(**keys, learning_rate=rate), "alone")
    assert run.history.loss.tolist() == alone.history.loss.tolist()


@pytest.mark.slow
def test_a_plan_shows_every_swept_value_and_refuses_a_mistyped_trainer_key(recipe):
    settings = ftmagic.plan(recipe(sweep={"lora.r": [4, 8], "batch_size": [2, 4]})).settings
    assert [settings[it].asked for it in ("lora", "batch_size")] == [
        "sweep: r 4 or 8",
        "sweep: 2 or 4",
    ]
    for swept, words in [
        ({"trainer.warmup_stpes": [0, 1]}, "Did you mean `warmup_steps`"),
        ({"trainer.weight_decay": [0.1, "much"]}, "`trainer.weight_decay` is refused"),
    ]:
        found = finding(ftmagic.plan(recipe(sweep=swept)), "trainer-field")
        assert (found.level, found.key, words in str(found)) == ("error", "sweep", True)
