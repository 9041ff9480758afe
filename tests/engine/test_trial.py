import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import ftmagic
from ftmagic.engine import trial
from ftmagic.engine.trial import run_trial
from ftmagic.runs.worker import flow
from tests.support.reports import complaints, errors, finding
from tests.support.tiny import make_model

pytestmark = pytest.mark.usefixtures("in_process")

BATCH = {"input_ids": torch.arange(20).view(2, 10), "labels": torch.arange(20).view(2, 10)}


def stock_trainer(folder, change=None, **arguments):
    model = AutoModelForCausalLM.from_pretrained(folder)
    if change:
        change(model)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_dropout=0.3))
    rows = [{"input_ids": [i, i + 1, i + 2], "labels": [i, i + 1, i + 2]} for i in range(24)]
    config = TrainingArguments(
        "out", use_cpu=True, max_steps=3, learning_rate=1e-2, report_to="none", **arguments
    )
    return Trainer(model, config, train_dataset=rows)


@pytest.mark.parametrize(
    ("asked", "layers", "word"),
    [("on", [0, 1, 2, 3], "on"), ("off", [], "off"), ([0, 2], [0, 2], "[0, 2]")],
)
def test_recomputation_is_observed(recipe, asked, layers, word):
    report = ftmagic.check(recipe(checkpointing=asked)).to_dict()
    observed = report["observed"]
    assert (observed["layers"], observed["layers_recomputed"]) == (4, len(layers))
    assert (observed["recomputed"], observed["reentrant"]) == (layers, False)
    assert report["settings"]["checkpointing"]["observed"] == word


@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "mistral", "phi3", "gpt2", "qwen2_moe"])
def test_other_architectures_pass(recipe, tmp_path, kind):
    small = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    small |= {"shared_expert_intermediate_size": 64}
    model = make_model(tmp_path / kind, kind, **(small if kind == "qwen2_moe" else {}))
    report = ftmagic.check(recipe(model=model, checkpointing=[1], precision="auto"))
    assert complaints(report) == [], report
    assert report.to_dict()["observed"]["recomputed"] == [1]
    assert all(s.observed in (None, s.planned) for s in report.settings.values())


def test_a_flag_that_reads_on_while_nothing_recomputes_is_caught(recipe, monkeypatch):
    def flag_the_stack(model, chosen, offload):
        model.model.gradient_checkpointing = True

    monkeypatch.setattr("ftmagic.engine.trainer.checkpoint_layers", flag_the_stack)
    report = ftmagic.check(recipe(checkpointing="on"))
    assert errors(report) == ["gc-silently-off"]
    assert "off (differs)" in repr(report)


def test_reentrant_checkpointing_is_seen(tiny_model):
    def reentrant(model):
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()

    observed = run_trial(stock_trainer(tiny_model, reentrant), BATCH)
    assert (observed.reentrant, observed.recomputed) == (True, [0, 1, 2, 3])


def test_it_takes_two_steps_at_a_rate_above_zero(tiny_model, monkeypatch):
    assert not run_trial(stock_trainer(tiny_model, warmup_steps=100), BATCH).unmoved
    monkeypatch.setattr(trial, "STEPS", 1)
    unmoved = run_trial(stock_trainer(tiny_model), BATCH).unmoved
    assert unmoved.count == 28
    assert all("lora_A" in name for name in unmoved.examples)


def test_it_leaves_no_trace_in_a_stock_trainer(tiny_model):
    def state(trainer):
        return (
            [p.detach().clone() for p in trainer.model.parameters()],
            [m.training for m in trainer.model.modules()],
            sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in trainer.model.modules()),
            (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
            (trainer.optimizer, trainer.lr_scheduler, trainer.state.global_step),
            trainer.args.to_dict(),
        )

    untried = stock_trainer(tiny_model).train().training_loss
    trainer = stock_trainer(tiny_model)
    before = state(trainer)
    run_trial(trainer, BATCH)
    after = state(trainer)
    assert all(map(torch.equal, before[0], after[0]))
    assert before[1:] == after[1:]
    assert trainer.train().training_loss == untried


def test_losses_are_identical_with_and_without_it(recipe, monkeypatch):
    asked = recipe(lora={"dropout": 0.3}, learning_rate=1e-2, checkpointing=[0], eval_data=0.25)
    tried = ftmagic.train(asked)
    with monkeypatch.context() as patch:
        # The fault: with nothing put back, the same trial does change the run.
        patch.setattr(torch.random, "fork_rng", lambda *args, **kwargs: nullcontext())
        assert ftmagic.train(asked, fresh=True).history.loss.tolist() != tried.history.loss.tolist()
    monkeypatch.setattr(flow, "verify_plan", lambda job, planner, it, *_: it.follow(it.plan))
    monkeypatch.setattr("ftmagic.preflight.panel.run_checks", lambda *args: [])
    untried = ftmagic.train(asked, fresh=True)
    costs = ["seconds", "memory_bytes"]
    assert tried.history.drop(columns=costs).equals(untried.history.drop(columns=costs))
    weights = [(run.adapter / "adapter_model.safetensors").read_bytes() for run in (tried, untried)]
    assert weights[0] == weights[1]


def test_steps_that_a_scaler_throws_away_do_not_count(tiny_model):
    trainer = stock_trainer(tiny_model)
    # accelerate gives a CPU no scaler, so it gets one by hand, and gradients that overflow as
    # fp16's would until the scale has halved a few times.
    scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda grad: grad.half().float())
    observed = run_trial(trainer, BATCH)
    assert (observed.steps, observed.scaler) == (2, True)
    assert observed.skipped_steps > 0
    assert not observed.unmoved
    assert not observed.not_finite
    assert trainer.accelerator.scaler is scaler
    assert scaler.get_scale() == 2.0**30


def test_weights_that_give_nan_are_caught(recipe, tmp_path):
    def damage(model):
        model.model.norm.weight[0] = torch.nan

    report = ftmagic.check(recipe(model=make_model(tmp_path / "damaged", change=damage)))
    assert errors(report) == ["fp16-overflow-nan"]
    assert report.to_dict()["observed"]["losses"] == ["NaN", "NaN"]


def test_an_adapter_that_the_loss_does_not_reach_is_named(recipe, tmp_path):
    def mute_one_block(model):
        model.model.layers[1].post_attention_layernorm.weight.zero_()

    report = ftmagic.check(recipe(model=make_model(tmp_path / "muted", change=mute_one_block)))
    assert "layers.1.mlp" in finding(report, "gc-no-grads").evidence


def test_a_ddp_wrapper_is_seen(tiny_model, tmp_path):
    trainer = stock_trainer(tiny_model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        trainer.model_wrapped = torch.nn.parallel.DistributedDataParallel(trainer.model)
        assert run_trial(trainer, BATCH).wrapper == "DistributedDataParallel"
    finally:
        torch.distributed.destroy_process_group()
