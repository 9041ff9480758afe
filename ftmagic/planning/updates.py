"""Which rows make each update, and how an update is split to fit in memory.

The first depends only on the number of rows, the seed and `batch_size`. The second can then be
anything, and the run stays the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Schedule:
    rows: int
    batch_size: int
    seed: int

    @property
    def updates_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def epoch(self, number: int) -> Iterator[list[int]]:
        # RandomState, because numpy promises that its stream never changes.
        order = np.random.RandomState([self.seed, number]).permutation(self.rows)
        for start in range(0, self.rows, self.batch_size):
            yield order[start : start + self.batch_size].tolist()

    def updates(self, total: int) -> Iterator[list[int]]:
        return islice((rows for number in count() for rows in self.epoch(number)), total)


@dataclass(frozen=True)
class Splitter:
    most_tokens: int
    """Padding included. A longer row goes alone."""
    most_rows: int

    def split(self, lengths: Sequence[int]) -> list[list[int]]:
        """Positions in `lengths`, longest first, so that rows of a length are padded together."""
        groups: list[list[int]] = []
        for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
            group = groups[-1] if groups else []
            rows = len(group) + 1
            if group and rows <= self.most_rows and rows * lengths[group[0]] <= self.most_tokens:
                group.append(position)
            else:
                groups.append([position])
        return groups


def heaviest_micro_batch(
    schedule: Schedule, total: int, splitter: Splitter, lengths: NDArray[np.int32]
) -> list[int]:
    """Of all that the run will meet, the rows of the micro-batch with the most padded tokens."""
    heaviest: list[int] = []
    most = (0, 0)
    for rows in schedule.updates(total):
        row_lengths = lengths[rows].tolist()
        for group in splitter.split(row_lengths):
            longest = row_lengths[group[0]]
            if (weight := (len(group) * longest, longest)) > most:
                most, heaviest = weight, [rows[position] for position in group]
    return heaviest
