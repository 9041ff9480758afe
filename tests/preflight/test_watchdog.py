import math

import pytest

import ftmagic
from ftmagic.preflight.checks.watchdog import Watchdog, notices
from ftmagic.preflight.panel import preflight_of
from ftmagic.preflight.planning.decide import plan_again
from ftmagic.records.events import Began, Evaluated, RunState, Stage, Step
from tests.support import recorded
from tests.support.reports import complaints, errors
from tests.support.tiny import colour_rows


def first_stop(updates, scaled):
    watchdog = Watchdog()
    verdicts = (watchdog.judge(n, *update, scaled) for n, update in enumerate(updates, 1))
    return next(((n, found.id) for n, found in enumerate(verdicts, 1) if found), None)


@pytest.mark.parametrize(
    ("updates", "scaled", "stop"),
    [
        ([(1, 1), (math.nan, 1)], False, (2, "loss-not-finite")),
        ([(1, math.inf)], False, (1, "loss-not-finite")),
        ([*[(1, math.inf)] * 16, (1, 1)] * 3, True, None),
        ([(1, math.inf)] * 99, True, (24, "scaler-keeps-skipping")),
        ([*[(1, 0)] * 9, (1, 1e-9)] * 3, False, None),
        ([(1, 0)] * 99, False, (10, "gradients-zero")),
    ],
)
def test_what_stops_a_run(updates, scaled, stop):
    assert first_stop(updates, scaled) == stop


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("factor", "id"), [(math.nan, "loss-not-finite"), (0, "gradients-zero")])
def test_a_run_that_goes_wrong_stops_before_a_bad_step_is_saved(recipe, monkeypatch, factor, id):
    from ftmagic.methods.sft.trainer import MethodTrainer

    def spoilt(self, *args, usual=MethodTrainer.compute_loss, **kwargs):
        return usual(self, *args, **kwargs) * (factor if self.state.global_step >= 3 else 1)

    monkeypatch.setattr(MethodTrainer, "compute_loss", spoilt)
    with pytest.raises(ftmagic.RunError) as caught:
        ftmagic.train(recipe(max_steps=50, save_every=1))
    run = caught.value.result
    assert (errors(run.report), int(run.adapter.name)) == ([id], len(run.history) - 1)
    assert all(each.isfinite().all() for each in run.load()[0].parameters())


@pytest.mark.usefixtures("in_process")
def test_a_rising_evaluation_loss_is_reported(recipe):
    contrary = [row | {"completion": "zzz"} for row in colour_rows()[:4]]
    run = ftmagic.train(recipe(eval_data=contrary, max_steps=40, learning_rate=5e-3))
    assert complaints(run.report) == ["held-out-loss-rising"]
    assert "evaluation loss has risen" in repr(run)


def test_a_stalled_step_is_reported_but_not_an_evaluation_or_a_slow_run():
    def ids(seconds_a_step, waited, stage="training"):
        state = RunState(
            "r", "train", "m", preflight_of(recorded.recipe(), recorded.healthy_facts())
        )
        state.apply(Began(step=0))
        for n in range(1, 6):
            fields = {"epoch": 0, "learning_rate": 0, "grad_norm": 1, "tokens": n, "at": 1000}
            state.apply(Step(step=n, loss=1, seconds=n * seconds_a_step, **fields))
            state.apply(Evaluated(step=n, loss=1 + n % 2 / 100))
        state.apply(Stage(name=stage))
        return [each.id for each in notices(state, 1000 + waited)]

    assert ids(2, waited=200) == ["step-stalled"]
    assert ids(2, waited=60) == ids(100, waited=200) == ids(2, 900, "evaluating") == []


@pytest.mark.parametrize(
    ("then", "now", "precision", "why"),
    [
        (recorded.A10G, recorded.H100, "bf16", None),
        (recorded.T4, recorded.H100, "fp16", None),
        (recorded.H100, recorded.A10G, "bf16", "the stored one no longer fits"),
        (recorded.A10G, recorded.T4, "fp16", "this device does not run bf16"),
    ],
)
def test_the_stored_plan_is_kept_while_it_fits(then, now, precision, why):
    stored = recorded.healthy_facts(on=then).plan
    if then is recorded.H100:
        stored = recorded.healthy_facts(recorded.recipe(checkpointing="off"), on=then).plan
    plan, because = plan_again(
        recorded.recipe(), now, recorded.LLAMA_7B, recorded.DATA, stored, True
    )
    assert (plan.precision, because) == (precision, why)
    assert plan.memory.predicted_bytes < now.free_bytes == plan.memory.limit_bytes
