"""fp16's loss scaler. A CPU gets one by hand, and gradients that overflow as fp16's do."""

import pytest
import torch

import ftmagic
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.runs.worker.job import Job
from tests.support.own import plain_trainer
from tests.support.reports import complaints, errors, finding

pytestmark = pytest.mark.usefixtures("in_process")


def give_a_scaler(trainer, overflows=lambda: False):
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**26, growth_interval=3)
    trainer.accelerator.unscale_gradients = lambda: [
        trainer.accelerator.scaler.unscale_(each.optimizer)
        for each in trainer.accelerator._optimizers
    ]
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad: grad / (not overflows()) + 0 * grad.half())


@pytest.fixture
def scaled(recipe, monkeypatch):
    """A recipe whose run also overflows at the given steps, which its trial does not."""

    def make(overflowing=(), **keys):
        def build(trainer, *args, **kwargs):
            usual(trainer, *args, **kwargs)
            give_a_scaler(
                trainer, lambda: trainer.is_in_train and trainer.state.global_step in overflowing
            )

        monkeypatch.setattr(BaseTrainer, "__init__", build)
        small = {"quantization": "none", "lora": {"targets": ["v_proj"]}, "fast_path": "off"}
        return recipe(max_steps=6, batch_size=2, ignore=["precision-differs"], **small | keys)

    usual = BaseTrainer.__init__
    return make


def stop_after(steps, asked, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) + 1 >= steps))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked, "broken")


def test_a_run_starts_at_the_scale_that_the_trial_found(scaled):
    run = ftmagic.train(scaled())
    observed = run.report.to_dict()["observed"]
    assert observed["skipped_steps"] >= len(run.history)
    assert run.history.loss_scale[0] == observed["loss_scale"] < 2**26
    assert run.history.skipped[0] == 0
    assert all(p.any() for name, p in run.load()[0].named_parameters() if "lora_B" in name)


def test_a_fused_optimizers_skips_are_counted_and_a_resumed_run_is_the_same(scaled, monkeypatch):
    asked = scaled(overflowing=[0, 3], trainer={"optim": "adamw_torch_fused"})
    whole = ftmagic.train(asked)
    assert whole.history.skipped.tolist() == [1, 0, 0, 1, 0, 0]
    assert "skipped 2 of 6 optimizer steps" in finding(whole.report, "scaler-skips-steps").message

    stop_after(2, asked, monkeypatch)
    resumed, columns = ftmagic.train(asked, "broken"), ["loss", "loss_scale", "skipped"]
    assert resumed.history[columns].equals(whole.history[columns])
    weights = [(run.adapter / "adapter_model.safetensors").read_bytes() for run in (whole, resumed)]
    assert weights[0] == weights[1]


def test_a_run_that_applied_hardly_a_step_fails_also_once_resumed(scaled, monkeypatch):
    asked = scaled(overflowing=range(5), trainer={"optim": "adamw_torch"})
    stop_after(5, asked, monkeypatch)
    with pytest.raises(ftmagic.RunError, match="skipped 5 of 6") as caught:
        ftmagic.train(asked, "broken")
    assert errors(caught.value.result.report) == ["scaler-keeps-skipping"]


def test_a_short_run_of_the_users_trainer_is_told_its_scale(tiny_model):
    give_a_scaler(trainer := plain_trainer(tiny_model))
    report = ftmagic.check(trainer)
    assert complaints(report) == ["scaler-skips-steps"]
    exec(finding(report, "scaler-skips-steps").fix.split("`")[3])
    assert complaints(ftmagic.check(trainer)) == []
