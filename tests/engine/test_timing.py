"""The trial's choice of the fastest techniques, and the time that it expects of a run."""

import math

import pytest

import ftmagic
from ftmagic.preflight.planning.decide import plan_again
from ftmagic.records.costs import Timing
from ftmagic.runs.worker import verify
from ftmagic.runs.worker.job import Job
from ftmagic.runs.worker.verify import find_fastest
from tests.support import recorded
from tests.support.tiny import things


def timed(seconds_of, on=recorded.H100, updates=10_000):
    facts = recorded.healthy_facts(on=on, observed={"step_seconds": 1}, plan={"updates": updates})

    def seconds_without(left_out):
        is_stock = left_out.keys() == {*facts.plan.techniques}
        return (
            seconds_of["stock"] if is_stock else math.prod(seconds_of.get(t, 1.2) for t in left_out)
        )

    return find_fastest(facts, seconds_without), facts.plan.techniques


def test_only_what_is_clearly_slower_is_left_out():
    timing, _ = timed({"stock": 2, "labelled_head": 0.8, "fused_lora": 0.98})
    assert timing.slower == {"labelled_head": "it is 25% slower on this device"}
    assert timing.gain == pytest.approx(2.5)


@pytest.mark.parametrize("on", [recorded.H100, recorded.NEW_CPU])
def test_the_fast_path_gives_way_to_a_faster_stock(on):
    timing, techniques = timed({"stock": 0.7}, on)
    assert ([*timing.slower], timing.gain) == (techniques, 1)


def test_a_stock_that_does_not_fit_and_a_short_run_have_no_gain():
    assert timed({"stock": math.inf})[0] == Timing(device=recorded.H100.name, gain=None)
    assert timed({"stock": 2}, updates=10)[0] is None


def test_a_resumed_run_keeps_its_choice_also_under_a_new_plan(recipe, in_process, monkeypatch):
    def find(facts, seconds_without):
        gain = (
            seconds_without(dict.fromkeys(facts.plan.techniques, "")) / facts.observed.step_seconds
        )
        return Timing(device=facts.device.name, gain=gain, slower={"fused_lora": "it is slower"})

    expected = ftmagic.train(recipe(), "untimed").history.loss
    with monkeypatch.context() as patch:
        patch.setattr(verify, "find_fastest", find)
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(recipe())
    run = ftmagic.train(recipe(checkpointing="on"))
    fast_path = run.report.settings["fast_path"]
    assert "fused_lora" not in run.report.to_dict()["observed"]["techniques"]
    assert ("it is slower" in fast_path.reason, "times" in fast_path.detail) == (True, True)
    assert (run.history.loss - expected).abs().max() < 1e-4


def test_every_rank_takes_the_stored_plan_up():
    facts, second = recorded.healthy_facts(), recorded.T4.model_copy(update={"index": 1})
    plan, why = plan_again(recorded.recipe(), second, facts.model, facts.data, facts.plan, True)
    assert (why, plan.device, plan.checkpointed) == (None, "cuda:1", facts.plan.checkpointed)


def test_the_expected_time_counts_evaluation(recipe, in_process):
    def in_steps(**keys):
        facts = ftmagic.check(recipe(data=things(40, 0), **keys)).to_dict()
        seen, plan = facts["observed"], facts["plan"]
        step = seen["step_seconds"] / seen["row_length"] * plan["tokens_per_update"]
        return facts["expected_seconds"] / step

    assert in_steps(eval_data="none") == pytest.approx(4)
    assert in_steps(eval_data=things(80, 1)) > 4 + 5 * 10 / 3
