"""Two CPU processes over gloo, by real torchrun and by a real local Spark session."""

import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import ftmagic
from ftmagic.records.folder import Attempt
from ftmagic.runs.launch import distribute
from ftmagic.runs.worker.flow import work
from ftmagic.runs.worker.job import Job
from tests.support.kernels import wait_until
from tests.support.reports import complaints, errors, finding
from tests.support.runs import watch_of
from tests.support.tiny import OF_METHOD

# The last step of an epoch has one row, and so leaves a rank without any.
KEYS = {"max_steps": 5, "batch_size": 11, "learning_rate": 3e-3, "eval_data": 0.25}
LOSSES = ["loss", "eval_loss", "tokens"]


@pytest.fixture
def alone(monkeypatch):
    def train(asked):
        with monkeypatch.context() as patch:
            patch.setattr("ftmagic.runs.start.start_worker", lambda it, *_: work(Job(it)))
            return ftmagic.train(asked, "alone").history[LOSSES]

    return train


@pytest.fixture
def warm_ranks(warm, monkeypatch):
    """torchrun takes its interpreter from this variable."""
    monkeypatch.setenv("PYTHON_EXEC", str(warm.path))


def processes_of(run):
    def names_it(process):
        return str(run.path) in " ".join(process.info["cmdline"] or ())

    return [each for each in psutil.process_iter(["cmdline"]) if names_it(each)]


def assert_the_same(run, expected):
    assert set(complaints(run.report)) <= {"held-out-loss-rising", "labels-rare"}  # of few rows
    assert (run.history[LOSSES] - expected).abs().max().max() < 1e-4
    assert len(run.history) == len(expected)


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.parametrize("method", ["sft", "dpo", "kto"])
def test_two_processes_give_the_losses_of_one(recipe, alone, method):
    keys = KEYS | OF_METHOD[method]
    run = ftmagic.train(recipe(**keys, devices=2))
    assert_the_same(run, alone(recipe(**keys)))
    assert run.report.settings["distribution"].observed == "2 processes"
    assert processes_of(run) == []


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_and_the_cell_resumes_it(recipe, alone, warm, monkeypatch):
    keys = KEYS | {"max_steps": 40, "save_every": 5, "learning_rate": 3e-4}
    run = ftmagic.train(recipe(**keys, devices=2), background=True)
    wait_until(lambda: any(run.path.glob("attempts/001/checkpoints/*/whole.json")), 120)
    (second,) = (each for each in processes_of(run) if each.environ().get("RANK") == "1")
    second.send_signal(signal.SIGKILL)
    with pytest.raises(ftmagic.RunError, match="Rank 1 died"):
        run.wait()
    assert processes_of(run) == []

    monkeypatch.setenv("PYTHON_EXEC", str(warm.path))
    resumed = ftmagic.train(recipe(**keys, devices=2))
    assert (resumed.path, "Resumed" in repr(resumed)) == (run.path, True)
    assert (resumed.history[LOSSES] - alone(recipe(**keys))).abs().max().max() < 1e-3


@pytest.mark.usefixtures("warm_ranks")
def test_a_rank_that_fails_ends_the_run_with_its_own_error(recipe):
    def score(completions, trainer_state):
        import torch.distributed

        if trainer_state.global_step == 2 and torch.distributed.get_rank() == 1:
            raise ValueError("only here")
        return [len(set(each)) for each in completions]

    with pytest.raises(ftmagic.RunError) as caught:
        ftmagic.train(recipe(**OF_METHOD["grpo"] | {"rewards": [score], "devices": 2}))
    run = caught.value.result
    assert (errors(run.report), len(run.history)) == (["reward-failed"], 2)
    assert finding(run.report, "reward-failed").message.startswith("On rank 1: The reward `score`")
    assert processes_of(run) == []


@pytest.mark.usefixtures("warm_ranks")
@pytest.mark.slow
def test_a_stop_saves_and_a_killed_supervisor_takes_its_ranks_along(recipe):
    asked = recipe(max_steps=10_000, devices=2)
    run = ftmagic.train(asked, background=True)
    wait_until(lambda: len(run.history), 120)
    assert (run.stop().status, int(run.adapter.name)) == ("stopped", len(run.history))

    saved, run = len(run.history), ftmagic.train(asked, background=True)
    wait_until(lambda: len(run.history) > saved, 120)
    os.kill(watch_of(run).attempt.worker().pid, signal.SIGKILL)
    wait_until(lambda: not processes_of(run), 60)
    assert run.status == "failed"


@pytest.mark.full_stack
@pytest.mark.usefixtures("spark", "warm_ranks")
@pytest.mark.parametrize("launcher", ["spark", "spark-executors"])
@pytest.mark.slow
def test_through_spark(recipe, alone, launcher):
    run = ftmagic.train(recipe(**KEYS, devices=2, launcher=launcher))
    assert_the_same(run, alone(recipe(**KEYS)))
    assert run.report.settings["distribution"].observed == "2 processes"


@pytest.fixture
def sharding_ranks(warm, monkeypatch):
    python = Path("python").absolute()
    python.write_text(f'#!/bin/sh\nexec {warm.path} -m tests.support.sharding_on_cpu "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("PYTHON_EXEC", str(python))


@pytest.mark.full_stack
@pytest.mark.usefixtures("sharding_ranks")
@pytest.mark.parametrize(
    ("strategy", "method", "keys"),
    [
        ("fsdp", "dpo", {"lora": "none"}),
        ("fsdp", "kto", {"quantization": "none"}),
        ("zero2", "kto", {"quantization": "none"}),
        ("zero3", "dpo", {"lora": "none"}),
        ("zero3", "sft", {"quantization": "none"}),
    ],
)
@pytest.mark.slow
def test_a_sharded_method_gives_the_figures_of_one_process(recipe, alone, strategy, method, keys):
    if strategy != "fsdp" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    keys = KEYS | OF_METHOD[method] | keys | {"learning_rate": 3e-4, "max_steps": 3}
    split = {"per_device_train_batch_size": 5}
    run = ftmagic.train(recipe(**keys, devices=2, strategy=strategy, trainer=split))
    assert_the_same(run, alone(recipe(**keys)))
    figures = (
        each.history.filter(regex="margin|grad") for each in (run, ftmagic.open_run("alone"))
    )
    assert np.allclose(*figures, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.full_stack
@pytest.mark.usefixtures("sharding_ranks")
@pytest.mark.parametrize("keys", [{"lora": "none"}, {"quantization": "none", "checkpointing": [1]}])
@pytest.mark.slow
def test_fsdp_gives_the_losses_of_one_process_and_resumes(recipe, alone, keys):
    keys = KEYS | keys | {"max_steps": 16, "learning_rate": 3e-4}
    sharded = recipe(**keys, devices=2, strategy="fsdp", trainer={"per_device_train_batch_size": 5})
    run = ftmagic.train(sharded, background=True)
    wait_until(lambda: len(run.history) or run.status != "running", 120)
    assert run.stop().status == "stopped", run.report
    run = ftmagic.train(sharded)
    assert_the_same(run, alone(recipe(**keys)))
    assert run.generate(["sky?"]) == ftmagic.open_run("alone").generate(["sky?"])


def test_spark_needs_a_session(recipe, monkeypatch):
    monkeypatch.setattr("ftmagic.runs.launch.active_session", lambda: None)
    with pytest.raises(ftmagic.FtmagicError, match="needs a Spark session"):
        ftmagic.train(recipe(devices=2, launcher="spark"))
    monkeypatch.setitem(sys.modules, "pyspark", None)
    monkeypatch.setattr("ftmagic.data.readers.objects.active_session", lambda: None)
    for keys in ({"devices": 2, "launcher": "spark"}, {"data": "table:main.default.tickets"}):
        with pytest.raises(ftmagic.FtmagicError, match="pip install pyspark"):
            ftmagic.train(recipe(**keys))
    assert not any(Path().iterdir())


@pytest.mark.full_stack
def test_sparks_job_is_cancelled_once_the_run_is_over(spark):
    sleep, jobs = time.sleep, spark.sparkContext.statusTracker().getActiveJobsIds
    waiting = SimpleNamespace(
        spark=spark,
        run=lambda *_: spark.sparkContext.parallelize([60], 1).foreach(sleep),
    )
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as supervisor:
        distribute(waiting, Attempt(Path("attempt")), supervisor, {}, b"")
        wait_until(jobs)
    wait_until(lambda: not jobs(), seconds=30)
