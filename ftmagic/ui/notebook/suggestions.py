"""What may come next in a magic's line or in a recipe that is still being typed."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ftmagic.data.files import file_kind
from ftmagic.data.readers.objects import column_names, tables_in
from ftmagic.export import ALL_FORMATS
from ftmagic.recipe.mistakes import key_of, section_in
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.values import rewards_among
from ftmagic.recipe.writing import write_value

_KEY = re.compile(r"( *(?:- +)?)(\w+):")
_FLOW = re.compile(r"(\w+):(?=\s)|([{\[])|([}\]])|(,)")
_MOST_PATHS = 200


def runs(variables: dict[str, object]) -> list[str]:
    from ftmagic.runs.index import known_outputs

    stored = (path.parent for output in known_outputs() for path in output.glob("*/*/run.json"))
    labels = [(path.parent.name, f"{path.parent.name}/{path.name}") for path in stored]
    held = [f"${name}" for name in holding("Run", variables)]
    return [*held, *sorted(word for pair in labels for word in pair)]


def trainers(variables: dict[str, object]) -> list[str]:
    return holding("Trainer", variables)


def holding(class_name: str, variables: dict[str, object]) -> list[str]:
    return [
        name
        for name, value in variables.items()
        if name[:1] not in "_" and any(cls.__name__ == class_name for cls in type(value).__mro__)
    ]


def tables(variables: dict[str, object]) -> list[str]:
    from ftmagic.data.readers.objects import tables_in

    return tables_in(variables)


def table_variables(variables: dict[str, object]) -> list[str]:
    return [f"${name.removeprefix('$')}" for name in tables(variables)]


def form_subjects(variables: dict[str, object]) -> list[str]:
    return [*tables(variables), *runs(variables), *_files("yaml", "yml")]


def importable(_: dict[str, object]) -> list[str]:
    return [*_files("yaml", "yml"), *_files("py", "ipynb")]


def methods(_: dict[str, object]) -> list[str]:
    from ftmagic.methods import METHODS

    return list(METHODS)


def finding_ids(_: dict[str, object]) -> list[str]:
    from ftmagic.records.checks import CHECKS

    return sorted({check.id for check in CHECKS if check.can_be_ignored})


def export_formats(_: dict[str, object]) -> list[str]:
    return list(ALL_FORMATS)


def _files(*endings: str) -> list[str]:
    return sorted(name for ending in endings for name in glob.glob(f"*.{ending}"))  # noqa: PTH207


def recipe_words(
    above: list[str], line: str, variables: dict[str, object]
) -> tuple[str, Iterable[str]]:
    """The word at the end of `line`, and what could stand in its place."""
    word = re.split(r"[\s,\[\]{}]", line)[-1]
    if re.search(r"(^|\s)#", line):
        return word, ()
    path, is_value = _place(above, line.removesuffix(word))
    section: Any = Recipe
    field = None
    for name in path:
        if not (field := section and section.model_fields.get(name)):
            return word, ()
        section = section_in(field.annotation)
    if section and not is_value:
        taken = {
            found[2] for each in above if not path and (found := _KEY.match(each)) and not found[1]
        }
        return word, [f"{name}: " for name in section.model_fields if name not in taken]
    if not field:
        return word, ()
    if word.startswith("$"):
        return word, [f"${name}" for name in _variables_for(path, variables)]
    if "columns" in path[:-1]:
        return word, _columns("\n".join([*above, line]), variables)
    key = key_of(field)
    words = key.choices or re.findall(r"`([a-z][\w-]*)`", key.expects)
    return word, [*words, *_others(path, word, variables)]


def _place(above: list[str], line: str) -> tuple[list[str], bool]:
    """The keys that lead to the end of the line, and whether a value stands there, or a key."""
    path: list[str] = []
    depth = len(line) - len(line.lstrip(" -"))
    for earlier in reversed(above):
        if (found := _KEY.match(earlier)) and len(found[1]) < depth:
            path.insert(0, found[2])
            depth = len(found[1])
    is_value = line.strip() == "-"
    # For each open bracket: how long the path was there, and whether it is a list.
    opened: list[tuple[int, bool]] = []
    for key, opens, closes, comma in _FLOW.findall(line):
        if key:
            path.append(key)
            is_value = True
        elif opens:
            opened.append((len(path), is_value := opens == "["))
        elif opened:
            length, is_value = opened.pop() if closes else opened[-1]
            del path[length:]
            is_value = is_value or not comma
    return path, is_value


def _is_source(path: list[str]) -> bool:
    return path[-1] in ("data", "eval_data", "corrections", "source")


def _variables_for(path: list[str], variables: dict[str, object]) -> list[str]:
    plain = [
        name
        for name, value in variables.items()
        if name[:1] not in "_" and isinstance(value, str | int | float | os.PathLike)
    ]
    if path in (["rewards"], ["metrics"]):
        return rewards_among(variables)
    if _is_source(path):
        return [*tables_in(variables), *plain]
    return [*(holding("Run", variables) if path == ["model"] else ()), *plain]


def _columns(text: str, variables: dict[str, object]) -> list[str]:
    named = (variables.get(name) for name in re.findall(r"\$(\w+)", text))
    return [write_value([name], "columns")[1:-1] for each in named for name in column_names(each)]


def _others(path: list[str], word: str, variables: dict[str, object]) -> list[str]:
    if path == ["ignore"]:
        return finding_ids(variables)
    if path == ["model"]:
        from ftmagic.host.survey import survey_host
        from ftmagic.preflight.planning.cards import suggest_models

        return [*(each.model for each in suggest_models(survey_host())), *_paths(word, False)]
    if _is_source(path):
        return [*(f"${name}" for name in tables_in(variables)), *_paths(word, True)]
    return _paths(word, False) if path == ["output"] else []


def _paths(start: str, with_data_files: bool) -> list[str]:
    found = sorted(glob.glob(f"{glob.escape(start)}*"))[:_MOST_PATHS]  # noqa: PTH207
    folders = [f"{name}/" for name in found if Path(name).is_dir()]
    return [*(name for name in found if with_data_files and file_kind(Path(name))), *folders]
