"""Which rows train, which evaluate, and which do neither because they would leak.

Stages may differ in method and system prompt, so a row counts by its prompt and its answer.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.examples import example_of, examples_in
from ftmagic.data.holding_out import Digests, Mask, Rows, size_for, units_of
from ftmagic.data.near_duplicates import near_duplicates
from ftmagic.data.snapshot import all_rows, read_snapshot
from ftmagic.data.statistics import RowStatistics, digest_of, row_digest
from ftmagic.recipe.derived import chooses_by_evaluation
from ftmagic.recipe.recipe import Recipe, faults_left_out
from ftmagic.recipe.sources import ByColumn
from ftmagic.records.data import Data
from ftmagic.records.folder import RunFolder
from ftmagic.records.scores import affordable_rows
from ftmagic.serving.predictor import Example
from ftmagic.serving.turns import Row

StoredSplit = Callable[[NDArray[np.intp], Digests], tuple[Mask, Mask]]
"""Which rows a run has set aside, and which of those validate, given the usable rows' numbers and
digests."""

_MOST_VALIDATION = 200

Keys = NDArray[np.uint64]
"""For each row a digest of its prompt, and one of prompt and answer, or 0 without an answer."""

NO_KEYS: Keys = np.zeros((0, 2), np.uint64)


def training_keys(
    folder: RunFolder, recipe: Recipe, data: Data, split: StoredSplit | None
) -> Keys | None:
    """None where the run's record does not tell which rows were held out."""
    keys = _keys(read_snapshot(folder.rows("train")))
    is_used = ~np.isin(numbers := np.arange(len(keys)), data.left_out_numbers)
    if isinstance(recipe.eval_data, tuple) or not data.eval_rows:
        return keys[is_used]
    digests = np.fromiter(map(row_digest, all_rows(folder)), np.uint64)
    if not split or (is_held := split(numbers, digests)[0]).sum() != data.eval_rows:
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
        prompt, answer = _said(example), example.reference
        return digest_of(prompt), 0 if answer is None else digest_of([prompt, answer])
    return 0, 0


def prompt_digest(example: Example) -> int:
    """The first of the example's `Keys`."""
    return digest_of(_said(example))


def _said(example: Example) -> str | list[str]:
    if isinstance(asked := example.prompt, str):
        return asked
    return [turn["content"] for turn in asked if turn["role"] != "system"] + [*example.images]


@dataclass(frozen=True)
class Split:
    trains: Mask
    evaluates: Mask
    validates: Mask
    """The evaluation rows that choose the step or the candidate. The others give the score."""
    reason: str


def split_rows(
    recipe: Recipe, folder: RunFolder, statistics: RowStatistics, stored: StoredSplit | None
) -> Split:
    """A row on both sides leaves the training set, so that the scores are of the rows asked for.

    Leaks and repeats are noted in `statistics`.
    """
    left_out, numbers = faults_left_out(recipe), np.array(statistics.row_numbers, np.intp)
    prompts, answers = statistics.prompts_and_answers.T
    is_spent = validates = np.zeros(len(prompts), np.bool_)
    if folder.earlier_rows.exists():
        is_spent = seen_before(folder)[numbers]
    evaluates, reason = np.frombuffer(statistics.from_eval, np.bool_), "from `eval_data`"
    is_given, rows = isinstance(recipe.eval_data, tuple), None
    if stored:
        held, validates = stored(numbers, np.array(statistics.digests, np.uint64))
        evaluates, reason = (evaluates, reason) if is_given else (held, "as this run began")
    elif is_given:
        rows = _deciding(recipe, folder, statistics)
    else:
        avoided = is_spent & ("seen_before" in left_out)
        evaluates, reason, rows = _set_aside(recipe, folder, statistics, avoided)
    trains, is_seen = ~evaluates, evaluates & is_spent
    if "seen_before" in left_out:
        evaluates = evaluates & ~is_seen
    if rows and chooses_by_evaluation(recipe, int(evaluates.sum())):
        validates = validation_among(rows, evaluates, recipe.seed)
    if (sample := np.frombuffer(statistics.sampled, np.bool_)).any():
        is_seen, reason = sample & is_spent, "the review's random sample gives the score"
        sample = sample & ~is_seen if "seen_before" in left_out else sample
        trains, validates = _around(
            sample, validates, rows or _deciding(recipe, folder, statistics)
        )
        trains, evaluates = (
            trains & ~np.frombuffer(statistics.from_eval, np.bool_),
            validates | sample,
        )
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
    return Split(trains, evaluates, validates & evaluates, reason)


def _around(sample: Mask, validates: Mask, rows: Rows) -> tuple[Mask, Mask]:
    """The rows that train and that validate. None is like a row of the sample, or of its group."""
    is_tied = np.isin(rows.units, rows.units[sample])
    validates = validates & ~is_tied
    trains = ~(is_tied | validates)
    if rows.moments is not None:
        trains &= rows.moments < rows.moments[sample | validates].min(initial=np.inf)
    return trains, validates


def _set_aside(
    recipe: Recipe, folder: RunFolder, statistics: RowStatistics, is_spent: Mask
) -> tuple[Mask, str, Rows | None]:
    """A row that `is_spent` has been trained on by an earlier stage."""
    prompts, answers = statistics.prompts_and_answers.T
    asked, total = recipe.eval_data, max(len(prompts), 1)
    assert not isinstance(asked, tuple)
    read, written = sum(statistics.lengths) / total, sum(statistics.trained) / total
    most = affordable_rows(read - written, written)
    size = asked.size if isinstance(asked, ByColumn) else asked
    count, reason = size_for(size, prompts, answers, most)
    if not count:
        return np.zeros(len(prompts), np.bool_), reason, None
    rows = _deciding(recipe, folder, statistics)
    is_shown = np.frombuffer(statistics.shown, np.bool_)
    is_free = ~np.isin(rows.units, rows.units[is_spent | is_shown])
    if is_spent.any() and len(np.unique(prompts[is_free])) <= count:
        return is_free, "the prompts that no earlier stage trained on", rows
    if isinstance(asked, ByColumn):
        how = (
            f"whole groups of `{asked.group}`" if asked.group else f"the latest by `{asked.latest}`"
        )
        reason = f"{how}; {reason}"
    return rows.choose(count, recipe.seed, is_free), reason, rows


def validation_among(rows: Rows, evaluates: Mask, seed: int) -> Mask:
    """Half of the evaluation rows, or fewer of very many. Of dated ones, the earlier."""
    total = len(np.unique(rows.prompts[evaluates]))
    count = min(total // 2, _MOST_VALIDATION)
    if rows.moments is not None:
        tests = rows.choose(total - count, seed, evaluates)
        if tests.any():
            return evaluates & ~tests
    return Rows(rows.prompts, rows.answers, rows.units).choose(count, seed, evaluates)


def _deciding(recipe: Recipe, folder: RunFolder, statistics: RowStatistics) -> Rows:
    """Reads the usable rows again, for their words, their groups and their dates."""
    prompts, answers = statistics.prompts_and_answers.T
    places = np.full(len(statistics.full_lengths), -1)
    places[np.array(statistics.row_numbers, np.intp)] = np.arange(len(prompts))
    groups, moments = prompts.copy(), np.zeros(len(prompts))

    def texts() -> Iterable[str]:
        for place, row in zip(places.tolist(), all_rows(folder), strict=True):
            if place >= 0:
                moments[place] = row.get("latest", 0)
                if "group" in row:
                    groups[place] = digest_of(["group", row["group"]])
                yield _words_of(row)

    alike, asked = near_duplicates(texts()), recipe.eval_data
    by_column = asked if isinstance(asked, ByColumn) else None
    units = units_of(prompts, alike, groups if by_column and by_column.group else None)
    return Rows(prompts, answers, units, moments if by_column and by_column.latest else None)


def _words_of(row: Row) -> str:
    """Nothing where there are images, since one question may be asked of them all."""
    if "text" in row or not (example := example_of(row)):
        return row.get("text", "")
    return "" if example.images else "\n".join(_said(example))
