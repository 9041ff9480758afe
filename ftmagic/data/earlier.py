"""Which evaluation rows a continued run's earlier stages had in their training set.

Stages may differ in method and system prompt, so a row counts by its prompt and its answer.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.evaluation_set import as_first_released, choose_evaluation_set
from ftmagic.data.examples import examples_in
from ftmagic.data.snapshot import all_rows, read_snapshot
from ftmagic.data.statistics import digest_of, prompt_and_answer, row_digest
from ftmagic.recipe.recipe import Recipe, has_first_defaults
from ftmagic.records.data import Data
from ftmagic.records.folder import RunFolder
from ftmagic.serving.turns import Row

Keys = NDArray[np.uint64]
"""For each row a digest of its prompt, and one of prompt and answer, or 0 without an answer."""

NO_KEYS: Keys = np.zeros((0, 2), np.uint64)


def training_keys(folder: RunFolder, recipe: Recipe, data: Data) -> Keys | None:
    """None where the run's record does not tell which rows were held out."""
    keys = _keys(read_snapshot(folder.rows("train")))
    if isinstance(recipe.eval_data, tuple) or len(data.held_out_numbers) == data.eval_rows:
        unused = [*data.held_out_numbers, *data.left_out_numbers]
        return np.delete(keys, [number for number in unused if number < len(keys)], axis=0)
    if data.rows_dropped or ("seen_before" in data.left_out_for and folder.earlier_rows.exists()):
        return None
    if has_first_defaults(recipe):
        digests = np.fromiter(map(row_digest, all_rows(folder)), np.uint64)
        return keys[~as_first_released(digests, recipe.eval_data, recipe.seed)[0]]
    prompts, answers = np.array([*map(prompt_and_answer, all_rows(folder))], np.uint64).T
    return keys[~choose_evaluation_set(prompts, answers, recipe.eval_data, recipe.seed)[0]]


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
