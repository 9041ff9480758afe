"""Files and folders that a recipe names, looked for as soon as it is read.

This uses `os.path`, which says no to a name of any length where `pathlib` raises.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ftmagic.recipe.mistakes import mistake
from ftmagic.recipe.sources import as_held_out, as_sources
from ftmagic.records.findings import Finding
from ftmagic.records.wording import did_you_mean, shortened


def missing_places(values: Mapping[str, Any], quoted_variables: Collection[str]) -> list[Finding]:
    mistakes = []
    model, system = values.get("model"), values.get("system")
    if isinstance(model, str) and model.startswith((".", "/", "~")) and not model_folder(model):
        fix = "Give the folder that holds `config.json`, or a Hub id such as `owner/name`."
        mistakes.append(mistake("model", f"There is no folder `{model}`.", fix))
    if isinstance(system, str) and os.path.isfile(system):
        fix = (
            "Write its text here, or in a notebook read it first, "
            f"`prompt = open({system!r}).read()`, and write `system: $prompt`."
        )
        mistakes.append(mistake("system", "`system` is the prompt itself, not a file's name.", fix))
    for key, name in _named_sources(values):
        if name in quoted_variables:
            fix = "Remove the quotes to use the variable."
            mistakes.append(mistake(key, f"In quotes, `{name}` is a file's name.", fix))
        elif absent := absent_file(name):
            mistakes.append(mistake(key, *absent))
    return mistakes


def model_folder(name: str) -> str | None:
    """The absolute path, if the model's name is that of a folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else None


def absent_file(name: str) -> tuple[str, str] | None:
    """The cause and the cure, if no such file exists."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return None
    folder, file_name = os.path.split(os.path.abspath(path))
    fix = did_you_mean(file_name, os.listdir(folder) if os.path.isdir(folder) else [])
    if not fix and name.isidentifier():
        fix = f"For a notebook variable, write `${name}`."
    if not fix and not os.path.isabs(path):
        fix = f"Relative paths start from `{os.getcwd()}`."
    return f"There is no file `{shortened(name, 200)}`.", fix or "Check the path."


def _named_sources(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    held_out = as_held_out(values.get("eval_data"))
    is_word = isinstance(held_out, str) and held_out in ("auto", "none")
    for key, value in (("data", values.get("data")), ("eval_data", None if is_word else held_out)):
        for index, options in enumerate(as_sources(value)):
            name = options.get("source") if isinstance(options, dict) else None
            if isinstance(name, str) and name:
                yield f"{key}.{index}.source", name
