"""What a name in a recipe stands for, and whether it is there, as soon as the recipe is read.

This uses `os.path`, which says no to a name of any length where `pathlib` raises.
"""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from ftmagic.messages import Finding, did_you_mean, mistake, shortened
from ftmagic.recipe.sources import as_held_out, as_sources
from ftmagic.records.model_files import model_folder
from ftmagic.records.tokenizer import TEMPLATE_ENDINGS

TABLE_PREFIX = "table:"

# A dot and letters at the end make a file's name; a Hub id may end in a version, such as `v1.5`.
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]{2,7}$")


def source_kind(name: str) -> Literal["table", "hub", "files"]:
    if name.startswith(TABLE_PREFIX):
        return "table"
    hub_id = _HUB_ID.fullmatch(name)
    is_on_hub = hub_id and not _FILE_ENDING.search(name) and not os.path.exists(hub_id[1])
    return "hub" if is_on_hub else "files"


def matching_paths(name: str) -> list[str]:
    """A name that exists is taken as it stands, brackets and all. Any other is a pattern."""
    path = os.path.expanduser(name)
    if "\0" in path:
        return []
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))


def why_absent(name: str) -> tuple[str, str]:
    """The cause and the cure, for a name that matches no file."""
    shown = shortened(name, 200)
    if name.startswith("dbfs:"):
        return f"`{shown}` is a Spark address.", "Write `/Volumes/...` or `/dbfs/...` instead."
    if "://" in name:
        return "A source cannot be a URL.", "Download the file, or read it into a `$variable`."
    folder, file_name = os.path.split(os.path.abspath(os.path.expanduser(name)))
    can_list = os.path.isdir(folder) and os.access(folder, os.R_OK)
    fix = did_you_mean(file_name, os.listdir(folder) if can_list else [])
    if not fix and name.isidentifier():
        fix = f"For a notebook variable, write `${name}`; for a Hub data set, `owner/{name}`."
    if not fix and not os.path.isabs(name):
        fix = f"Relative paths start from `{os.getcwd()}`."
    cause = f"No file matches `{shown}`." if "*" in name else f"There is no file `{shown}`."
    return cause, fix or "Check the path."


def missing_paths(values: Mapping[str, object], quoted_variables: Collection[str]) -> list[Finding]:
    mistakes = []
    model, system = values.get("model"), values.get("system")
    is_path = isinstance(model, str) and model.startswith((".", "/", "~"))
    if is_path and not model_folder(str(model)) and not str(model).lower().endswith(".gguf"):
        fix = "Give the folder that holds `config.json`, or a Hub id such as `owner/name`."
        mistakes.append(mistake("model", f"There is no folder `{model}`.", fix))
    if isinstance(output := values.get("output"), str) and os.path.expanduser(output)[:1] == "~":
        mistakes.append(mistake("output", f"`{output}` is in no user's home.", "Write `~/FOLDER`."))
    if isinstance(system, str) and os.path.isfile(system):
        fix = (
            "Write its text here, or in a notebook read it first, "
            f"`prompt = open({system!r}).read()`, and write `system: $prompt`."
        )
        mistakes.append(mistake("system", "`system` is the prompt itself, not a file's name.", fix))
    if isinstance(template := values.get("chat_template"), str):
        mistakes += (mistake("chat_template", *each) for each in _why_no_template(template))
    for key, name in _named_sources(values):
        if name in quoted_variables:
            fix = "Remove the quotes to use the variable."
            mistakes.append(mistake(key, f"In quotes, `{name}` is a file's name.", fix))
        elif source_kind(name) == "files" and not matching_paths(name):
            mistakes.append(mistake(key, *why_absent(name)))
    return mistakes


def _why_no_template(name: str) -> Iterator[tuple[str, str]]:
    if name.lower().endswith(TEMPLATE_ENDINGS):
        if not os.path.isfile(os.path.expanduser(name)):
            yield why_absent(name)
    elif not (
        name.strip().lower() in ("auto", "chatml")
        or model_folder(name)
        or source_kind(name) == "hub"
        or "{" in name  # a template's text, of which the schema speaks
    ):
        yield (
            f"`{shortened(name)}` is no template's name, and no model's folder.",
            "Write `chatml`, a `.jinja` file, or a model that has the template, as `owner/name`.",
        )


def _named_sources(values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    held_out = as_held_out(values.get("eval_data"))
    is_word = isinstance(held_out, str) and held_out in ("auto", "none")
    for key, value in (("data", values.get("data")), ("eval_data", None if is_word else held_out)):
        for index, options in enumerate(as_sources(value)):
            name = options.get("source") if isinstance(options, dict) else None
            if isinstance(name, str) and name:
                yield f"{key}.{index}.source", name
