"""Runs that end badly, and what is compared of them."""

from pathlib import Path

import pytest

import ftmagic
from ftmagic.api.views.front_end import working
from ftmagic.records.checkpoints import checkpoints_of
from ftmagic.records.folder import RunFolder
from ftmagic.runs.calibration import calibration_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from tests.support import forks
from tests.support.kernels import wait_until


def watch_of(run):
    return Watch(RunFolder(run.path))


def state_of(run):
    """What the events in the run's folder add up to."""
    return watch_of(run).state


def model_of(run):
    """The loaded model with which the run answers."""
    return held_model(watch_of(run))


def outcome(run):
    history = run.history.drop(columns=["seconds", "memory_bytes"]).to_json(double_precision=15)
    return (run.adapter / "adapter_model.safetensors").read_bytes(), history


def failing(asked, **options):
    with pytest.raises(ftmagic.RunError) as caught:
        ftmagic.train(asked, **options)
    return caught.value.result


def whole_steps(run):
    return [each.step for each in checkpoints_of(RunFolder(run.path)) if each.is_complete()]


def paused(forked, asked, step=5, until="go"):
    forked.faults += [(forks.pause_before_step, step, str(Path(until).absolute()))]
    run = ftmagic.train(asked, background=True)
    wait_until(Path(f"{until}.reached").exists)
    return run


def calibrated(run, confidences):
    """What `predict` makes of a model's own confidences."""
    calibration = calibration_of(run._watch, working)
    return calibration.answer(confidences).tolist() if calibration else confidences
