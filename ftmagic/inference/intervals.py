"""95% intervals: of a score, and of the difference between two scores on the same rows."""

import math

import numpy as np
from scipy.stats import binomtest

from ftmagic.records.scores import Score
from ftmagic.tasks.metrics import Counts, Metric

_RESAMPLES, _Z = 1000, 1.959964


def _score(value: float, low: float, high: float) -> Score:
    return Score(value=value, low=low, high=high)


def score_of(metric: Metric, counts: Counts) -> Score:
    value = metric.score(counts.sum(0))
    if _is_right_or_wrong(metric, counts) or (metric.scale.is_share and value in (0, 1)):
        return _score(value, *_wilson(value, len(counts)))
    return _score(value, *_middle(_resampled(metric, counts), value))


def difference(metric: Metric, first: Counts, second: Counts) -> Score:
    """Both are resampled alike, so what makes a row hard for both does not count as noise."""
    value = metric.score(first.sum(0)) - metric.score(second.sum(0))
    if _is_right_or_wrong(metric, first):
        return _score(value, *_adjusted_wald(first[:, 0] - second[:, 0]))
    return _score(value, *_middle(_resampled(metric, first) - _resampled(metric, second), value))


def _is_right_or_wrong(metric: Metric, counts: Counts) -> bool:
    """Resampling would call ten right out of ten a certainty."""
    return metric.scale.is_share and counts.shape[1] == 2 and bool((counts[:, 1] == 1).all())


def _wilson(share: float, rows: int) -> tuple[float, float]:
    interval = binomtest(round(share * rows), rows).proportion_ci(method="wilson")
    return min(float(interval.low), share), max(float(interval.high), share)


def _adjusted_wald(gains: Counts) -> tuple[float, float]:
    """Bonett and Price's interval for paired shares, which adds one row won and one row lost."""
    rows = len(gains) + 2
    won, lost = (float((gains * side > 0).sum() + 1) / rows for side in (1, -1))
    spread = _Z * math.sqrt((won + lost - (won - lost) ** 2) / rows)
    return max(won - lost - spread, -1), min(won - lost + spread, 1)


def _resampled(metric: Metric, counts: Counts) -> Counts:
    draw, rows = np.random.RandomState(0), len(counts)
    weights = (
        np.bincount(draw.randint(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES)
    )
    return np.array([metric.score(each @ counts) for each in weights])


def _middle(scores: Counts, value: float) -> tuple[float, float]:
    if not len(known := scores[~np.isnan(scores)]):
        return value, value
    low, high = np.quantile(known, [0.025, 0.975])
    return min(float(low), value), max(float(high), value)
