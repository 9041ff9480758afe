"""LLaMA-Factory's data set names, as its `dataset_info.json` defines them."""

import json
import os
from pathlib import Path
from typing import Any

from ftmagic.importers.files import read_bytes
from ftmagic.importers.known import known
from ftmagic.importers.rows import SourceValues, hold_out, set_sources
from ftmagic.importers.source_keys import Keys, entries_of, is_count, reading
from ftmagic.messages import FtmagicError, code, did_you_mean
from ftmagic.recipe.parser import FILL_IN
from ftmagic.serving.turns import ROLES

_INFO = "dataset_info.json"
_ROLES = {
    "prompt": "prompt", "query": "input", "response": "completion", "history": "history",
    "messages": "messages", "system": "system", "tools": "tools", "chosen": "chosen",
    "rejected": "rejected", "kto_tag": "label", "images": "image",
}  # fmt: skip
_FIELDS_OF_TURNS = ("role", "content", "from", "value")


def translate_rows(keys: Keys, config: Path) -> None:
    info = _find_info(str(keys.get("dataset_dir")), config)
    defined = _read_info(info) if info else {}
    for name, to in (("dataset", "data"), ("eval_dataset", "eval_data")):
        if keys.has(name):
            sources = [
                _source(keys, name, each, info, defined) for each in names_in(keys.get(name))
            ]
            keys.say(name, "translated", f"{set_sources(keys.draft, to, sources)}.")
    if not keys.has("eval_dataset"):
        hold_out(keys, "val_size")
    keys.say("dataset_dir", "translated", f"Names are looked up in `{info or _INFO}`.")
    keys.say("max_samples", "translated", "It is each source's `limit`.")


def names_in(value: object) -> list[str]:
    return [str(each).strip() for each in (value if type(value) is list else str(value).split(","))]


def _find_info(folder: str, config: Path) -> Path | None:
    """LLaMA-Factory runs from its own root, which is some way above the config."""
    roots = [Path(), *config.absolute().parents]
    places = [
        *(root / os.path.expanduser(folder) / _INFO for root in roots),
        config.with_name(_INFO),
    ]
    return next(filter(os.path.isfile, places), None)


def _read_info(path: Path) -> dict[str, Any]:
    try:
        defined = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FtmagicError(f"`{path}` is not valid JSON: {error}.", "Mend it.") from None
    return defined if isinstance(defined, dict) else {}


def _source(
    keys: Keys, key: str, name: str, info: Path | None, defined: dict[str, object]
) -> SourceValues:
    if keys.get("dataset_dir") == "ONLINE":
        source: SourceValues = {"source": name}
    elif info and name in defined:
        entries = entries_of(defined[name], _INFO)
        with reading(keys.draft, entries, known("llamafactory.dataset"), f"{name}.") as described:
            source = _described(described, info.parent, is_text=keys.get("stage") == "pt")
    else:
        cause = (
            f"`{info}` does not define `{name}`. {did_you_mean(name, defined)}".strip()
            if info
            else f"No `{_INFO}` is in `{keys.get('dataset_dir')}` or beside the config."
        )
        keys.say(key, "to fill in", f"{cause} Name the file or the Hub id.")
        return {"source": FILL_IN}
    if is_count(most := keys.get("max_samples")):
        sample = source.get("sample", 0)
        source |= {"sample": min(sample, most)} if is_count(sample) else {"limit": most}
    return source


def _described(keys: Keys, folder: Path, *, is_text: bool) -> SourceValues:
    if keys.has("hf_hub_url"):
        chosen = {"source": "hf_hub_url", "config": "subset", "split": "split"}
        source = {ours: str(keys.get(name)) for ours, name in chosen.items() if keys.has(name)}
        keys.say([*chosen.values()], "translated", "It is part of the source.")
    elif keys.has("file_name"):
        path = os.path.abspath(folder / str(keys.get("file_name")))
        is_near = Path(path).is_relative_to(Path.cwd())
        source = {"source": f"./{os.path.relpath(path)}" if is_near else path}
        keys.say("file_name", "translated", "It is the source.")
    else:
        source = {"source": FILL_IN}
        keys.draft.note("to fill in", "data", "A data set is neither a file nor on the Hub.")
    more: SourceValues = {"sample": keys.get("num_samples")} if keys.has("num_samples") else {}
    keys.say("num_samples", "translated", "It is the source's `sample`, which repeats no row.")
    if columns := _columns(keys, is_text):
        more["columns"] = columns
    _tags(keys)
    return source | more


def _columns(keys: Keys, is_text: bool) -> dict[str, Any]:
    named = {name: each.value for name, each in entries_of(keys.get("columns"), "").items()}
    if others := [name for name in named if name not in _ROLES]:
        keys.say("columns", "not supported", f"Rows are trained on without {code(others)}.")
    keys.say("columns", "translated", "They are the source's `columns`.")
    if is_text:
        return {"text": named.get("prompt", "instruction")}
    return {_ROLES[name]: column for name, column in named.items() if name in _ROLES and column}


def _tags(keys: Keys) -> None:
    tags = (str(each.value).lower() for each in entries_of(keys.get("tags"), "").values())
    if others := [tag for tag in tags if tag not in (*ROLES, *_FIELDS_OF_TURNS)]:
        why = f"Rename {code(others)} in the rows, to `role`, `content`, `user` and `assistant`."
        keys.say("tags", "not supported", why)
    keys.say("tags", "no effect", "Turns are read in this spelling.")
