"""What is wrong with a recipe, in the user's terms and with the line to mend."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from ftmagic.recipe.values import Key
from ftmagic.records.findings import Finding
from ftmagic.records.wording import code, did_you_mean, shortened


def mistake(key: str | None, message: str, fix: str = "", line: int | None = None) -> Finding:
    return Finding(id="recipe-mistake", level="error", message=message, fix=fix, key=key, line=line)


def key_of(field: FieldInfo) -> Key:
    return next(item for item in field.metadata if isinstance(item, Key))


def explain(error: ValidationError, schema: type[BaseModel]) -> list[Finding]:
    """One mistake for each key at fault; pydantic gives one for each branch of a union."""
    by_key: dict[str | None, Finding] = {}
    for details in error.errors():
        found = _explain_one(details, schema)
        by_key.setdefault(found.key, found)
    # A list whose only item is wrong is reported as empty too, and a misspelt key as missing.
    return [
        found
        for key, found in by_key.items()
        if not any(str(other).startswith(f"{key}.") for other in by_key)
        and not (
            found.message.endswith("is missing.")
            and any(other.fix == f"Did you mean `{key}`?" for other in by_key.values())
        )
    ]


def locate(
    mistakes: list[Finding], lines: Mapping[str, int], skip: Collection[str] = ()
) -> list[Finding]:
    """Give each finding the line of its key, or of the nearest key above that has one."""
    located = []
    for found in mistakes:
        path = next((path for path in _spellings(found.key or "") if path in lines), None)
        if not any(path == skipped or skipped.startswith(f"{found.key}.") for skipped in skip):
            located.append(found.model_copy(update={"line": lines[path] if path else None}))
    return located


def _spellings(dotted: str) -> Iterator[str]:
    """The path and its parents; also without the index that a lone source is given."""
    parts = dotted.split(".")
    for end in range(len(parts), 0, -1):
        yield ".".join(parts[:end])
        if parts[1:2] == ["0"]:
            yield ".".join([parts[0], *parts[2:end]])


def _explain_one(details: ErrorDetails, schema: type[BaseModel]) -> Finding:
    path: list[str] = []
    section: type[BaseModel] | None = schema
    key = Key("experiment", "", "")
    for index, part in enumerate(details["loc"]):
        is_last = index == len(details["loc"]) - 1
        if section and details["type"] == "extra_forbidden" and is_last:
            return _unknown_key([*path, str(part)], section, schema)
        if section and isinstance(part, int):
            path.append(str(part))
        elif section and part in section.model_fields:
            field = section.model_fields[str(part)]
            path.append(str(part))
            key, section = key_of(field), section_in(field.annotation)
    dotted, shown = ".".join(path), _shown(path)
    if details["type"] == "missing":
        return mistake(dotted, f"`{path[-1]}` is missing.", f"Add it, with {key.expects}.")
    if details["type"] == "value_error":
        return mistake(dotted, f"`{shown}` {details['ctx']['error']}")
    given = details["input"]
    if given is None:
        return mistake(dotted, f"`{shown}` has no value.", f"Give it {key.expects}.")
    if not isinstance(given, str | int | float):
        fix = "Put text that starts with a bracket in quotes." if key.expects == "text" else ""
        kind = "map" if isinstance(given, dict) else type(given).__name__
        return mistake(dotted, f"`{shown}` must be {key.expects}, not this {kind}.", fix)
    message = f"`{shown}` must be {key.expects}, not `{shortened(str(given))}`."
    return mistake(dotted, message, did_you_mean(str(given), key.choices))


def _unknown_key(path: list[str], section: type[BaseModel], schema: type[BaseModel]) -> Finding:
    name, known = path[-1], section.model_fields
    if ":" in name or "=" in name:
        fix = "Write `key: value`, with a colon and a space."
    elif section is not schema and name in schema.model_fields:
        fix = "It belongs at the top level: remove its indent."
    else:
        fix = did_you_mean(name, known) or f"The keys are {code(known, most=40)}."
    where = f"`{_shown(path[:-1])}`" if path[:-1] else "a recipe"
    return mistake(".".join(path), f"`{shortened(name)}` is not a key of {where}.", fix)


def _shown(path: list[str]) -> str:
    return ".".join(part for part in path if not part.isdigit() and part != "source")


def section_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)
