"""The process behind the form's preview, which tokenizes a few rows and stays for the next."""

import copy
import sys
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.data.examples import examples_in
from ftmagic.data.labelled import encoder_preview
from ftmagic.data.prepare import prepare
from ftmagic.data.snapshot import all_rows, write_snapshot
from ftmagic.recipe.derived import model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import FirstRows, Preview
from ftmagic.records.folder import EarlierRun, RunFolder
from ftmagic.runs.user_code import copy_template
from ftmagic.serving.prompts import column_names
from ftmagic.serving.reading import limited, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ftmagic.models.hub import ModelFiles

_LONGEST = 512


@lru_cache(maxsize=1)
def _tokenizer_of(model: str, revision: str | None) -> "tuple[PreTrainedTokenizerBase, ModelFiles]":
    from ftmagic.models.hub import fetch_description, load_tokenizer

    files = fetch_description(model, revision, None, is_trusted=False)
    return load_tokenizer(files), files


def replies(earlier: dict[str, object], has_images: bool, **keys: object) -> Iterator[object]:
    if not has_images:  # without torch, transformers imports in a third of the time
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    recipe = Recipe(**keys, eval_data="none")
    published, files = _tokenizer_of(model_of(recipe), recipe.revision)
    from ftmagic.data.tokenizer_changes import change_tokenizer  # only now, since torch is hidden
    from ftmagic.models import hub
    from ftmagic.serving.vision import Vision

    tokenizer = copy.deepcopy(published)
    with tempfile.TemporaryDirectory() as local:
        folder = RunFolder(Path(local))
        write_snapshot(recipe, folder, lambda rows: None)
        if hub.is_encoder(files):
            previews = _as_an_encoder_reads(recipe, folder, files, tokenizer)
            return iter([FirstRows(previews=previews).model_dump()])
        if vision := Vision(files.folder, files.name, is_trusted=False) if has_images else None:
            tokenizer.chat_template = vision.processor.chat_template or tokenizer.chat_template
        copy_template(recipe, folder)
        folder.write_earlier_runs([EarlierRun(run="", tokenizer_changes=earlier)])
        change_tokenizer(tokenizer, recipe, folder)
        rows = prepare(
            recipe,
            folder,
            tokenizer,
            context=None,
            model_stop_ids=hub.model_stop_ids(files),
            path=folder.path / "rows.arrow",
            progress=lambda done: None,
            vision=vision,
        )
    thumbnails = rows.facts.images.thumbnails if rows.facts.images else []
    return iter([FirstRows(previews=rows.facts.previews, thumbnails=thumbnails).model_dump()])


def _as_an_encoder_reads(
    recipe: Recipe, folder: RunFolder, files: "ModelFiles", tokenizer: "PreTrainedTokenizerBase"
) -> list[Preview]:
    from ftmagic.models.hub import own_reading

    columns = column_names([(recipe.columns.by_role() if recipe.columns else {}).get("prompt", [])])
    limit = _LONGEST if recipe.max_length == "auto" else max(recipe.max_length, 8)
    reading = own_reading(files, limit).model_copy(update={"pair": columns * (len(columns) == 2)})
    examples = examples_in(all_rows(folder))
    rows = tokenize(limited(tokenizer, limit), reading, examples)
    return [encoder_preview(*each, tokenizer) for each in zip(examples, rows, strict=True)]
