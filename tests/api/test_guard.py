"""Each fault without the guard, then its cure."""

import gc
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback
from trl import SFTConfig

import ftmagic
from ftmagic.host import distributed_state
from tests.support import own
from tests.support.kernels import launcher_variables
from tests.support.own import REENTRANT, base_model, losses, sft_trainer, weights, with_lora
from tests.support.reports import complaints, errors, finding

ONLY_ONCE = "Expected to mark a variable ready only once"


@pytest.fixture
def stray():
    """The host's variables, set by a call so that a test can first train without them."""
    yield lambda: os.environ.update(launcher_variables(world_size=1))
    distributed_state.end_process_group()
    gc.collect()


def fixes(guard):
    return {each.id for each in guard.report.findings if each.level == "fixed"}


def test_a_trainer_built_inside_is_one_process_and_learns_the_same(tiny_model, stray):
    (clean := sft_trainer(tiny_model, **REENTRANT)).train()
    stray()
    with pytest.raises(RuntimeError, match=ONLY_ONCE):
        sft_trainer(tiny_model, **REENTRANT).train()
    with ftmagic.guard() as guard:
        (trainer := sft_trainer(tiny_model, **REENTRANT)).train()
    assert torch.equal(weights(trainer), weights(clean))
    assert fixes(guard) >= {"stray-distributed-env", "leftover-process-group"}
    assert complaints(guard.report) == []


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
def test_a_trainer_that_has_failed_once_is_cured(tiny_model, stray, precision):
    def build():
        model = with_lora(base_model(tiny_model), lora_dropout=0)
        return sft_trainer(tiny_model, model, **REENTRANT, **precision)

    (clean := build()).train()
    stray()
    trainer = build()
    with pytest.raises(RuntimeError, match=ONLY_ONCE):
        trainer.train()
    assert errors(ftmagic.check(trainer)) == ["gc-reentrant-ddp"]
    with pytest.raises(RuntimeError):
        trainer.train()
    with ftmagic.guard() as guard:
        trainer.train()
    assert losses(trainer) == losses(clean)
    assert "leftover-ddp-hooks" in fixes(guard)
    assert guard.report.settings["distribution"].observed == "one process"
    trainer.evaluate(trainer.train_dataset)
    trainer.save_model("saved")


def test_the_hooks_of_a_failed_attempt_break_a_new_trainer_until_removed(tiny_model, stray):
    stray()
    failed = sft_trainer(tiny_model, **REENTRANT)
    with pytest.raises(RuntimeError, match=ONLY_ONCE):
        failed.train()
    for name in launcher_variables(1):
        del os.environ[name]
    trainer = sft_trainer(tiny_model, failed.model)
    with pytest.raises(RuntimeError, match=ONLY_ONCE):
        trainer.train()
    assert errors(ftmagic.check(trainer)) == ["leftover-ddp-hooks"]
    with ftmagic.guard():
        assert trainer.train().global_step == 3


def test_arguments_built_before_it_and_a_trainer_inside(tiny_model, stray):
    stray()
    old = sft_trainer(tiny_model, **REENTRANT)
    with ftmagic.guard() as guard:
        type(old)(old.model, old.args, train_dataset=old.train_dataset).train()
    assert guard.report.settings["distribution"].observed == "one process"


def test_a_world_size_that_would_hang_is_hidden(tiny_model):
    os.environ.update(launcher_variables(world_size=2))
    with ftmagic.guard():
        assert "WORLD_SIZE" not in os.environ
        assert sft_trainer(tiny_model).train().global_step == 3


def test_state_that_newer_arguments_wiped_is_given_back(tiny_model):
    trainer = sft_trainer(tiny_model)
    SFTConfig("other", use_cpu=True, bf16=False)
    with pytest.raises(AttributeError, match="distributed_type"):
        trainer.train()
    with ftmagic.guard() as guard:
        assert trainer.train().global_step == 3
    assert fixes(guard) == {"accelerator-state-reset"}


def test_checkpointing_that_cuts_the_graph_is_made_non_reentrant(tiny_model):
    def has_learnt(trainer):
        return all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)

    (stock := own.with_a_cut_graph(tiny_model)).train()
    with ftmagic.guard() as guard:
        (guarded := own.with_a_cut_graph(tiny_model)).train()
    assert (has_learnt(stock), has_learnt(guarded), fixes(guard)) == (False, True, {"gc-no-grads"})


@pytest.mark.parametrize("wraps", [False, True])
def test_a_hosts_wrapper_is_bypassed_and_put_back(tiny_model, monkeypatch, wraps):
    calls = []
    monkeypatch.setattr(Trainer, "train", wrapper := own.patch_like_databricks(calls, wraps))
    with ftmagic.guard() as guard:
        sft_trainer(tiny_model).train()
    assert (calls, Trainer.train) == ([], wrapper)
    assert "dbruntime.huggingface_patches" in finding(guard.report, "train-wrapped").message
    sft_trainer(tiny_model).train()
    assert calls == [True]


def test_a_wrapper_that_cannot_be_unwrapped_is_reported_and_left(tiny_model, monkeypatch):
    hidden, calls = [Trainer.train], []

    def patched_fit_function(self, *args, **kwargs):
        calls.append(self)
        return hidden[0](self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "train", patched_fit_function)
    with ftmagic.guard() as guard:
        (trainer := sft_trainer(tiny_model)).train()
    assert (complaints(guard.report), calls[-1]) == (["train-wrapped"], trainer)


def test_an_error_finding_stops_it_unless_ignored(tiny_model):
    twice = with_lora(with_lora(base_model(tiny_model)), target_modules=["q_proj"])
    trainer = own.plain_trainer(tiny_model, twice)
    with pytest.raises(ftmagic.RunError, match="--ignore adapter-keys-missing"), ftmagic.guard():
        trainer.train()
    assert trainer.state.global_step == 0
    with ftmagic.guard(ignore=["adapter-keys-missing"]):
        assert trainer.train().global_step == 3


@pytest.mark.parametrize("lost", ["trainer_state.json", "optimizer.pt"])
def test_a_torn_checkpoint_is_refused_and_the_last_whole_one_named(tiny_model, lost):
    def build():
        return sft_trainer(tiny_model, save_strategy="steps", save_steps=1)

    (unbroken := build()).train()
    shutil.rmtree("out/checkpoint-3")
    Path("out/checkpoint-2", lost).unlink()
    with pytest.raises(ftmagic.RunError, match="out/checkpoint-1'") as caught, ftmagic.guard():
        build().train(resume_from_checkpoint=True)
    assert [each.id for each in caught.value.findings] == ["checkpoint-incomplete"]
    with suppress(FileNotFoundError):  # the fault: a crash, or else other weights
        (stock := build()).train(resume_from_checkpoint="out/checkpoint-2")
    assert not torch.equal(weights(stock), weights(unbroken))
    with ftmagic.guard() as guard:
        (resumed := build()).train("out/checkpoint-1")
    assert complaints(guard.report) == []
    assert torch.equal(weights(resumed), weights(unbroken))


def test_a_subclasss_own_train_runs_once_after_the_panel(tiny_model, capsys):
    trainer = sft_trainer(tiny_model)

    class Theirs(type(trainer)):
        def train(self, **options):
            print("THEIRS")
            return super().train(**options)

    trainer.__class__ = Theirs
    with ftmagic.guard():
        trainer.train()
    printed = capsys.readouterr().out
    assert (printed.count("READY"), printed.count("THEIRS")) == (1, 1)
    assert printed.index("READY") < printed.index("THEIRS")


@pytest.mark.parametrize("raised", [ValueError, KeyboardInterrupt])
def test_afterwards_all_is_as_it_was(tiny_model, stray, raised):
    class Raising(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise raised

    def state():
        return dict(os.environ), type(os.environ), dict(vars(Trainer)), list(sys.meta_path)

    stray()
    before = state()
    with ftmagic.guard():
        with ftmagic.guard():
            pass
        assert "LOCAL_RANK" not in os.environ
        with pytest.raises(raised), ftmagic.guard():
            sft_trainer(tiny_model, parts={"callbacks": [Raising]}).train()
    assert state() == before


def test_a_variable_that_the_user_sets_inside_stays():
    os.environ["THEIRS_TO_REMOVE"] = "1"
    with ftmagic.guard():
        os.environ.update(THEIRS="1")
        del os.environ["THEIRS_TO_REMOVE"]
    assert (os.environ["THEIRS"], "THEIRS_TO_REMOVE" in os.environ) == ("1", False)


@pytest.mark.slow
def test_a_real_launch_keeps_its_ranks_and_is_cured_within_them(tiny_model):
    Path("script.py").write_text(
        f"""
import json, os, pathlib, ftmagic
with ftmagic.guard() as guard:
    from tests.support.own import REENTRANT, sft_trainer, weights
    trainer = sft_trainer({str(tiny_model)!r}, **REENTRANT)
    trainer.train()
    result = [trainer.args.world_size, weights(trainer).sum().item(), guard.report.to_dict()]
    pathlib.Path(os.environ["RANK"]).write_text(json.dumps(result))
"""
    )
    port = launcher_variables(2)["MASTER_PORT"]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "script.py"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    first, second = (json.loads(Path(rank).read_text()) for rank in "01")
    assert first[:2] == second[:2] == [2, first[1]]
    assert first[2]["observed"]["wrapper"] == "DistributedDataParallel"
    assert [f["id"] for f in first[2]["findings"] if f["level"] == "fixed"] == ["gc-reentrant-ddp"]
    assert result.stdout.count("READY") == 1


def test_load_model_gives_what_a_trainer_needs_whatever_rank_is_set(tiny_model, stray):
    stray()
    os.environ["LOCAL_RANK"] = "3"
    stream = torch.get_rng_state()
    model, tokenizer = ftmagic.load_model(tiny_model, precision="fp32", lora={"r": 4})
    assert torch.equal(stream, torch.get_rng_state())
    with ftmagic.guard() as guard:
        sft_trainer(tiny_model, model, tokenizer=tokenizer).train()
    assert complaints(guard.report) == []
    assert guard.report.settings["quantization"].observed == "4bit"
    assert guard.report.settings["lora"].asked == "r 4, alpha 32"
    with pytest.raises(ftmagic.FtmagicError, match="Did you mean `q_proj`"):
        ftmagic.load_model(tiny_model, lora={"targets": ["qproj"]})


class Interrupting(TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs):
        raise KeyboardInterrupt


@pytest.mark.gpu
@pytest.mark.parametrize("cause", ["adapters in fp16", "an interrupt"])
def test_on_a_gpu_a_trainer_that_stopped_within_a_scaled_step_trains(tiny_model, cause):
    model, tokenizer = ftmagic.load_model(tiny_model, precision="fp16")
    trainer = sft_trainer(tiny_model, model, tokenizer=tokenizer, use_cpu=False, fp16=True)
    dtype = torch.float16 if cause == "adapters in fp16" else torch.float32
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.requires_grad else parameter.data
    trainer.add_callback(Interrupting)
    with pytest.raises(ValueError if dtype == torch.float16 else KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupting)
    with ftmagic.guard():
        assert trainer.train().global_step == 3


@pytest.mark.gpu(real=True)
def test_on_a_gpu_a_stray_rank_and_16_bit_adapters_are_cured(tiny_model, stray):
    stray()
    model, tokenizer = ftmagic.load_model(tiny_model, precision="fp16")
    for parameter in model.parameters():
        parameter.data = parameter.data.half() if parameter.requires_grad else parameter.data
    options = {"use_cpu": False, "fp16": True, **REENTRANT}
    trainer = sft_trainer(tiny_model, model, tokenizer=tokenizer, **options)
    with pytest.raises((RuntimeError, ValueError)):
        trainer.train()
    with ftmagic.guard() as guard:
        assert trainer.train().global_step == 3
    assert fixes(guard) >= {"stray-distributed-env", "fp16-scaler-dtype"}
