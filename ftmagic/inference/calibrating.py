"""Fitting a model's `Calibration` to its answers on rows that it has not seen."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy import optimize

from ftmagic.serving.calibration import Calibration, Platt, log_odds
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import Task, items_of, tags_in
from ftmagic.tasks.metrics import is_same_answer

_BINS, _FOLDS = 10, 5
# How far the slope's logarithm and the intercept are expected to lie from a model's own.
_PRIOR_SPREADS = np.array([0.3, 0.7])


def has_confidences(task: Task) -> bool:
    return task.kind in ("label", "tags") or bool(task.fields)


def calibrate(
    task: Task, predictions: Sequence[Prediction], examples: Sequence[Example]
) -> Calibration | None:
    """The examples have their references as the task writes them."""
    pairs = [
        (prediction, example)
        for prediction, example in zip(predictions, examples, strict=True)
        if None not in (prediction.confidence, example.reference)
    ]
    if not (pairs and has_confidences(task)):
        return None
    raw = np.array([each.confidence for each, _ in pairs])
    are_right = np.array([is_same_answer(task, it.text or "", row) for it, row in pairs])
    is_binary = task.kind == "label" and len(task.label_counts) == 2
    unseen, folds = np.empty(len(pairs)), np.arange(len(pairs)) % _FOLDS
    for own in (folds == fold for fold in range(_FOLDS)):
        unseen[own] = _fitted(raw[~own], are_right[~own], is_binary)(raw[own])
    parts = np.array([part for pair in pairs for part in _parts(task, *pair)]).reshape(-1, 2)
    return Calibration(
        answer=_fitted(raw, are_right, is_binary),
        part=None
        if task.kind == "label"
        else _fitted(parts[:, 0], parts[:, 1], task.kind == "tags"),
        rows=len(pairs),
        confidence=unseen.mean(),
        accuracy=are_right.mean(),
        error=calibration_error(unseen, are_right),
        label_counts=labels_given(task, (each.text for each, _ in pairs)),
    )


def calibration_error(confidences: Any, are_right: Any) -> float:
    bins = np.minimum(np.multiply(confidences, _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, np.subtract(confidences, are_right))).sum() / len(bins))


def labels_given(task: Task, answers: Iterable[str | None]) -> Counter[str]:
    given = [each for each in answers if each is not None]
    if task.kind == "tags":
        return Counter(tag for each in given for tag in tags_in(each, task.tag_style.separator))
    return Counter(given if task.kind == "label" else ())


def _fitted(confidences: Any, are_right: Any, keeps_one_half: bool) -> Platt:
    """Where one half decides between yes and no, it stays one half."""
    odds, signs = log_odds(confidences), 2 * np.asarray(are_right, float) - 1

    def loss(guess: Any) -> float:
        margins = signs * (np.exp(guess[0]) * odds + guess[1])
        return float(np.logaddexp(0, -margins).sum() + np.square(guess / _PRIOR_SPREADS).sum() / 2)

    bounds = [(-4, 2), (0, 0) if keeps_one_half else (-10, 10)]
    log_slope, intercept = optimize.minimize(loss, np.zeros(2), bounds=bounds).x
    return Platt(slope=np.exp(log_slope), intercept=intercept)


def _parts(task: Task, prediction: Prediction, example: Example) -> Iterator[tuple[float, bool]]:
    """The probability of each tag that was given, or of each field, and whether it was right."""
    chances, texts = prediction.probabilities or {}, (prediction.text, example.reference)
    if task.kind == "tags":
        due = labels_given(task, texts[1:])
        yield from ((chances[tag], tag in due) for tag in labels_given(task, texts[:1]))
    elif task.fields:
        ours, theirs = (it if isinstance(it := parsed(t or ""), dict) else {} for t in texts)
        for name, chance in chances.items():
            yield chance, items_of(ours.get(name)) == items_of(theirs.get(name))
