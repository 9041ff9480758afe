"""The JSON schema and the spelling that training answers have."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ftmagic.serving.cells import MAX_DEPTH
from ftmagic.serving.task import Schema

# With more keys than this, an object is a map, whose keys are data.
_MOST_KEYS = 100
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
SEPARATORS = ((", ", ": "), (",", ":"))


def schema_of(values: Sequence[Any], depth: int = 1) -> Schema:
    """Keys, nesting and types. Values stay free, since new rows bring new ones."""
    if depth > MAX_DEPTH:
        return {}
    kinds = {_TYPES[type(each)] for each in values if type(each) in _TYPES}
    choices: list[Schema] = [{"type": kind} for kind in sorted(kinds)]
    if arrays := [each for each in values if isinstance(each, list)]:
        items = [item for each in arrays for item in each]
        choices.append({"type": "array", "items": schema_of(items, depth + 1)})
    if objects := [each for each in values if isinstance(each, dict)]:
        choices.append({"type": "object", **_of_objects(objects, depth + 1)})
    return _any_of(choices)


def union(first: Schema, second: Schema) -> Schema:
    """What `schema_of` would give for the values of both."""
    by_type: dict[str, Schema] = {}
    for choice in (each for side in (first, second) for each in side.get("anyOf", [side]) if each):
        known = by_type.get(kind := choice["type"], choice)
        if kind == "array":
            choice = (
                {"type": kind, "items": union(known["items"], choice["items"])}
                if known is not choice
                else choice
            )
        elif kind == "object" and known is not choice:
            choice = {"type": kind, **_union_of_objects(known, choice)}
        by_type[kind] = choice
    return _any_of(
        [by_type[kind] for kind in sorted(by_type, key=lambda k: (k in ("array", "object"), k))]
    )


def separators_of(text: str, value: object) -> set[tuple[str, str]]:
    """The separators with which `value` is written as `text`."""
    return {
        each
        for each in SEPARATORS
        if any(text == json.dumps(value, separators=each, ensure_ascii=it) for it in (False, True))
    }


def _any_of(choices: list[Schema]) -> Schema:
    if {"type": "number"} in choices:
        choices = [each for each in choices if each != {"type": "integer"}]
    return {"anyOf": choices} if len(choices) > 1 else next(iter(choices), {})


def _of_objects(objects: Sequence[Mapping[str, Any]], depth: int) -> Schema:
    cells = defaultdict(list)
    for key, value in (item for each in objects for item in each.items()):
        cells[key].append(value)
    if len(cells) > _MOST_KEYS:
        values = [value for each in cells.values() for value in each]
        return {"additionalProperties": schema_of(values, depth)}
    order = _in_one_order(dict.fromkeys(map(tuple, objects)))
    return {
        "properties": {key: schema_of(cells[key], depth) for key in order},
        "required": [key for key in order if len(cells[key]) == len(objects)],
        "additionalProperties": False,
    }


def _union_of_objects(first: Schema, second: Schema) -> Schema:
    ours, theirs = (each.get("properties", {}) for each in (first, second))
    order = _in_one_order([ours, theirs])
    fields = {key: union(ours.get(key, {}), theirs.get(key, {})) for key in order}
    if len(order) > _MOST_KEYS or "properties" not in first or "properties" not in second:
        values: Schema = {}
        for each in (
            *fields.values(),
            first["additionalProperties"],
            second["additionalProperties"],
        ):
            values = union(values, each or {})
        return {"additionalProperties": values}
    required = [key for key in order if key in first["required"] and key in second["required"]]
    return {"properties": fields, "required": required, "additionalProperties": False}


def _in_one_order(orders: Iterable[Iterable[str]]) -> list[str]:
    """A grammar fixes the keys' order, so a key that only some have goes where those had it."""
    merged: list[str] = []
    for keys in orders:
        place = 0
        for key in keys:
            if key not in merged:
                merged.insert(place, key)
            place = merged.index(key) + 1
    return merged
