"""How much of each source a run takes: its `sample` and its `weight`."""

import random
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


def sampled(items: Iterable[T], count: int, seed: int) -> Iterator[T]:
    """Reservoir sampling, in the items' own order. Only `random()` is the same in every Python."""
    draw = random.Random(seed).random
    kept: list[tuple[int, T]] = []
    for number, item in enumerate(items):
        if number < count:
            kept.append((number, item))
        elif (slot := int(draw() * (number + 1))) < count:
            kept[slot] = number, item
    return (item for _, item in sorted(kept, key=lambda each: each[0]))


def times_in_an_epoch(weights: "NDArray[np.float64]", seed: int) -> "NDArray[np.intp]":
    """Whole numbers for each row. A weight of 1.5 takes every row once, and half of them twice."""
    import numpy as np

    times, rng = weights.astype(np.intp), np.random.RandomState(seed)
    for weight in np.unique(weights[weights != times]):
        rows = rng.permutation(np.flatnonzero(weights == weight))
        times[rows[: max(round(weight % 1 * len(rows)), int(weight < 1))]] += 1
    return times
