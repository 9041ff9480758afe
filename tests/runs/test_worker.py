"""The worker as a process: what reaches it, what does not, and how it ends."""

import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import ftmagic
from ftmagic.host.helper import child_environment
from tests.support.kernels import events_hold, launcher_variables, wait_until, write_recipe
from tests.support.mock_hub import MockHub
from tests.support.reports import errors, finding
from tests.support.tiny import colour_rows


@pytest.fixture
def long_run(tiny_model):
    """A CLI that is training, in a process group of its own as under a terminal or a kernel."""
    recipe = write_recipe(tiny_model, colour_rows(), "max_steps: 20000")
    command = [sys.executable, "-m", "ftmagic", "train", recipe, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as cli:
        (worker,) = wait_until(psutil.Process(cli.pid).children)
        yield cli, worker
        cli.kill()
        if worker.is_running():
            worker.kill()


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_stray_world_size_hangs_the_stock_stack_and_not_a_run(recipe, monkeypatch):
    stray = launcher_variables(world_size=2)
    script = "import transformers as t; t.TrainingArguments('o', use_cpu=True); print('built')"
    with subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | stray, stdout=subprocess.PIPE
    ) as stock:
        try:
            # It opens the rendezvous, and waits there for a second process.
            sockets = psutil.Process(stock.pid).net_connections
            wait_until(lambda: any(c.laddr.port == int(stray["MASTER_PORT"]) for c in sockets()))
            with pytest.raises(subprocess.TimeoutExpired):
                stock.wait(2)
        finally:
            stock.kill()
        assert stock.stdout.read() == b""

    os.environ.update(stray)
    run = ftmagic.train(recipe())
    assert run.status == "finished"
    assert "WORLD_SIZE=2" in finding(run.report, "stray-distributed-env").evidence
    assert len(run.generate(["sky?"], max_new_tokens=2)) == 1
    assert stray.items() <= os.environ.items()


def test_the_token_the_mirror_and_the_path_reach_it_and_the_token_is_not_kept(
    recipe, tiny_model, tmp_path, monkeypatch
):
    token, mirror = "a-secret-of-this-test", MockHub()
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "sitecustomize.py").write_text(
        "import os\nprint('found on the path:', os.environ['HF_TOKEN'])\n"
        "os.environ['LOCAL_RANK'] = '0'\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "added")
    os.environ.update(HF_TOKEN=token, HF_ENDPOINT=mirror.url)
    try:
        run = ftmagic.train(recipe(model=mirror.add("tests/private", tiny_model, token=token)))
    finally:
        mirror.close()
    assert run.report.settings["distribution"].observed == "one process"
    assert "found on the path: ***" in (run.path / "attempts/001/worker.log").read_text()
    files = [path for path in run.path.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]


def test_colabs_secret_is_handed_over(monkeypatch):
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "from-the-vault")
    assert "HF_TOKEN" not in child_environment(None)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    assert child_environment(None)["HF_TOKEN"] == "from-the-vault"


def test_a_broken_installation_is_reported_with_its_output(recipe, tmp_path, monkeypatch):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "torch.py").write_text("raise ImportError('libcudnn is missing')")
    monkeypatch.syspath_prepend(tmp_path / "broken")
    report = ftmagic.plan(recipe())
    assert errors(report) == ["worker-failed"]
    assert "libcudnn is missing" in finding(report, "worker-failed").evidence


def test_an_interrupt_in_training_saves_a_checkpoint(long_run):
    cli, worker = long_run
    wait_until(lambda: events_hold('"kind":"step"'))
    os.killpg(cli.pid, signal.SIGINT)
    result = json.loads(cli.communicate(timeout=60)[0])
    assert (cli.returncode, result["status"]) == (130, "stopped")
    assert (Path(result["adapter"]) / "adapter_model.safetensors").exists()
    assert is_gone(worker)


def test_an_interrupt_before_training_ends_it_at_once(long_run):
    cli, worker = long_run
    wait_until(lambda: worker.cpu_times().user > 0.5)
    os.killpg(cli.pid, signal.SIGINT)
    result = json.loads(cli.communicate(timeout=60)[0])
    assert (result["status"], result["adapter"], result["ok"]) == ("stopped", None, False)
    assert is_gone(worker)


def test_a_killed_worker_fails_the_run(long_run):
    cli, worker = long_run
    worker.kill()
    result = json.loads(cli.communicate(timeout=60)[0])
    assert (cli.returncode, result["status"]) == (1, "failed")
    assert "out of memory" in result["findings"][0]["message"]
    assert events_hold('"status":"failed"')


def test_a_worker_whose_parent_dies_saves_and_exits(long_run):
    cli, worker = long_run
    wait_until(lambda: events_hold('"kind":"step"'))
    cli.kill()
    wait_until(lambda: is_gone(worker))
    assert list(Path().glob("ftmagic-runs/run/*/attempts/001/checkpoints/*/whole.json"))
    assert ftmagic.open_run("run").status == "stopped"


@pytest.mark.parametrize("own", [None, "max_split_size_mb:64"])
def test_the_allocators_segments_expand_unless_the_user_has_chosen(recipe, monkeypatch, own):
    def start(attempt, *_):
        monkeypatch.setattr("sys.argv", ["worker", str(attempt.path)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        runpy.run_module("ftmagic.runs.worker", run_name="__main__")

    monkeypatch.setattr("ftmagic.runs.start.start_worker", start)
    os.environ.update({"PYTORCH_CUDA_ALLOC_CONF": own} if own else {})
    assert ftmagic.plan(recipe()).ok
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == (own or "expandable_segments:True")
