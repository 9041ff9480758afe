"""Whatever ends a run, running it again gives the adapter of an unbroken one, bit for bit."""

import json
import os
import pickle
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy
import pytest
import torch
from transformers.trainer import safe_globals

import ftmagic
from ftmagic.models.libraries import reading_any_numpy
from ftmagic.runs.worker.job import Job
from tests.support import forks
from tests.support.kernels import wait_until
from tests.support.reports import errors, finding
from tests.support.runs import failing, outcome, paused, state_of, whole_steps
from tests.support.tiny import OF_METHOD, colour_rows, things

# Four steps an epoch, so that resuming meets both the middle and the end of one.
KEYS = {"max_steps": 11, "batch_size": 3, "lora": {"dropout": 0.2}, "learning_rate": 3e-3}
KEYS |= {"eval_data": 0.25, "save_every": 2, "trainer": {"warmup_steps": 3}}
# How often a run is at each kind of moment, at least.
TIMES = {"backward": 13, "local save": 15, "copy": 40, "list": 5, "prune": 3, "event": 5}

_unbroken = {}


def pytest_generate_tests(metafunc):
    if "moment" in metafunc.fixturenames:
        chance, kinds = random.Random(0), forks.MOMENTS * 10
        moments = [(k, chance.randint(1, TIMES.get(k, 4))) for k in kinds]
        metafunc.parametrize("moment", moments[: metafunc.config.getoption("kills")], ids=str)


@pytest.fixture
def unbroken(recipe, forked):
    if not _unbroken:
        never_saved = recipe(**KEYS | {"save_every": "1h"})
        _unbroken["outcome"] = outcome(ftmagic.train(never_saved, name="unbroken"))
    return _unbroken["outcome"]


def test_after_a_kill(recipe, forked, unbroken, moment):
    forked.faults = [(forks.kill_at, *moment)]
    killed = failing(recipe(**KEYS))
    assert "was killed" in finding(killed.report, "worker-failed").message
    newest = max(whole_steps(killed), default=None)
    run = ftmagic.train(recipe(**KEYS))
    assert (run.path, state_of(run).began_after or None) == (killed.path, newest)
    assert outcome(run) == unbroken
    assert killed.status == "finished"
    assert not list(run.path.glob("attempts/*/checkpoints/*"))


@pytest.mark.parametrize("gaps", [[], [0.2, 0.2], [2.3]], ids=["once", "quickly", "again later"])
def test_after_an_interrupt(recipe, forked, unbroken, gaps):
    presses = 2 if sum(gaps) > 2 else 1

    def press():
        wait_until(Path("go.reached").exists)
        wait_until(lambda: len(ftmagic.open_run("run").history) == 4)
        for gap in (0.5, *gaps):  # the first is for the cell to see as much
            time.sleep(gap)
            os.kill(os.getpid(), signal.SIGINT)
        wait_until(lambda: list(Path().glob("**/stop")))
        if presses == 1:
            time.sleep(0.3)
            Path("go").touch()

    forked.faults = [(forks.pause_before_step, 5, str(Path("go").absolute()))]
    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        ftmagic.train(recipe(**KEYS))
    stopped = caught.value.result
    assert (stopped.status, whole_steps(stopped)) == ("stopped", [5, 4] if presses == 1 else [4, 2])
    assert len(stopped.generate(["sky?"], max_new_tokens=2)) == 1
    run = ftmagic.train(recipe(**KEYS))
    assert f"Resuming after step {6 - presses}, with the stored plan" in repr(run.report)
    assert outcome(run) == unbroken


def test_from_a_copy_on_a_volume_on_another_machine(
    recipe, forked, unbroken, tmp_path, monkeypatch
):
    volume = tmp_path / "volume"
    forked.faults = [(forks.kill_at, "copy", 25)]
    shutil.copytree(failing(recipe(**KEYS)).path.parents[1], volume)
    shutil.rmtree("ftmagic-runs")
    forks.be_a_volume(volume)
    forked.always = [(forks.be_a_volume, volume)]
    for refused in (
        lambda: (volume / "a").open("ab"),
        lambda: (volume / "run").rename(volume / "b"),
    ):
        with pytest.raises(OSError, match="not supported"):
            refused()
    monkeypatch.setattr("platform.node", lambda: "another-machine")
    run = ftmagic.train(recipe(**KEYS, output=volume))
    assert outcome(run) == unbroken
    assert finding(run.report, "checkpoint-incomplete").level == "fixed"
    assert run.export("merged", volume / "model").same_answers


def test_a_checkpoint_that_the_mount_damaged_is_passed_over(recipe, forked, unbroken):
    forked.faults = [(forks.kill_at, "backward", 9)]
    killed = failing(recipe(**KEYS))
    newest, before = whole_steps(killed)
    (file,) = killed.path.glob(f"attempts/*/checkpoints/*{newest}/optimizer.pt")
    file.write_bytes(bytes(file.stat().st_size))
    run = ftmagic.train(recipe(**KEYS))
    assert (state_of(run).began_after, outcome(run)) == (before, unbroken)


def test_a_full_disk_leaves_the_last_checkpoint_intact(recipe, forked, unbroken):
    forked.faults = [(forks.fill_the_disk, 6)]
    full = failing(recipe(**KEYS))
    assert (errors(full.report), whole_steps(full)) == (["output-unwritable"], [4, 2])
    assert outcome(ftmagic.train(recipe(**KEYS))) == unbroken


def test_an_execution_key_resumes_the_run_with_a_new_plan(recipe, forked):
    forked.faults = [(forks.kill_at, "backward", 9)]
    killed = failing(recipe(**KEYS))
    run = ftmagic.train(recipe(**KEYS, checkpointing="on"))
    assert (run.path, run.report.settings["checkpointing"].observed) == (killed.path, "on")
    assert "a new plan: the recipe asks for another" in " ".join(repr(run.report).split())


def test_a_branch_that_moved_on_does_not_change_a_resumed_run(recipe, forked, hub, tiny_model):
    name = hub.add("tests/moving", tiny_model)
    forked.faults = [(forks.kill_at, "backward", 9)]
    first = failing(recipe(**KEYS, model=name)).report.to_dict()["model"]["commit"]
    hub.add(name, shutil.copytree(tiny_model, Path("later").absolute()), earlier=tiny_model)
    assert ftmagic.train(recipe(**KEYS, model=name)).report.to_dict()["model"]["commit"] == first


@pytest.mark.parametrize(
    "keys",
    [OF_METHOD["dpo"], OF_METHOD["grpo"], {"lora": "none"}, {"special_tokens": ["sky", "blue"]}],
    ids=["dpo", "grpo", "whole", "tokens"],
)
def test_each_method_resumes_after_a_kill(recipe, forked, keys):
    def result(run):
        history = run.history.drop(columns=["seconds", "memory_bytes"])
        return next(run.adapter.glob("*model.safetensors")).read_bytes(), history.to_json()

    asked = recipe(**keys, max_steps=5, learning_rate=1e-3, save_every=2, eval_data=0.25)
    expected = result(ftmagic.train(asked, "unbroken"))
    forked.faults = [(forks.kill_at, "backward", 7)]
    assert whole_steps(failing(asked)) == [2]
    resumed = ftmagic.train(asked)
    assert (result(resumed), finding(resumed.report, "resume-stale-run").level) == (expected, "ok")


def test_a_cell_whose_rows_have_changed_says_why_it_does_not_resume(recipe, forked):
    Path("rows.json").write_text(json.dumps(colour_rows()))
    forked.faults = [(forks.kill_at, "backward", 7)]
    stopped = failing(recipe(**KEYS, data="rows.json"))
    Path("rows.json").write_text(json.dumps(colour_rows()[1:]))
    run = ftmagic.train(recipe(**KEYS, data="rows.json"))
    assert stopped.path.name in finding(run.report, "rows-changed").message
    other = ftmagic.train(recipe(**KEYS | {"max_steps": 1}, data="rows.json"))
    assert "rows-changed" not in [each.id for each in other.report.findings]


def test_checkpoints_are_saved_by_time(recipe, forked):
    forked.faults = [(forks.kill_at, "backward", 10)]
    assert whole_steps(failing(recipe(**KEYS | {"save_every": "0.001s"})))[:2] == [6, 5]


def test_a_second_cell_joins_a_running_run_and_starts_no_worker(recipe, forked, unbroken):
    first, workers = paused(forked, recipe(**KEYS)), len(forked.started)
    assert first.status == "running"
    assert "attach run" in repr(first)
    with pytest.raises(ftmagic.FtmagicError, match="still running"):
        first.generate(["a"])
    threading.Timer(1, Path("go").touch).start()
    second = ftmagic.train(recipe(**KEYS))
    assert (second.path, len(forked.started)) == (first.path, workers)
    assert outcome(first.wait()) == unbroken


def test_kernels_that_start_at_the_same_moment_share_one_worker(recipe, forked):
    runs = []
    threads = [
        threading.Thread(target=lambda: runs.append(ftmagic.train(recipe(), background=True)))
        for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(runs) == 4
    assert len({run.wait().path for run in runs}) == len(forked.started) == 1


def test_a_dead_worker_is_not_running_and_waiting_raises(recipe, forked):
    run = paused(forked, recipe(**KEYS))
    opened = ftmagic.open_run("run")
    shutil.copytree(run.path, "copy")
    assert (opened.status, ftmagic.open_run("copy").status) == ("running", "failed")
    forked.end_all()
    assert opened.status == run.status == "failed"
    with pytest.raises(ftmagic.RunError, match="killed"):
        opened.wait()
    assert not Path(
        json.loads((run.path / "attempts/001/request.json").read_text())["scratch"]
    ).exists()


def test_a_run_whose_kernel_has_gone_is_resumed_and_not_joined(recipe, forked, unbroken):
    first = paused(forked, recipe(**KEYS))
    request = first.path / "attempts/001/request.json"
    fields = json.loads(request.read_text())
    gone = {"background": False, "kernel": fields["kernel"] | {"started": -99}}
    request.write_text(json.dumps(fields | gone))
    threading.Timer(1, Path("go").touch).start()
    run = ftmagic.train(recipe(**KEYS))
    assert (state_of(run).began_after, outcome(run)) == (5, unbroken)


def test_a_worker_whose_folder_was_deleted_exits_and_leaves_a_new_run_alone(recipe, forked):
    first = paused(forked, recipe(**KEYS))
    shutil.rmtree(first.path)
    run = ftmagic.train(recipe(**KEYS))
    files = sorted(run.path.rglob("*"))
    Path("go").touch()
    forked.started[0].join(60)
    assert (run.path, forked.started[0].exitcode) == (first.path, 0)
    assert sorted(run.path.rglob("*")) == files


def test_a_stopped_runs_card_tells_of_its_checkpoint(recipe, forked):
    forked.faults = [(forks.kill_at, "list", 2)]
    export = failing(recipe(**KEYS)).export("adapter")
    card = (export.path / "README.md").read_text()
    assert "2 of 11 steps" in card
    assert "evaluation loss" not in card  # which was scored after step 3
    assert not list(export.path.glob("*.pt"))


def test_stop_saves_and_waits(recipe, forked):
    run = paused(forked, recipe(**KEYS))
    threading.Timer(1, Path("go").touch).start()
    assert (run.stop().status, whole_steps(run)) == ("stopped", [5, 4])
    assert run.wait().status == "stopped"


def test_another_machine_waits_out_a_silence_and_the_old_worker_gives_way(
    recipe, forked, unbroken, monkeypatch
):
    paused(forked, recipe(**KEYS))
    old = forked.started[-1]
    monkeypatch.setattr("platform.node", lambda: "another-machine")
    assert ftmagic.open_run("run").status == "running"
    heard = time.time() - state_of(ftmagic.open_run("run")).heard_at
    monkeypatch.setattr("ftmagic.runs.watch.SILENCE_SECONDS", heard + 2)
    run = ftmagic.train(recipe(**KEYS))
    Path("go").touch()
    old.join(60)
    assert (old.exitcode, outcome(ftmagic.open_run(run.path))) == (0, unbroken)
    assert not list(run.path.glob("attempts/*/checkpoints/*"))


@pytest.mark.usefixtures("in_process")
class TestWhichRunARecipeHas:
    def test_a_finished_one_is_shown_and_left_untouched(self, recipe, capsys):
        def files():
            return {p: p.stat().st_mtime_ns for p in Path("ftmagic-runs").rglob("*")}

        first, before = ftmagic.train(recipe()), files()
        Path("rows.jsonl").write_text("\n".join(map(json.dumps, colour_rows())))
        capsys.readouterr()
        how = {"checkpointing": "on", "save_every": 9, "trainer": {"logging_steps": 5}}
        again = ftmagic.train(recipe(data="rows.jsonl", batch_size="auto", **how))
        assert (again.path, files()) == (first.path, before)
        assert "run already existed" in capsys.readouterr().out

    def test_a_change_or_fresh_gives_a_new_one(self, recipe, tiny_model):
        model = shutil.copytree(tiny_model, Path("model"))
        runs = [
            ftmagic.train(recipe(model=model, max_steps=1, **keys)) for keys in ({}, {"seed": 1})
        ]
        runs.append(ftmagic.train(recipe(model=model, max_steps=1, data=colour_rows()[1:])))
        runs.append(ftmagic.train(recipe(model=model, max_steps=1), fresh=True))
        assert ftmagic.train(recipe(model=model, max_steps=1)).path == runs[-1].path
        weights = bytearray((model / "model.safetensors").read_bytes())
        weights[-4] ^= 1
        (model / "model.safetensors").write_bytes(weights)
        runs.append(ftmagic.train(recipe(model=model, max_steps=1)))
        assert len({run.path for run in runs}) == 5
        assert all(run.adapter.exists() for run in runs)
        with pytest.raises(ftmagic.FtmagicError, match="gone or has changed"):
            runs[0].generate(["a"])

    def test_a_finished_one_survives_the_loss_of_its_last_event(self, recipe, monkeypatch):
        run = ftmagic.train(recipe())
        max(run.path.glob("attempts/001/events/*")).write_text("")
        monkeypatch.setattr("ftmagic.runs.watch._LAUNCH_SECONDS", 0)
        assert ftmagic.open_run(run.path).adapter == ftmagic.train(recipe()).adapter == run.adapter

    def test_one_is_found_by_name_or_folder_or_says_why_not(self, recipe):
        run = ftmagic.train(recipe(output="elsewhere"), name="router")
        for way in ("router", f"router/{run.path.name}", run.path, "elsewhere/router"):
            assert ftmagic.open_run(way).history.equals(run.history)
        with pytest.raises(ftmagic.FtmagicError, match="Did you mean `router`"):
            ftmagic.open_run("ruoter")
        for text, words in (('{"format": 99}', "Upgrade"), ("{", "not a whole run")):
            (run.path / "run.json").write_text(text)
            with pytest.raises(ftmagic.FtmagicError, match=words):
                ftmagic.open_run("router")

    def test_another_continues_from_its_adapter(self, recipe, shell):
        first = ftmagic.train(
            recipe(max_steps=30, learning_rate=5e-3, lora={"r": 4}, eval_data=0.25)
        )
        shell.push({"run": first, "rows": colour_rows()})
        cell = (
            "%%finetune\nmodel: $run\ndata: $rows\nmax_steps: 2\nprecision: fp32\neval_data: 0.25"
        )
        shell.run_cell(cell).raise_error()
        second = shell.user_ns["run"]
        assert state_of(second).held_out[0].loss == state_of(first).held_out[-1].loss
        assert second.report.settings["lora"].asked.startswith("r 4")
        shell.run_cell(cell).raise_error()
        assert shell.user_ns["run"].path == second.path != first.path
        assert "line 7: `lora` differs" in str(
            shell.run_cell(cell + "\nlora: {r: 8}").error_in_exec
        )
        shell.run_cell(cell.replace("finetune", "finetune --fresh")).raise_error()
        assert shell.user_ns["run"].path != second.path
        assert shell.user_ns["run"].history.loss.equals(second.history.loss)
        shutil.rmtree(first.path)
        assert len(second.generate(["sky?"])) == 1


def test_a_random_state_of_the_other_numpy_is_read():
    path, names = Path("rng_state.pth"), (b"numpy.core.", b"numpy._core.")
    torch.save(numpy.arange(3, dtype="uint32"), path, _use_new_zipfile_serialization=False)
    own, other = names if names[0] in path.read_bytes() else reversed(names)
    path.write_bytes(path.read_bytes().replace(own, other))
    with safe_globals(), pytest.raises(pickle.UnpicklingError):
        torch.load(path)
    with reading_any_numpy(), safe_globals():
        assert torch.load(path).tolist() == [0, 1, 2]


@pytest.mark.usefixtures("in_process")
def test_a_run_goes_on_with_what_was_decided_when_the_rules_have_changed(recipe, monkeypatch):
    asked = recipe(data=things(110, 0), max_steps=None, batch_size=44, metrics="none")
    whole = ftmagic.train(asked, "whole")
    with monkeypatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt):
            ftmagic.train(asked, "stopped")
    monkeypatch.setattr("ftmagic.data.holding_out._LARGEST_SHARE", 0.1)
    monkeypatch.setattr("ftmagic.preflight.planning.decide._MOST_EPOCHS", 2)
    monkeypatch.setattr("ftmagic.preflight.planning.decide._STEPS_PER_WARMUP_STEP", 2)
    replanned = asked.model_copy(update={"checkpointing": "on"})
    resumed = ftmagic.train(replanned, "stopped")
    assert resumed.history.loss.tolist() == pytest.approx(whole.history.loss.tolist(), abs=1e-5)
    anew = ftmagic.plan(asked).to_dict()
    assert (anew["data"]["eval_rows"], anew["plan"]["updates"]) == (11, 6)
