"""A JSON schema as a grammar that an answer is held to."""

import copy
import functools
import json
import operator
from contextlib import suppress
from typing import Any

import llguidance
from pydantic import JsonValue

from ftmagic.messages import FtmagicError
from ftmagic.serving.task import NUMBER, JsonStyle, Schema

Structure = dict[str, JsonValue] | list[JsonValue]

WHITESPACE = r"[\x20\n\t]{1,40}"
_ESCAPES = "json_allow_general_unicode_escapes"


def parsed(text: str) -> Structure | None:
    """The text's value, where all of it is one JSON object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text, parse_constant=refuse_constant), dict | list):
            return value
    return None


def refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON.")


def with_style(schema: Schema, style: JsonStyle) -> str:
    """The schema as llguidance takes it."""
    options: dict[str, object] = {"coerce_one_of": True}
    if style.escapes_unicode:
        options[_ESCAPES] = True
    if separators := style.separators:
        options |= {"item_separator": separators[0], "key_separator": separators[1]}
        options["whitespace_flexible"] = False
    else:
        options["whitespace_pattern"] = WHITESPACE
    return json.dumps({**schema, "x-guidance": options})


def grammar_of(schema: Schema, style: JsonStyle) -> str:
    """Some templates put a space before an answer, in its first token."""
    try:
        stated = with_style(schema, style)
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


def number_grammar() -> str:
    return str(llguidance.LLMatcher.grammar_from_lark(f'start: " "? /{NUMBER}/'))


def in_trained_order(schema: Schema, trained: Schema | None) -> Schema:
    """A user's schema with the keys of each object in the order that the model learnt to write."""
    ordered = copy.deepcopy(dict(schema))
    seen: set[int] = set()

    def reorder(node: Any, like: Any) -> None:
        if not (isinstance(node, dict) and like) or id(node) in seen:
            return
        seen.add(id(node))
        for each in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            reorder(each, like)
        if str(node.get("$ref")).startswith("#/"):
            with suppress(KeyError, TypeError):  # which the grammar then reports
                reorder(
                    functools.reduce(operator.getitem, node["$ref"].split("/")[1:], ordered), like
                )
        for choice in choices_of(like):
            reorder(node.get("items"), choice.get("items"))
            own, learnt = node.get("properties"), choice.get("properties")
            if isinstance(own, dict) and learnt:
                node["properties"] = {key: own[key] for key in learnt if key in own} | own
                for key in own.keys() & learnt.keys():
                    reorder(own[key], learnt[key])

    reorder(ordered, trained)
    return ordered


def choices_of(schema: Any) -> list[Schema]:
    if not isinstance(schema, dict):
        return [{}]
    if isinstance(kinds := schema.get("type"), list):
        return [schema | {"type": kind} for kind in kinds]
    inner = schema.get("anyOf") or schema.get("oneOf") or ()
    return [choice for each in inner for choice in choices_of(each)] or [schema]
