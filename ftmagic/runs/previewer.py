"""`python -m ftmagic.runs.previewer` tokenizes a few rows, with one JSON line each way.

It stays for a while, so that a change in the form is answered at once.
"""

import copy
import json
import os
import sys
import tempfile
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

from ftmagic.data.prepare import prepare
from ftmagic.data.snapshot import write_snapshot
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.folder import RunFolder

_IDLE_SECONDS = 600


@lru_cache(maxsize=1)
def _tokenizer_of(model: str, revision: str | None) -> tuple[Any, list[int]]:
    from ftmagic.models.hub import fetch_description
    from ftmagic.models.tokenizer import load_tokenizer, model_stop_ids

    files = fetch_description(model, revision, None, is_trusted=False)
    return load_tokenizer(files), model_stop_ids(files)


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        recipe = Recipe(**request, eval_data="none")
        tokenizer, stop_ids = _tokenizer_of(recipe.model, recipe.revision)
        with tempfile.TemporaryDirectory() as local:
            folder = RunFolder(Path(local))
            write_snapshot(recipe, folder, lambda rows: None)
            rows = prepare(
                recipe,
                folder,
                copy.deepcopy(tokenizer),  # a model without a chat template is given one
                context=None,
                model_stop_ids=stop_ids,
                path=folder.path / "rows.arrow",
                progress=lambda done: None,
            )
    except FtmagicError as error:
        return {"failure": error.findings[0].model_dump()}
    return {"previews": [each.model_dump() for each in rows.facts.previews]}


def serve() -> None:
    # Without torch transformers imports in a third of the time, and no GPU is touched.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    replies, sys.stdout = sys.stdout, sys.stderr
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.start()
        line = sys.stdin.readline()
        idle.cancel()
        if not line:
            return
        print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    serve()
