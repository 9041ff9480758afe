"""Sources of rows, from the arguments of `load_dataset` that three of the tools share."""

import re
from typing import Any

from ftmagic.data.peek import peek
from ftmagic.importers.draft import Draft
from ftmagic.importers.source_keys import Keys
from ftmagic.messages import FtmagicError
from ftmagic.methods import DEFAULT_METHOD
from ftmagic.recipe.parser import FILL_IN
from ftmagic.recipe.paths import matching_paths, source_kind
from ftmagic.recipe.sources import Source

_BUILDERS = ("json", "csv", "parquet", "text")
_SPLIT = re.compile(r"(\w+)(?:\[0?:([1-9]\d{0,8})\])?")

SourceValues = dict[str, Any]


def sources_of(
    path: object, name: object, split: object, files: object
) -> list[SourceValues] | None:
    """None where a recipe's `data` cannot say the same."""
    if not isinstance(path, str) or not (part := _SPLIT.fullmatch(str(split or "train"))):
        return None
    limit = {"limit": int(part[2])} if part[2] else {}
    if files is None:
        if source_kind(path) != "hub":
            is_a_path = "/" in path or "." in path or matching_paths(path)
            return [{"source": path, **limit}] if is_a_path and "://" not in path else None
        chosen = {"config": name, "split": part[1] != "train" and part[1]}
        return [{"source": path, **{key: each for key, each in chosen.items() if each}, **limit}]
    files = files.get(part[1]) if isinstance(files, dict) else files
    listed = files if isinstance(files, list) else [files]
    are_local = all(isinstance(each, str) and "://" not in each for each in listed)
    if path not in _BUILDERS or not are_local or (limit and len(listed) > 1):
        return None
    return [{"source": each, **limit} for each in listed]


def read_sources(keys: Keys, split: str = "split") -> list[SourceValues]:
    """Of an item under `datasets`."""
    sources = sources_of(*map(keys.get, ("path", "name", split, "data_files")))
    used = ["path", "name", split, "data_files"]
    if sources is None:
        keys.say("path", "to fill in", "Load these rows yourself, and give them as `$variable`.")
    keys.say(used, "translated", "It is part of the source.")
    return sources or [{"source": FILL_IN}]


def set_sources(draft: Draft, key: str, sources: list[SourceValues]) -> str:
    """In the shortest form. Returns the line as a note shows it."""
    for name in (each["source"] for each in sources):
        is_a_file = isinstance(name, str) and name != FILL_IN and source_kind(name) == "files"
        if is_a_file and not matching_paths(name):
            draft.note(
                "to fill in", key, f"There is no `{name}` here. Copy it, or name other rows."
            )
    short = [each["source"] if len(each) == 1 else each for each in sources]
    return draft.set(key, short[0] if len(short) == 1 else short)


def hold_out(keys: Keys, name: str) -> None:
    """A share or a count. Without either the source holds nothing out, where ftmagic would."""
    size = keys.get(name)
    if isinstance(size, float) and size >= 1 and size.is_integer():
        size = int(size)
    keys.translate(name, "eval_data", size or "none")


def learn_as_trl_does(draft: Draft) -> None:
    """TRL learns every token of a conversation, and only the completion of a prompt."""
    data = draft.get("data")
    first = data[0] if isinstance(data, list) else data
    first = first if isinstance(first, dict) else {"source": first}
    if "text" in (roles := draft.get("columns") or _local_roles(first["source"]) or ()):
        return
    if "messages" in roles:
        why = "TRL also learns the user's turns. Remove the line to learn the answers alone."
        draft.note(
            "default", "assistant_only_loss", f"{draft.set('train_on', 'everything')}. {why}"
        )
    elif not roles:
        draft.note(
            "auto",
            "assistant_only_loss",
            "The answers are learnt. If the rows are `messages`, TRL learnt the user's turns too, "
            "which is `train_on: everything`.",
        )


def _local_roles(name: object) -> dict[str, str] | None:
    if not isinstance(name, str) or not name or source_kind(name) != "files":
        return None
    try:
        return peek(Source(source=name), {}, DEFAULT_METHOD.rows).recognised
    except FtmagicError:  # which the run will report
        return None
