import json
import os
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import ftmagic
from tests.support.tiny import OF_METHOD

pytestmark = pytest.mark.usefixtures("in_process")


def losses_in(folder):
    log = json.loads(Path(folder, "output", "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in log if "loss" in entry]


@pytest.mark.slow
def test_the_script_gives_the_runs_losses_without_ftmagic(recipe):
    """Over epochs whose last step is short, with evaluations, a warm-up and the fast path."""
    keys = {"max_steps": 8, "batch_size": 5, "learning_rate": 5e-3, "eval_data": 0.25}
    trainer = {"warmup_steps": 0.25, "lr_scheduler_type": "cosine", "weight_decay": 0.1}
    run = ftmagic.train(recipe(**keys, system="Be 'brief'.", trainer=trainer, checkpointing=[1]))
    script = run.export("script", "repeat.py")
    assert not script.differences

    # Without `site`, an editable install is out of sight.
    environ = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
    python = [sys.executable, "-S"]
    absent = subprocess.run([*python, "-c", "import ftmagic"], env=environ, capture_output=True)
    assert b"No module named 'ftmagic'" in absent.stderr
    ran = subprocess.run([*python, script], env=environ, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    assert losses_in("repeat_files") == pytest.approx(run.history.loss.tolist(), abs=1e-4)
    assert "8 losses differ from the run's by at most" in ran.stdout
    with pytest.raises(ftmagic.FtmagicError, match="overwrites nothing"):
        run.export("script", "repeat.py")


@pytest.mark.parametrize("lora", ["none", {"r": 4, "targets": ["q_proj", "up_proj"]}], ids=str)
def test_a_continued_run_starts_where_it_did(recipe, lora):
    keys = {"lora": lora, "quantization": "none", "learning_rate": 1e-3}
    first = ftmagic.train(recipe(**keys))
    second = ftmagic.train(recipe(**keys, model=first, trainer={"per_device_train_batch_size": 2}))
    script = second.export("script")
    runpy.run_path(str(script))
    assert losses_in(script.path.parent) == pytest.approx(second.history.loss.tolist(), abs=1e-4)


def test_what_cannot_be_repeated_is_said(recipe):
    dropping = ftmagic.train(recipe(lora={"dropout": 0.1}, max_steps=1))
    assert "dropout draws other masks" in repr(dropping.export("script"))
    with pytest.raises(ftmagic.FtmagicError, match="this one is DPO"):
        ftmagic.train(recipe(**OF_METHOD["dpo"], max_steps=1)).export("script")
