"""Confidences that mean what they say: of the answers at 90%, nine in ten are right."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ftmagic.messages import Record
from ftmagic.serving.predictor import Prediction

_NEARLY_ZERO, _BISECTIONS = 1e-15, 40


def log_odds(probabilities: Any) -> Any:
    inside = np.clip(probabilities, _NEARLY_ZERO, 1 - _NEARLY_ZERO)
    return np.log(inside) - np.log1p(-inside)


class Platt(Record):
    """Platt scaling. Its slope is positive, so the order of the confidences stays."""

    slope: float = 1
    intercept: float = 0

    def __call__(self, probabilities: Any) -> Any:
        return np.exp(-np.logaddexp(0, -self.slope * log_odds(probabilities) - self.intercept))


class Calibration(Record):
    """What was fitted on a run's evaluation rows, and how well it fits them."""

    answer: Platt
    part: Platt | None = None
    """For a tag or a field. None where an answer is one label."""
    rows: int
    confidence: float
    accuracy: float
    error: float
    """The expected calibration error over ten bins, of rows that the fit did not see."""
    label_counts: dict[str, int] = {}
    """How often the model gave each label or tag on those rows."""

    def applied(self, prediction: Prediction) -> Prediction:
        if prediction.confidence is None:
            return prediction
        confidence, chances = float(self.answer(prediction.confidence)), prediction.probabilities
        if chances and self.part:
            chances = dict(zip(chances, self.part([*chances.values()]).tolist(), strict=True))
        elif chances:
            chances = _tempered(chances, confidence)
        return replace(prediction, confidence=confidence, probabilities=chances)

    def __str__(self) -> str:
        return (
            f"calibrated on {self.rows:,} evaluation rows, of which {self.accuracy:.0%} were "
            f"right. The calibration error is {self.error:.1%}"
        )


def _tempered(chances: Mapping[str, float], highest: float) -> dict[str, float]:
    """The labels' probabilities at the temperature that gives the likeliest this one."""
    logs = np.log(np.maximum([*chances.values()], _NEARLY_ZERO))
    low, high = -10.0, 10.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        weights = np.exp((logs - logs.max()) * np.exp(middle))
        low, high = (middle, high) if 1 / weights.sum() < highest else (low, middle)
    return dict(zip(chances, (weights / weights.sum()).tolist(), strict=True))
