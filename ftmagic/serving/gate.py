"""The last step of a prediction: its confidence is calibrated, and a doubtful one is held back."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ftmagic.messages import Record
from ftmagic.serving.calibration import Calibration
from ftmagic.serving.familiarity import Familiarity
from ftmagic.serving.outputs import Output, output_of
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.task import Task

UNSURE = "The model is not sure enough."
UNFAMILIAR = "The row is unlike the training rows."


def is_held_back(prediction: Prediction) -> bool:
    return prediction.reason in (UNSURE, UNFAMILIAR)


class Gate(Record):
    calibration: Calibration | None = None
    familiarity: Familiarity | None = None
    least_confidence: float | None = None
    """The threshold. Without one, every row is answered."""
    sure_label: str | None = None
    """A label that is given at any confidence, since its mistakes do not touch the promise."""

    @property
    def abstains(self) -> bool:
        return self.least_confidence is not None

    def output_for(self, task: Task) -> Output:
        return output_of(task).under_a_threshold() if self.abstains else output_of(task)

    def applied(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[Prediction]:
        calibrated = map(self.calibration.applied, predictions) if self.calibration else predictions
        return list(map(self._judged, examples, calibrated) if self.abstains else calibrated)

    def disagreements(
        self, examples: Sequence[Example], own: Sequence[Prediction], gated: Sequence[Prediction]
    ) -> int | None:
        """How many rows this gate and another decide differently. None without a threshold."""
        if not self.abstains:
            return None
        pairs = zip(self.applied(examples, own), gated, strict=True)
        return sum(is_held_back(ours) != is_held_back(theirs) for ours, theirs in pairs)

    def sureness(self, prediction: Prediction) -> float:
        """What is held against the threshold."""
        return math.inf if prediction.text == self.sure_label else prediction.confidence or 0

    def _judged(self, example: Example, prediction: Prediction) -> Prediction:
        if prediction.text is None:
            return prediction
        prediction = replace(prediction, best_guess=prediction.text)
        if self.familiarity and not self.familiarity.knows(example):
            return replace(prediction, text=None, offsets=None, reason=UNFAMILIAR)
        if self.sureness(prediction) < (self.least_confidence or 0):
            return replace(prediction, text=None, offsets=None, reason=UNSURE)
        return prediction
