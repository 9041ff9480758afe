"""A run's calibration. It comes with the closing scores, or else is fitted once and stored."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from ftmagic.data.examples import evaluation_examples, some_of
from ftmagic.inference.calibrating import calibrate, has_confidences
from ftmagic.inference.evaluator import as_scored
from ftmagic.recipe.derived import method_of
from ftmagic.runs.held_model import held_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.outputs import output_of

Working = Callable[[str, str], AbstractContextManager[object]]

_MOST_ROWS = 200
_known: dict[tuple[str, str], Calibration | None] = {}


def calibration_of(run: Watch, working: Working) -> Calibration | None:
    """None without an evaluation set. `working` shows the pass, if one is needed."""
    if not has_confidences(run.task):
        return None
    if (key := (run.manifest.uid, run.weights_name)) not in _known:
        scores = run.folder.scores() if run.state.status == "finished" else None
        stored = (scores and scores.calibration) or run.folder.calibration(run.weights_name)
        _known[key] = stored or _fit_and_store(run, working)
    return _known[key]


def _fit_and_store(run: Watch, working: Working) -> Calibration | None:
    task, every = run.task, evaluation_examples(run.folder, run.facts, method_of(run.recipe).rows)
    known = [it for each in every if (it := as_scored(task, each)).reference is not None]
    if not (examples := some_of(known, _MOST_ROWS)):
        return None
    with (
        working("Calibrating", "Fitting the confidences to the evaluation rows, once…"),
        held_model(run).predictor(task, output_of(task, constrain=True)) as predictor,
    ):
        calibration = calibrate(task, predictor.predict(examples), examples)
    if calibration:
        with suppress(OSError):  # its folder may be read-only
            run.folder.write_calibration(run.weights_name, calibration)
    return calibration
