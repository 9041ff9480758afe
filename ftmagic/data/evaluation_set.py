"""Which rows are held out of training."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]
StoredSplit = Callable[[NDArray[np.intp], Digests], Mask]
"""Which rows a run has set aside, given the usable rows' numbers and digests."""

AUTO_FROM, AUTO_MOST = 100, 200
_AUTO_SHARE, _AUTO_FEWEST, _LARGEST_SHARE = 0.1, 30, 0.2


def choose_evaluation_set(
    prompts: Digests, answers: Digests, asked: str | float, seed: int, is_spent: Mask | None = None
) -> tuple[Mask, str]:
    """A mask over the rows, and the reason. Rows with one prompt stay together, and answers that
    repeat keep their proportions. A row that `is_spent` has been trained on already."""
    distinct, firsts, sizes = np.unique(prompts, return_index=True, return_counts=True)
    total = len(distinct)
    usual = min(max(_AUTO_SHARE * total, _AUTO_FEWEST), _LARGEST_SHARE * total, AUTO_MOST)
    rule = (
        f"{_AUTO_SHARE:.0%} of the prompts, at least {_AUTO_FEWEST} or a fifth, at most {AUTO_MOST}"
    )
    count, reason = _count(total, asked, round(usual), rule)
    _, strata, members = np.unique(answers[firsts], return_inverse=True, return_counts=True)
    draw = np.random.RandomState(seed)
    order = np.lexsort((draw.permutation(total), draw.permutation(len(members))[strata]))
    if is_spent is not None:
        order = order[~np.isin(distinct, prompts[is_spent])[order]]
        if len(order) < count:
            count, reason = len(order), "the prompts that no earlier stage trained on"
    # A label's only prompt is needed in training, and a very common prompt would swamp the rest.
    is_needed = (members[strata] == 1) & (2 * len(members) <= total)
    free = order[(~is_needed & (sizes <= max(count, np.median(sizes) if total else 0)))[order]]
    free = free if len(free) >= count else order
    chosen = free[((np.arange(count) + 0.5) * len(free) / max(count, 1)).astype(int)]
    return np.isin(prompts, distinct[chosen]), reason


def _count(total: int, asked: str | float, usual: int, rule: str) -> tuple[int, str]:
    if asked == "none":
        return 0, "as asked"
    if isinstance(asked, float):
        count = min(max(1, round(asked * total)), max(total - 1, 0))
        return count, f"{asked * 100:g}% of the prompts"
    if isinstance(asked, int):
        fits = asked < total
        return asked * fits, "as asked" if fits else f"{asked:,} would leave no row to train on"
    if total < AUTO_FROM:
        return 0, f"fewer than {AUTO_FROM} different prompts, so none is spared"
    return usual, rule
