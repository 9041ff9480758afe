"""Which of the usable rows train, which evaluate, and which do neither since they would leak."""

from dataclasses import dataclass

import numpy as np

from ftmagic.data.earlier import seen_before
from ftmagic.data.evaluation_set import Mask, StoredSplit, choose_evaluation_set
from ftmagic.data.snapshot import all_rows
from ftmagic.data.statistics import RowStatistics
from ftmagic.recipe.recipe import Recipe, faults_left_out
from ftmagic.records.folder import RunFolder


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
