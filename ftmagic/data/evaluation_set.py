"""Which rows are held out of training."""

import numpy as np
from numpy.typing import NDArray

AUTO_SHARE = 0.05
AUTO_MOST = 200
AUTO_FROM = 100


def choose_evaluation_set(
    digests: NDArray[np.uint64], asked: str | float, seed: int
) -> tuple[NDArray[np.bool_], str]:
    """A mask over the rows, and the reason. Equal rows have equal digests, and stay together."""
    nothing = np.zeros(len(digests), dtype=bool)
    if asked == "none":
        return nothing, "as asked"
    distinct = np.unique(digests)
    if isinstance(asked, float):
        count, reason = max(1, round(asked * len(distinct))), f"{asked * 100:g}% of the rows"
    elif isinstance(asked, int):
        if asked >= len(distinct):
            return nothing, f"{asked:,} would leave no row to train on"
        count, reason = asked, "as asked"
    elif len(distinct) < AUTO_FROM:
        return nothing, f"fewer than {AUTO_FROM} different rows, so none is spared"
    else:
        count = min(AUTO_MOST, round(AUTO_SHARE * len(distinct)))
        reason = f"{AUTO_SHARE:.0%} of the rows, at most {AUTO_MOST}"
    count = min(count, len(distinct) - 1)
    chosen = np.random.RandomState(seed).permutation(len(distinct))[: max(count, 0)]
    return np.isin(digests, distinct[chosen]), reason
