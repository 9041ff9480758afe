"""Which rows train, which evaluate, and which do neither because they would leak.

Stages may differ in method and system prompt, so a row counts by its prompt and its answer.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.examples import examples_in
from ftmagic.data.snapshot import all_rows, read_snapshot
from ftmagic.data.statistics import RowStatistics, digest_of, row_digest
from ftmagic.recipe.recipe import Recipe, faults_left_out
from ftmagic.records.data import Data
from ftmagic.records.folder import RunFolder
from ftmagic.serving.turns import Row

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]
StoredSplit = Callable[[NDArray[np.intp], Digests], Mask]
"""Which rows a run has set aside, given the usable rows' numbers and digests."""

AUTO_FROM, AUTO_MOST = 100, 200
_AUTO_SHARE, _AUTO_FEWEST, _LARGEST_SHARE = 0.1, 30, 0.2

Keys = NDArray[np.uint64]
"""For each row a digest of its prompt, and one of prompt and answer, or 0 without an answer."""

NO_KEYS: Keys = np.zeros((0, 2), np.uint64)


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


def training_keys(
    folder: RunFolder, recipe: Recipe, data: Data, split: StoredSplit | None
) -> Keys | None:
    """None where the run's record does not tell which rows were held out."""
    keys = _keys(read_snapshot(folder.rows("train")))
    is_used = ~np.isin(numbers := np.arange(len(keys)), data.left_out_numbers)
    if isinstance(recipe.eval_data, tuple) or not data.eval_rows:
        return keys[is_used]
    digests = np.fromiter(map(row_digest, all_rows(folder)), np.uint64)
    if not split or (is_held := split(numbers, digests)).sum() != data.eval_rows:
        return None
    return keys[is_used & ~is_held]


def earlier_keys(folder: RunFolder) -> Keys:
    return np.fromfile(folder.earlier_rows, np.uint64).reshape(-1, 2)


def seen_before(folder: RunFolder) -> NDArray[np.bool_]:
    """For each row of the snapshot, whether an earlier stage trained on it."""
    earlier, (prompts, answered) = earlier_keys(folder), _keys(all_rows(folder)).T
    return np.where(
        answered == 0,
        np.isin(prompts, earlier[:, 0]),
        np.isin(answered, earlier[:, 1]) | np.isin(prompts, earlier[earlier[:, 1] == 0, 0]),
    )


def _keys(rows: Iterable[Row]) -> Keys:
    return np.fromiter((part for row in rows for part in _key(row)), np.uint64).reshape(-1, 2)


def _key(row: Row) -> tuple[int, int]:
    for example in examples_in([row]):
        asked = example.prompt
        prompt = (
            asked
            if isinstance(asked, str)
            else [t["content"] for t in asked if t["role"] != "system"] + example.images
        )
        answer = example.reference
        return digest_of(prompt), 0 if answer is None else digest_of([prompt, answer])
    return 0, 0


@dataclass(frozen=True)
class Split:
    trains: Mask
    evaluates: Mask
    reason: str


def split_rows(
    recipe: Recipe, folder: RunFolder, statistics: RowStatistics, stored: StoredSplit | None
) -> Split:
    """A row on both sides leaves the training set, so that the scores are of the rows asked for.

    Leaks and repeats are noted in `statistics`.
    """
    left_out = faults_left_out(recipe)
    prompts, answers = np.frombuffer(statistics.prompts_and_answers, np.uint64).reshape(-1, 2).T
    is_spent = np.zeros(len(prompts), np.bool_)
    if folder.earlier_rows.exists():
        is_spent = seen_before(folder)[np.frombuffer(statistics.row_numbers, np.int32)]
    if isinstance(asked := recipe.eval_data, tuple):
        evaluates, reason = np.frombuffer(statistics.from_eval, np.bool_), "from `eval_data`"
    elif stored:
        numbers, digests = np.array(statistics.row_numbers), np.array(statistics.digests, np.uint64)
        evaluates, reason = stored(numbers, digests), "as this run began"
    else:
        avoided = is_spent if "seen_before" in left_out else None
        evaluates, reason = choose_evaluation_set(prompts, answers, asked, recipe.seed, avoided)
    trains, is_seen = ~evaluates, evaluates & is_spent
    if "seen_before" in left_out:
        evaluates = evaluates & ~is_seen
    pairs = prompts * np.uint64(3) + answers  # a digest of both, since it wraps around
    is_leaked = trains & np.isin(pairs, pairs[evaluates])
    if "leaked" in left_out:
        trains = trains & ~is_leaked
    statistics.note(
        {
            "duplicate": statistics.repeats(np.flatnonzero(trains)),
            "leaked": np.flatnonzero(is_leaked),
            "seen_before": np.flatnonzero(is_seen),
        },
        all_rows(folder),
    )
    return Split(trains, evaluates, reason)
