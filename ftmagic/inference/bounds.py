"""The lowest threshold at which a share of right answers is proven, by exact binomial tests.

Thresholds are tested from the strictest down, as in Learn then Test (Angelopoulos et al., 2021),
and a test that passes hands its significance level on. So that one confident mistake does not end
the search, the level is shared among a few starting points (Wiens' fallback procedure). The chance
that any false promise passes is then still the level.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats

LEVEL = 0.05
"""The chance of a false promise that is accepted."""
MOST_ROWS_ESTIMATED = 100_000

_MOST_STARTS, _MARGIN = 3, 1e-4


def fewest_rows(target: float, level: float = LEVEL) -> int:
    """How many answers prove the target if none of them is wrong."""
    return math.ceil(math.log(level) / math.log(target))


def lower_bound(wrong: Any, rows: Any) -> Any:
    """Clopper and Pearson's one-sided bound on the share that is right."""
    return np.nan_to_num(stats.beta.ppf(LEVEL, rows - wrong, wrong + 1))


@dataclass(frozen=True)
class Trials:
    """Independent rows that count towards a promise, the surest first."""

    sureness: Any
    are_wrong: Any

    @classmethod
    def of(cls, sureness: Any, are_right: Any) -> "Trials":
        order = np.argsort(-np.asarray(sureness, float), kind="stable")
        return cls(np.asarray(sureness, float)[order], ~np.asarray(are_right, np.bool_)[order])

    @cached_property
    def cuts(self) -> Any:
        """The numbers of rows that a threshold can answer. Equally sure rows go together."""
        is_last = np.append(self.sureness[:-1] > self.sureness[1:], True)
        return np.flatnonzero(is_last[: len(self.sureness)]) + 1

    def wrong_among(self, answered: Any) -> Any:
        return self.are_wrong.cumsum()[answered - 1]

    def threshold_for(self, answered: int) -> float:
        """Just above the surest row that is held back, so that rounding does not let that in."""
        if answered == len(self.sureness):
            return 0
        last, following = self.sureness[answered - 1 : answered + 1]
        return float(following + min((last - following) / 2, _MARGIN))

    def most_proven(self, target: float) -> int:
        """How many of the rows can be answered with the target proven. 0 where none can."""
        cuts, starts = self.cuts, self._starts(target)
        are_due = np.bincount(np.searchsorted(cuts, starts), minlength=len(cuts) + 1)
        p_values = stats.binom.cdf(self.wrong_among(cuts), cuts, 1 - target)
        level, proven = 0.0, 0
        for answered, p_value, due in zip(cuts.tolist(), p_values.tolist(), are_due, strict=False):
            level += LEVEL * due / len(starts)
            level, proven = (level, answered) if level and p_value <= level else (0, proven)
        return proven

    def highest_target(self, below: float) -> float | None:
        """The highest whole percentage that can be proven instead."""
        targets = (percent / 100 for percent in range(math.ceil(100 * below) - 1, 0, -1))
        return next((each for each in targets if self.most_proven(each)), None)

    def rows_needed(self, target: float) -> int | None:
        """An estimate: the number of such rows at which the target passes, if they err as these do.

        None where the surest rows fall short of the target themselves.
        """
        rows, errors = len(self.sureness), np.append(0, self.are_wrong.cumsum())
        count = max(rows, fewest_rows(target) - 1)
        while rows and (count := math.ceil(1.05 * count)) <= MOST_ROWS_ESTIMATED:
            starts = np.array(self._starts(target, count))
            # A few rows without a mistake say little of many, so half a mistake is added.
            seen = np.ceil(starts * rows / count).astype(int)
            rates = (errors[seen] + 0.5 * (seen >= fewest_rows(target))) / seen
            p_values = stats.binom.cdf(np.round(rates * starts), starts, 1 - target)
            if p_values.min() <= LEVEL / len(starts):
                return count
        return None

    def _starts(self, target: float, rows: int | None = None) -> list[int]:
        """A half, a quarter and an eighth of the rows, as far as so few could prove anything."""
        rows = len(self.sureness) if rows is None else rows
        halves = [rows >> n for n in range(1, _MOST_STARTS + 1)]
        usable = [it for n, it in enumerate(halves, 1) if it >= fewest_rows(target, LEVEL / n)]
        return usable or [fewest_rows(target)]
