"""Choosing rows to set aside: how many, and in what units, so that none leaks across."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ftmagic.data.near_duplicates import Links

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Units = NDArray[np.intp]
"""For each row a number, which it shares with the rows that must stay on its side."""

AUTO_FROM = 100
_USUAL_SHARE, _LARGEST_SHARE, _FEWEST = 0.1, 0.2, 60
_ROWS_A_LABEL, _RARE_ROWS = 20, 100


def size_for(asked: str | float, prompts: Digests, answers: Digests, most: int) -> tuple[int, str]:
    """The number of different prompts to set aside, and why. `most` are affordable."""
    firsts = np.unique(prompts, return_index=True)[1]
    total = len(firsts)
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
    wishes = {"a tenth of the prompts": _USUAL_SHARE * total, f"at least {_FEWEST}": _FEWEST}
    members = np.unique(answers[firsts], return_counts=True)[1]
    if 1 < len(members) <= total / 2:
        wishes[f"{_ROWS_A_LABEL} for each different answer"] = _ROWS_A_LABEL * len(members)
        rare_share = 1 - members.max() / total
        wishes[f"enough for {_RARE_ROWS} of the rarer answers"] = _RARE_ROWS / rare_share
    wish = max(wishes, key=wishes.__getitem__)
    limits = {
        wish: wishes[wish],
        "a fifth of the prompts": _LARGEST_SHARE * total,
        "as many as are quickly predicted": most,
    }
    reason = min(limits, key=limits.__getitem__)
    return round(limits[reason]), reason


def units_of(prompts: Digests, alike: Links, groups: Digests | None) -> Units:
    """Rows with the same prompt, nearly the same, or the same group belong together.

    Where that would chain much of the table into one unit, the weaker ties are let go.
    """
    same, in_groups = _links(prompts), [] if groups is None else [_links(groups)]
    units = _components(len(prompts), [same, alike, *in_groups])
    firm = _components(len(prompts), in_groups or [same])
    is_chained = np.bincount(units)[units] > max(_USUAL_SHARE * len(units), _ROWS_A_LABEL)
    return np.unique(np.where(is_chained, firm + len(units), units), return_inverse=True)[1]


def _links(keys: Digests) -> Links:
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.stack([firsts[inverse], np.arange(len(keys))])


def _components(rows: int, links: list[Links]) -> Units:
    pairs = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(pairs.shape[1], np.bool_), tuple(pairs)), shape=(rows, rows))
    return np.asarray(connected_components(graph, directed=False)[1] if rows else [], np.intp)


@dataclass(frozen=True)
class Rows:
    """What decides each row's side."""

    prompts: Digests
    answers: Digests
    units: Units
    moments: NDArray[np.float64] | None = None

    def choose(self, count: int, seed: int, among: Mask) -> Mask:
        """About `count` different prompts, in whole units, and never all of `among`."""
        rows, chosen = np.flatnonzero(among), np.zeros(len(among), np.bool_)
        if not (count and len(rows)):
            return chosen
        if self.moments is None:
            return among & np.isin(self.units, self._at_random(count, seed, rows))
        # Rows of one date stay together, and the earliest date is left.
        moments = np.sort(self.moments[rows])
        cut = moments[-min(count, len(rows))]
        return np.asarray(among & (self.moments >= cut) & (self.moments > moments[0]))

    def _at_random(self, count: int, seed: int, rows: Units) -> list[int]:
        """Units in an order of which every start has the answers in their proportions."""
        units, firsts, repeats = np.unique(self.units[rows], return_index=True, return_counts=True)
        distinct = rows[np.unique(self.prompts[rows], return_index=True)[1]]
        sizes = np.maximum(np.bincount(self.units[distinct], minlength=units[-1] + 1)[units], 1)
        answers = self.answers[rows[firsts]]
        _, strata, members = np.unique(answers, return_inverse=True, return_counts=True)
        draw = np.random.RandomState(seed)
        order = np.lexsort((draw.permutation(len(units)), strata))
        rank = np.arange(len(units)) - (members.cumsum() - members)[strata[order]]
        place = np.empty(len(units))
        place[order] = (rank + draw.rand(len(members))[strata[order]]) / members[strata[order]]
        # A label's only prompt is needed in training, and a very common one would swamp the rest.
        is_needed = (members[strata] == 1) & (2 * len(members) <= len(units))
        place += is_needed | (repeats > max(count, np.median(repeats)))
        chosen, left = [], count
        for index in np.argsort(place)[:-1]:
            if sizes[index] <= left:
                chosen.append(int(units[index]))
                left -= sizes[index]
            if not left:
                break
        return chosen or ([int(units[sizes.argmin()])] if len(units) > 1 else [])
