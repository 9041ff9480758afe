"""Which evaluation rows a continued run's earlier stages had in their training set.

Stages may differ in method and system prompt, so a row counts by its prompt and its answer.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.evaluation_set import StoredSplit
from ftmagic.data.examples import examples_in
from ftmagic.data.snapshot import all_rows, read_snapshot
from ftmagic.data.statistics import digest_of, row_digest
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.folder import RunFolder
from ftmagic.serving.turns import Row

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
    for question in examples_in([row]):
        asked = question.prompt
        prompt = (
            asked
            if isinstance(asked, str)
            else [t["content"] for t in asked if t["role"] != "system"] + question.pictures
        )
        answer = question.reference
        return digest_of(prompt), 0 if answer is None else digest_of([prompt, answer])
    return 0, 0
