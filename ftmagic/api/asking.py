"""What a user gives `compare` or `evaluate` to ask, as questions."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL.Image import Image

from ftmagic.data.examples import examples_in
from ftmagic.data.files import file_kind
from ftmagic.data.snapshot import SourceRows
from ftmagic.messages import DataError
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.recipe.sources import TABLE_PREFIX, matching_paths
from ftmagic.runs.watch import Watch
from ftmagic.serving.cells import is_blank
from ftmagic.serving.images import is_an_image
from ftmagic.serving.predictor import Example
from ftmagic.serving.turns import Row

_WORDS_IN_A_NAME = 3
_WHOLE_ROWS = {"messages", "text"}


def examples_for(
    run: Watch, data: object, limit: int | None = None, columns: Mapping[str, object] | None = None
) -> list[Example]:
    if (prompts := as_prompts(data)) is not None:
        for number in (n for n, each in enumerate(prompts) if not isinstance(each, str | list)):
            raise DataError(f"Prompt {number} is {prompts[number]!r}, and no text.", "Remove it.")
        return [Example(prompt) for prompt in prompts[:limit]]
    return examples_in(islice(rows_for(run, data, columns), limit), method_of(run.recipe).rows)


def rows_for(
    run: Watch,
    data: object,
    columns: Mapping[str, object] | None,
    beside: Mapping[str, str] | None = None,
) -> Iterator[Row]:
    """A source is read with the run's columns, but for the roles that `columns` names."""
    trained = run.recipe
    like_the_run = {"method": trained.method, "hub_endpoint": trained.hub_endpoint}
    own = trained.data[0].columns or trained.columns
    recipe = PartialRecipe(data=data, columns=columns or own, **like_the_run)
    if columns and own and recipe.columns and not recipe.columns.by_role().keys() & _WHOLE_ROWS:
        recipe = PartialRecipe(data=data, columns=own.by_role() | {**columns}, **like_the_run)
    return (row for source in recipe.data for _, row in SourceRows(source, recipe, beside))


def as_images(data: Any) -> list[Any] | None:
    """A column of images, as against one of prompts or a list of sources."""
    items = [data] if isinstance(data, bytes | Image) else data
    is_listed = isinstance(items, list | tuple | pd.Series)
    return list(items) if is_listed and any(map(is_an_image, items)) else None


def as_prompts(data: Any) -> list[Any] | None:
    """What `generate` would take, as against a source of rows."""
    if isinstance(data, str):
        is_a_source = " " not in data or matching_paths(data) or _names_a_source(data)
        return None if is_a_source else [data]
    if isinstance(data, pd.Series | np.ndarray | pd.Index):
        return list(data.tolist())
    if not isinstance(data, list | tuple):
        return None
    given = [each for each in data if isinstance(each, str) or not is_blank(each)]
    if given and all(isinstance(each, str) and _names_a_source(each) for each in given):
        return None
    return list(data) if all(isinstance(each, str | list) for each in given) else None


def _names_a_source(text: str) -> bool:
    """Whether the text names a source, even if misspelt, so that its name is not taken for a
    prompt."""
    if "/" in text and matching_paths(text):
        return True
    is_a_name = len(text.split()) <= _WORDS_IN_A_NAME or os.path.isfile(text)  # noqa: PTH113
    return is_a_name and bool(file_kind(Path(text)) or re.fullmatch(rf"{TABLE_PREFIX}\S+", text))
