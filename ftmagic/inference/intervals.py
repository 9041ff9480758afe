"""A score's 95% interval, that of the difference between two, and what such a difference shows."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats
from scipy.sparse import csr_array

from ftmagic.records.scores import FEWEST_ROWS, Outcome, Score
from ftmagic.tasks.metrics import Counts, Metric, Sums, ratio, ratio_or_zero

_RESAMPLES, _Z = 1000, 1.959964
# Where the interval of a difference reaches further than this, the rows tell too little.
_WIDEST_GAP = 0.15

Bounds = tuple[float, float]


def by_group(counts: Counts, groups: Sequence[str]) -> Counts:
    """The counts with each group's rows summed, since those are right or wrong together."""
    numbers: dict[object, int] = {}
    own = [numbers.setdefault(group or row, len(numbers)) for row, group in enumerate(groups)]
    if len(numbers) == len(groups):
        return counts
    return csr_array((np.ones(len(own)), (own, np.arange(len(own))))) @ counts


def score_of(metric: Metric, counts: Counts) -> Score:
    value = metric.of(counts)
    rows = int((abs(counts) @ np.ones(counts.shape[1]) > 0).sum())
    if math.isnan(value) or not rows:
        bounds = math.nan, math.nan
    elif _is_right_or_wrong(metric, counts) or (metric.scale.is_share and value in (0, 1)):
        bounds = _wilson(value, rows)
    elif _is_a_mean(metric, counts):
        bounds = _student(counts[counts[:, 1] > 0, 0])
    else:
        bounds = _middle(_resampled(metric, counts), value)
    return Score(value=value, low=bounds[0], high=bounds[1])


def difference(metric: Metric, first: Counts, second: Counts) -> Score:
    """The first score less the second.

    Both are resampled alike, so what makes a row hard for both does not count as noise.
    """
    if not metric.needs_references:  # a function of the user's may pass rows over
        first, second = (it[first[:, 1] * second[:, 1] > 0] for it in (first, second))
    value = metric.of(first) - metric.of(second)
    are_means = _is_a_mean(metric, first) and np.array_equal(first[:, 1], second[:, 1])
    if math.isnan(value):
        bounds = math.nan, math.nan
    elif are_means and first[:, 1].any():
        gains = (first - second)[first[:, 1] > 0, 0]
        is_binary = _is_right_or_wrong(metric, first) and _is_right_or_wrong(metric, second)
        bounds = _adjusted_wald(gains) if is_binary else _student(gains, unvaried=(value, value))
    else:
        bounds = _middle(_resampled(metric, first) - _resampled(metric, second), value)
    return Score(value=value, low=bounds[0], high=bounds[1])


def outcome_of(metric: Metric, ours: Counts, theirs: Counts) -> Outcome:
    rows = ours.shape[0] if metric.needs_references else (ours[:, 1] * theirs[:, 1] > 0).sum()
    if rows < FEWEST_ROWS:
        return "unclear"
    higher, lower = (ours, theirs) if metric.scale.higher_is_better else (theirs, ours)
    gain = difference(metric, higher, lower)
    if gain.low > 0 or gain.high < 0:
        return "better" if gain.low > 0 else "worse"
    unit = 1 if metric.scale.is_bounded else abs(metric.of(theirs))
    return "alike" if gain.high <= _WIDEST_GAP * unit else "unclear"


def _is_a_mean(metric: Metric, counts: Counts) -> bool:
    return metric.score in (ratio, ratio_or_zero) and bool(np.isin(counts[:, 1], (0, 1)).all())


def _is_right_or_wrong(metric: Metric, counts: Counts) -> bool:
    """Resampling would call ten right out of ten a certainty."""
    could_be = metric.scale.is_share or not metric.needs_references
    return could_be and _is_a_mean(metric, counts) and bool(np.isin(counts[:, 0], (0, 1)).all())


def _wilson(share: float, rows: int) -> Bounds:
    interval = stats.binomtest(round(share * rows), rows).proportion_ci(method="wilson")
    return min(float(interval.low), share), max(float(interval.high), share)


def _student(values: Sums, unvaried: Bounds = (math.nan, math.nan)) -> Bounds:
    """Values that are all alike do not show how others would vary."""
    if np.ptp(values) <= 1e-12 * np.abs(values).max():
        return unvaried
    low, high = stats.t.interval(0.95, len(values) - 1, values.mean(), stats.sem(values))
    return float(max(low, values.min())), float(min(high, values.max()))


def _adjusted_wald(gains: Sums) -> Bounds:
    """Bonett and Price's interval for paired shares, which adds one row won and one row lost."""
    rows = len(gains) + 2
    won, lost = (float((gains * side > 0).sum() + 1) / rows for side in (1, -1))
    spread = _Z * math.sqrt((won + lost - (won - lost) ** 2) / rows)
    return max(won - lost - spread, -1), min(won - lost + spread, 1)


def _resampled(metric: Metric, counts: Counts) -> Sums:
    draw, rows, columns = np.random.RandomState(0), counts.shape[0], counts.T
    weights = (
        np.bincount(draw.randint(rows, size=rows), minlength=rows) for _ in range(_RESAMPLES)
    )
    return np.array([metric.score(columns @ each) for each in weights])


def _middle(scores: Sums, value: float) -> Bounds:
    if not len(known := scores[~np.isnan(scores)]):
        return value, value
    low, high = np.quantile(known, [0.025, 0.975])
    return min(float(low), value), max(float(high), value)
