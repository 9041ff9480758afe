"""The process behind the form's preview, which tokenizes a few rows and stays for the next."""

import copy
import sys
import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.data.prepare import prepare
from ftmagic.data.snapshot import write_snapshot
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.folder import EarlierRun, RunFolder
from ftmagic.runs.user_code import copy_template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@lru_cache(maxsize=1)
def _tokenizer_of(model: str, revision: str | None) -> "tuple[PreTrainedTokenizerBase, list[int]]":
    # Without torch transformers imports in a third of the time, and no GPU is touched.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from ftmagic.models.hub import fetch_description, load_tokenizer, model_stop_ids

    files = fetch_description(model, revision, None, is_trusted=False)
    return load_tokenizer(files), model_stop_ids(files)


def replies(earlier: dict[str, object], **keys: object) -> Iterator[object]:
    recipe = Recipe(**keys, eval_data="none")
    published, stop_ids = _tokenizer_of(recipe.model, recipe.revision)
    from ftmagic.data.tokenizer_changes import change_tokenizer  # only now, since torch is hidden

    tokenizer = copy.deepcopy(published)
    with tempfile.TemporaryDirectory() as local:
        folder = RunFolder(Path(local))
        write_snapshot(recipe, folder, lambda rows: None)
        copy_template(recipe, folder)
        folder.write_earlier_runs([EarlierRun(run="", tokenizer_changes=earlier)])
        change_tokenizer(tokenizer, recipe, folder)
        rows = prepare(
            recipe,
            folder,
            tokenizer,
            context=None,
            model_stop_ids=stop_ids,
            path=folder.path / "rows.arrow",
            progress=lambda done: None,
        )
    return (each.model_dump() for each in rows.facts.previews)
