"""A recipe for other people's eyes."""

import re
from pathlib import Path
from typing import Any

from ftmagic.messages import numbered
from ftmagic.recipe.mistakes import key_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.rewards import CODE_KEYS

_SOURCE_OPTIONS = ("limit", "sample", "weight", "documents", "columns")
_NAMES_A_PLACE = re.compile(r"(^|_)(dir|path|name|host|url|id|project)$")


def without_places(keys: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide what is learnt, with a `$name` for whatever lies with the user."""
    fields = Recipe.model_fields
    kept = {name: each for name, each in keys.items() if key_of(fields[name]).kind == "experiment"}
    for key in kept.keys() & {"data", "eval_data"}:
        if isinstance(sources := kept[key], list):
            names = (name.replace("-", "_") for name in numbered(key))
            kept[key] = [
                {name: each for name, each in source.items() if name in _SOURCE_OPTIONS}
                | {"source": f"${next(names)}"}
                for source in sources
            ]
    for key in kept.keys() & CODE_KEYS:
        if isinstance(labels := kept[key], list):
            kept[key] = [re.sub(r".*:", "$", label) for label in labels]
    if Path(kept.get("model", "")).is_absolute():
        kept["model"] = "$model"
    if kept.get("chat_template", "chatml") != "chatml":
        kept["chat_template"] = "$chat_template"
    if "trainer" in kept:
        kept["trainer"] = {
            name: each
            for name, each in kept["trainer"].items()
            if not _NAMES_A_PLACE.search(name) and not re.search(r"[/\\]", str(each))
        }
    return kept
