"""JSON and tool calls, as they stand in an answer's text."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from pydantic import JsonValue

from ftmagic.records.examples import Function

Structure = dict[str, JsonValue] | list[JsonValue]

_MOST_OPENINGS = 200


def parsed(text: str) -> Structure | None:
    """Where the whole text is one JSON object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_constant=_refuse), dict | list):
            return value
    return None


def structures_in(text: str) -> Iterator[Structure]:
    """Those that stand anywhere in it, each before the ones within it."""
    for _, opening in zip(range(_MOST_OPENINGS), re.finditer(r"[{\[]", text), strict=False):
        with suppress(ValueError, RecursionError):
            yield json.JSONDecoder(parse_constant=_refuse).raw_decode(text, opening.start())[0]


def fields_of(value: JsonValue, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each value that is no object, by its path, and spelt so that equal values are equal."""
    if not isinstance(value, dict) or not value:
        return {path: json.dumps(_with_plain_numbers(value), sort_keys=True)}
    return {
        inner: leaf
        for key, each in value.items()
        for inner, leaf in fields_of(each, (*path, key)).items()
    }


def tools_named(text: str, offered: list[str]) -> set[str]:
    """Templates write calls in many ways, but all write the name."""
    return {name for name in offered if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)}


def has_arguments(text: str, call: Function) -> bool:
    """As a JSON object. Where a template writes no JSON, as each name followed by its value."""
    expected, wanted = call["arguments"], fields_of(call["arguments"])
    if objects := [each for each in structures_in(text) if isinstance(each, dict)]:
        return any(fields_of(each) == wanted for each in objects)
    values = expected.items() if isinstance(expected, dict) else ()
    spelt = ((key, each if isinstance(each, str) else json.dumps(each)) for key, each in values)
    return all(
        re.search(rf"(?<!\w){re.escape(key)}\W+{re.escape(value)}(?![\w.])", text)
        for key, value in spelt
    )


def _with_plain_numbers(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return list(map(_with_plain_numbers, value))
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")
