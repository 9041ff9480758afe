"""What is wrong with a recipe, in the user's terms and with the line to mend."""

from collections.abc import Collection, Iterator, Mapping
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ftmagic.messages import Finding
from ftmagic.recipe.values import Key


def key_of(field: FieldInfo) -> Key:
    return next(item for item in field.metadata if isinstance(item, Key))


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


def section_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)
