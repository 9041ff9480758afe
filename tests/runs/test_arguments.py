import dataclasses
from pathlib import Path

import pytest
from trl import DPOConfig, GRPOConfig, SFTConfig

import ftmagic
from ftmagic.preflight.arguments import _typed
from ftmagic.recipe.trainer_keys import EXECUTION_FIELDS, INERT_FIELDS
from tests.support import forks
from tests.support.reports import complaints, finding
from tests.support.tiny import colour_rows

pytestmark = pytest.mark.usefixtures("in_process")


def from_cell(model, text):
    head = "model: $model\ndata: $rows\nprecision: fp32\nmax_steps: 4\n"
    return ftmagic.Recipe.from_yaml(head + text, {"model": model, "rows": colour_rows()})


def test_fields_reach_the_trainer(tiny_model):
    fields = "warmup_steps: 2, lr_scheduler_type: constant_with_warmup, eval_strategy: no"
    history = ftmagic.train(from_cell(tiny_model, f"eval_data: 0.2\ntrainer: {{{fields}}}")).history
    assert history.learning_rate.tolist() == pytest.approx([0, 1e-3, 2e-3, 2e-3])
    assert history.eval_loss.isna().all()


def test_each_wrong_field_is_named_with_its_line_before_the_model_is_read():
    text = (
        "trainer:\n"
        "  weight_dcay: 0.1\n"
        "  max_grad_norm: high\n"
        "  lr_scheduler_type: cosinus\n"
        "  gradient_accumulation_steps: 4\n"
        "  per_device_train_batch_size: 0\n"
    )
    report = ftmagic.plan(from_cell("never/asked-for", text))
    wrong = [f for f in report.findings if f.level == "error"]
    assert [(f.id, f.line) for f in wrong] == [("trainer-field", line) for line in range(6, 11)]
    assert "`weight_decay`" in wrong[0].fix
    assert "cosine" in wrong[2].message
    assert "batch_size:" in wrong[3].fix


def test_a_field_without_effect_warns_and_has_none(recipe):
    run = ftmagic.train(recipe(trainer={"logging_steps": 3, "save_strategy": "epoch"}))
    assert complaints(run.report) == ["trainer-field-inert"] * 2
    assert run.history.step.tolist() == [1, 2, 3, 4]


def test_the_config_judges_a_combination(recipe):
    report = ftmagic.plan(recipe(trainer={"eval_strategy": "steps", "eval_steps": 2.5}))
    assert "integer" in finding(report, "trainer-field").message


def test_every_installed_field_takes_its_own_default():
    known = set()
    for method, config in {"sft": SFTConfig, "dpo": DPOConfig, "grpo": GRPOConfig}.items():
        recipe = ftmagic.Recipe(model="a/b", data="a/b", method=method)
        for field in (each for each in dataclasses.fields(config) if each.init):
            known.add(field.name)
            if isinstance(field.default, bool | int | float | str):
                assert _typed(recipe, field.name, field.default) == field.default, field.name
    assert {*EXECUTION_FIELDS, *INERT_FIELDS} <= known


def test_a_tracker_that_is_not_there_is_named_by_the_plan(recipe):
    for name, cure in (("wandb", "%pip install wandb"), (["tensorbord"], "mean `tensorboard`")):
        report = ftmagic.plan(recipe(trainer={"report_to": name}))
        assert cure in finding(report, "trainer-field").message


@pytest.mark.full_stack
@pytest.mark.parametrize("can_append", [True, False])
def test_tensorboards_logs_are_kept_with_the_run(recipe, forked, can_append):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    output = Path("runs").absolute()
    forked.faults = [] if can_append else [(forks.be_a_volume, output)]
    run = ftmagic.train(recipe(output=output, trainer={"report_to": "tensorboard"}))
    (log,) = run.path.glob(f"{'tensorboard' if can_append else 'attempts/001/trainer'}/**/events.*")
    assert "tensorboard --logdir" in " ".join(repr(run).split())
    logged = EventAccumulator(str(log)).Reload().Scalars("train/loss")
    assert [each.value for each in logged] == pytest.approx(run.history.loss.tolist(), abs=1e-3)
