"""What a user gives `compare` or `evaluate` to ask, as questions."""

from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from PIL.Image import Image

from ftmagic.api.result import Result
from ftmagic.data.questions import Question, questions_in
from ftmagic.data.rows import SourceRows
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.paths import matching_paths
from ftmagic.recipe.recipe import without_a_model
from ftmagic.records.pictures import is_an_image


def questions_for(run: Result, data: object, limit: int | None = None) -> list[Question]:
    """A source is read with the run's columns."""
    if (prompts := as_prompts(data)) is not None:
        return [Question(prompt) for prompt in prompts[:limit]]
    trained = run.recipe
    columns = trained.data[0].columns or trained.columns
    like_the_run = {"method": trained.method, "hub_endpoint": trained.hub_endpoint}
    recipe = without_a_model(data, columns=columns, **like_the_run)
    rows = (row for source in recipe.data for _, row in SourceRows(source, recipe))
    return questions_in(islice(rows, limit), method_of(recipe).rows)


def as_images(data: Any) -> list[Any] | None:
    """A column of images, as against one of prompts or a list of sources."""
    items = [data] if isinstance(data, bytes | Image) else data
    is_listed = isinstance(items, list | tuple | pd.Series)
    return list(items) if is_listed and any(map(is_an_image, items)) else None


def as_prompts(data: Any) -> list[Any] | None:
    """What `generate` would take, as against a source of rows."""
    if isinstance(data, str):
        return [data] if " " in data and not matching_paths(data) else None
    is_column = isinstance(data, pd.Series | np.ndarray)
    items = data.tolist() if is_column else data
    is_listed = isinstance(items, list | tuple) and all(isinstance(i, str | list) for i in items)
    return list(items) if is_column or is_listed else None
