"""From a file to a recipe: which tool wrote it, and that tool's translation."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ftmagic.importers import axolotl, llamafactory, trl
from ftmagic.importers.common import settle_weights
from ftmagic.importers.draft import Draft, Imported, Options
from ftmagic.importers.files import read_config, unreadable
from ftmagic.importers.python.script import translate_script
from ftmagic.importers.source_keys import Entry

_TOOLS = {"TRL": trl, "LLaMA-Factory": llamafactory, "Axolotl": axolotl}


def import_file(file: str, options: Options) -> Imported:
    path = Path(file).expanduser()
    if path.suffix.lower() in (".py", ".ipynb"):
        draft = translate_script(path, options)
    else:
        entries = read_config(path)
        draft = Draft(_tool_of(entries, path), options)
        _TOOLS[draft.tool].translate(draft, entries, path)
    settle_weights(draft)
    recipe = draft.finished()
    return Imported(path.name, draft.tool, recipe, draft.notes, draft.code)


def _tool_of(entries: Mapping[str, Entry], path: Path) -> str:
    """The one that has the most of its keys."""
    if {"model", "data"} <= entries.keys():
        raise unreadable(f"`{path}` is an ftmagic recipe already.", "Train it as it is.")
    if not entries.keys() & {"model_name_or_path", "base_model", "dataset_name", "stage"}:
        raise unreadable(
            f"`{path}` names no model, so it is no config of LLaMA-Factory, Axolotl or TRL.",
            "Those have `model_name_or_path` or `base_model`. A script must end in `.py`.",
        )
    shared = {name: len(entries.keys() & t.vocabulary().rules) for name, t in _TOOLS.items()}
    return Counter(shared).most_common(1)[0][0]
