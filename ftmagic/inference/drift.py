"""Whether a table is answered so unlike the labelled rows that the data must have changed."""

from collections.abc import Mapping

import numpy as np
from scipy import stats

# Large tables make any difference significant, so it must also be large.
_LEVEL, _FAR_FEWER, _LEAST_MOVE, _LEAST_RATIO = 0.001, 0.85, 0.03, 1.5


def are_far_fewer(answered: int, rows: int, answered_then: int, rows_then: int) -> bool:
    chance = stats.hypergeom.cdf(answered, rows + rows_then, answered + answered_then, rows)
    return bool(answered * rows_then < _FAR_FEWER * answered_then * rows and chance < _LEVEL)


def moved_shares(now: Mapping[str, int], then: Mapping[str, int]) -> dict[str, tuple[float, float]]:
    """The labels whose share has moved, by Fisher's exact test, with their shares now and then."""
    labels = list({**then, **now})
    ours, theirs = (np.array([side.get(each, 0) for each in labels]) for side in (now, then))
    if not (ours.sum() and theirs.sum()):
        return {}
    pooled = stats.hypergeom(ours.sum() + theirs.sum(), ours + theirs, ours.sum())
    chances = 2 * len(labels) * np.minimum(pooled.cdf(ours), pooled.sf(ours - 1))
    shares = np.stack([ours / ours.sum(), theirs / theirs.sum()])
    gaps = np.ptp(shares, axis=0)
    is_large = (gaps >= _LEAST_MOVE) & (shares.max(0) >= _LEAST_RATIO * shares.min(0))
    moved = (n for n in np.argsort(-gaps) if is_large[n] and chances[n] < _LEVEL)
    return {labels[n]: (shares[0, n], shares[1, n]) for n in moved}
