"""Which rows make each step, and how a step is split to fit in memory.

The first depends only on the number of rows, the seed and `batch_size`. The second can then be
anything, and the run stays the same.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from ftmagic.records.costs import StepShape
from ftmagic.records.data import NO_LOSS, TokenRow

_FEWEST_SEARCHED, _HEAVY_KEPT = 2000, 6
# Below this share of a step's tokens, a prefix saves less than attending to it apart costs.
_WORTHWHILE_PREFIX = 0.05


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
class MicroBatcher:
    most_tokens: int
    """The most tokens of a micro-batch, as computed: with any padding, and a shared prefix once.

    A longer row goes alone.
    """
    most_rows: int
    packs: bool = False
    most_padding: int | None = None

    def split(self, step: StepShape) -> list[list[int]]:
        """Positions in the step. Longest first, each row joins the first group that has room.

        Rows that start alike come one after another, so that they tend to stay together.
        """
        groups: list[list[int]] = []
        sizes: list[int] = []
        lengths, starts = step.lengths, [*map(step.start_of, range(len(step.lengths)))]
        for position in sorted(range(len(lengths)), key=lambda n: (starts[n], -lengths[n])):
            for index, group in enumerate(groups):
                shared = starts[position][1] * (starts[group[-1]] == starts[position])
                more = lengths[position] - shared if self.packs else lengths[group[0]]
                padding = lengths[group[0]] - lengths[position]
                if self.most_padding is not None and padding > self.most_padding:
                    continue
                if len(group) < self.most_rows and sizes[index] + more <= self.most_tokens:
                    group.append(position)
                    sizes[index] += more
                    break
            else:
                groups.append([position])
                sizes.append(lengths[position])
        return groups

    def tokens(self, step: StepShape, group: Sequence[int]) -> int:
        """The tokens that are computed for one group."""
        lengths = [step.lengths[position] for position in group]
        return sum(lengths) - step.saved_in(group) if self.packs else len(group) * max(lengths)

    def heaviest(self, updates: Sequence[StepShape]) -> tuple[int, list[int]]:
        """The index of the step, and the positions in it, of the largest micro-batch."""
        weighed = []
        for index, update in enumerate(updates):
            for group in self.split(update):
                weighed.append((self.tokens(update, group), update.lengths[group[0]], index, group))
        return max(weighed)[2:]


def heavy_updates(schedule: Schedule, total: int, lengths: NDArray[np.int32]) -> list[list[int]]:
    """The few with the most tokens, and one with the longest row that the run will meet."""
    updates = list(schedule.updates(min(total, max(schedule.updates_per_epoch, _FEWEST_SEARCHED))))
    each = lengths.tolist()
    with_longest = max(updates, key=lambda rows: max(each[row] for row in rows))
    heavy = sorted(updates, key=lambda rows: -sum(each[row] for row in rows))[:_HEAVY_KEPT]
    return heavy if with_longest in heavy else [*heavy, with_longest]


def share_of(lengths: Sequence[int], rank: int, ranks: int) -> list[int]:
    """One rank's positions. Longest first, each row goes to the rank with the fewest tokens."""
    loads, own = [0] * ranks, []
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        taker = loads.index(min(loads))
        loads[taker] += lengths[position]
        if taker == rank:
            own.append(position)
    return sorted(own)


def sides_of(row: TokenRow) -> list[TokenRow]:
    """The row, and for a pair also its rejected answer."""
    if "rejected_ids" not in row:
        return [row]
    return [row, {"input_ids": row["rejected_ids"], "labels": row["rejected_labels"]}]


def shape_of(rows: Sequence[TokenRow]) -> StepShape:
    if not rows or "rejected_ids" not in rows[0]:
        return shape_of_sequences(rows)
    pairs = [shape_of_sequences(sides_of(row)) for row in rows]
    return StepShape(
        lengths=[sum(each.lengths) for each in pairs],
        trained=[sum(each.trained) for each in pairs],
        pairs=[(each.prefix, each.lengths[0], each.lengths[1]) for each in pairs],
    )


def shape_of_sequences(rows: Sequence[TokenRow]) -> StepShape:
    lengths = [len(row["input_ids"]) for row in rows]
    trained = [len(row["labels"]) - row["labels"].count(NO_LOSS) for row in rows]
    columns = zip(*(row["input_ids"] for row in rows), strict=False)
    alike = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
    alike = min([alike, *(row["text_before"] for row in rows if "text_before" in row)])
    # A position that predicts a label stays with its row, as each may have another to predict.
    labelled = (
        i for row in rows for i, label in enumerate(row["labels"][: alike + 1]) if label != NO_LOSS
    )
    prefix = max(min(alike, min(labelled, default=alike + 1) - 1, min(lengths, default=0) - 1), 0)
    is_worthwhile = prefix * (len(rows) - 1) >= _WORTHWHILE_PREFIX * sum(lengths)
    return StepShape(lengths=lengths, trained=trained, prefix=prefix * is_worthwhile)
