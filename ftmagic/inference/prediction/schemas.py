"""The JSON schema that training answers have, and a schema as a grammar."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import llguidance

from ftmagic.data.table import MAX_DEPTH
from ftmagic.inference.scoring.structure import parsed
from ftmagic.records.errors import FtmagicError

Schema = Mapping[str, Any]

# With more keys than this, an object is a map, whose keys are data.
_MOST_KEYS = 100
_ESCAPES = "json_allow_general_unicode_escapes"
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}


def schema_of(answers: Sequence[str]) -> Schema:
    """Keys, nesting and types. Values stay free, since new rows bring new ones."""
    found = [each for each in map(parsed, answers) if each is not None]
    return _of_values(found, 1) if found else {"type": ["object", "array"]}


def _separators_of(answers: Sequence[str]) -> tuple[str, str] | None:
    """Where all are alike or none is JSON, since a model that may write spaces can loop on them."""
    pairs = [(text, value) for text in answers if (value := parsed(text)) is not None]
    for separators in ((", ", ": "), (",", ":")):
        if all(
            text
            in (json.dumps(value, separators=separators, ensure_ascii=it) for it in (False, True))
            for text, value in pairs
        ):
            return separators
    return None


def grammar_of(schema: Schema, answers: Sequence[str]) -> str:
    """Spelt as the `answers` are. Some templates put a space before one, in its first token."""
    options: dict[str, object] = {"coerce_one_of": True}
    if any("\\u" in each for each in answers):
        options[_ESCAPES] = True
    if separators := _separators_of(answers):
        options |= {"item_separator": separators[0], "key_separator": separators[1]}
        options["whitespace_flexible"] = False
    else:
        options["whitespace_pattern"] = r"[\x20\n\t]{1,40}"
    try:
        stated = json.dumps({**schema, "x-guidance": options})
    except (TypeError, ValueError, RecursionError) as error:
        problem = str(error)
    else:
        grammar = llguidance.LLMatcher.grammar_from_lark(
            f'start: " "? value\nvalue: %json {stated}'
        )
        if not (problem := llguidance.LLMatcher.validate_grammar(grammar)):
            return grammar
    if f"unknown field `{_ESCAPES}`" in problem:
        raise FtmagicError(
            "The answers were trained with escapes like `\\u00e9`, which this "
            "llguidance cannot enforce.",
            'Run `%pip install "llguidance>=1.9"`, or pass `constrain=False`.',
        )
    raise FtmagicError(
        f"The schema cannot be enforced: {problem.splitlines()[0][:300]}",
        "Give a JSON schema without that part, as a dict or as a pydantic model.",
    )


def _of_values(values: Sequence[Any], depth: int) -> Schema:
    if depth > MAX_DEPTH:
        return {}
    kinds = {_TYPES[type(each)] for each in values if type(each) in _TYPES}
    kinds -= {"integer"} if "number" in kinds else set()
    choices: list[Schema] = [{"type": kind} for kind in sorted(kinds)]
    if arrays := [each for each in values if isinstance(each, list)]:
        items = [item for each in arrays for item in each]
        choices.append({"type": "array", "items": _of_values(items, depth + 1)})
    if objects := [each for each in values if isinstance(each, dict)]:
        choices.append({"type": "object", **_of_objects(objects, depth + 1)})
    return {"anyOf": choices} if len(choices) > 1 else next(iter(choices), {})


def _of_objects(objects: Sequence[Mapping[str, Any]], depth: int) -> Schema:
    cells = defaultdict(list)
    for key, value in (item for each in objects for item in each.items()):
        cells[key].append(value)
    if len(cells) > _MOST_KEYS:
        values = [value for each in cells.values() for value in each]
        return {"additionalProperties": _of_values(values, depth)}
    # A grammar fixes the keys' order, so one that only some answers have goes where those had it.
    order: list[str] = []
    for keys in dict.fromkeys(map(tuple, objects)):
        place = 0
        for key in keys:
            if key not in order:
                order.insert(place, key)
            place = order.index(key) + 1
    return {
        "properties": {key: _of_values(cells[key], depth) for key in order},
        "required": [key for key in order if len(cells[key]) == len(objects)],
        "additionalProperties": False,
    }
