"""The tool calls in an answer, in the ways that chat templates write them."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from ftmagic.serving.schemas import refuse_constant
from ftmagic.serving.turns import Function
from ftmagic.tasks.parts import fields_of

_MOST_OPENINGS, _LONGEST_NAME = 200, 200
_NAME = r"[\w.-]+"
# A name that only markup parts from its arguments, as with gpt-oss, Mistral, DeepSeek and Kimi.
_BEFORE_ARGUMENTS = re.compile(
    rf"(?:^|[>\]=\n]|functions\.)\s*(?:functions\.)?({_NAME})(?::\d+)?"
    r"(?:>|\s|\[[A-Z_]+\]|\[CALL_ID\]\w+|<[|\uff5c][^<>]*>(?:commentary)?(?: ?json)?|```json)*$"
)
# A call's opening and its arguments, as Qwen3-Coder, MiniMax, GLM and Gemma write them.
_IN_TAGS = (
    (
        rf"<function=({_NAME})>",
        r"<parameter=([^>]+)>(.*?)(?=</parameter>|<parameter=|</function>|\Z)",
    ),
    (rf'<invoke name="({_NAME})">', r'<parameter name="([^"]+)"[^>]*>(.*?)</parameter>'),
    (
        rf"<tool_call>\s*({_NAME})\s*(?=<)",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
    (rf"call:({_NAME})\{{", r'(\w+):(?:<escape>|<\|"\|>)?((?<=>).*?(?=<escape>|<\|"\|>)|[^,}]*)'),
)


class _Untyped(str):
    """An argument between tags, where `2` may be a number or a text."""


def calls_in(text: str, tools: Collection[str]) -> list[Function]:
    """A name from `tools` counts as a call only with arguments or markup, and never in prose."""
    for opening, argument in _IN_TAGS:
        _, *parts = re.split(opening, text)
        if parts and not any(body.lstrip().startswith("{") for body in parts[1::2]):
            return [
                {"name": name, "arguments": _untyped(re.findall(argument, body, re.DOTALL))}
                for name, body in zip(parts[::2], parts[1::2], strict=True)
            ]
    return _as_python(text) or list(_as_json(text, tools))


def _untyped(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    return {key: _Untyped(value.strip()) for key, value in pairs}


def _as_python(text: str) -> list[Function]:
    """`search(q="a")` or a list of such, where that is all the answer says."""
    bare = re.sub(r"<\|[\w ]*\|>|</?\w+>|```\w*", "\n", text).strip()
    with (
        suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),  # about escapes that Python does not know
    ):
        values = [getattr(line, "value", None) for line in ast.parse(bare).body]
        nodes = [
            n for each in values for n in (each.elts if isinstance(each, ast.List) else [each])
        ]
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        return list(map(_python_call, calls)) if len(calls) == len(nodes) else []
    return []


def _python_call(call: ast.Call) -> Function:
    named = {str(each.arg): each.value for each in call.keywords}
    nodes = {str(place): each for place, each in enumerate(call.args)} | named
    arguments = {
        key: json.loads(each.id) if isinstance(each, ast.Name) else ast.literal_eval(each)
        for key, each in nodes.items()
    }
    return {"name": ast.unparse(call.func), "arguments": json.loads(json.dumps(arguments))}


def _as_json(text: str, tools: Collection[str]) -> Iterator[Function]:
    end, decoder = 0, json.JSONDecoder(parse_constant=refuse_constant)
    for _, opening in zip(range(_MOST_OPENINGS), re.finditer(r"\{", text), strict=False):
        if (start := opening.start()) < end:
            continue
        with suppress(ValueError, RecursionError):
            value, after = decoder.raw_decode(text, start)
            named = _BEFORE_ARGUMENTS.search(text[end:start][-_LONGEST_NAME:])
            end = after
            if named and named[1] in tools:
                yield {"name": named[1], "arguments": value}
            else:
                yield from _stated_in(value, tools)


def _stated_in(value: Any, tools: Collection[str]) -> Iterator[Function]:
    if isinstance(value, list):
        yield from (call for each in value for call in _stated_in(each, tools))
    elif isinstance(value, dict):
        name = value.get("name", value.get("tool_name"))
        arguments = next((value[key] for key in ("arguments", "parameters") if key in value), None)
        if isinstance(name, str) and (arguments is not None or name in tools):
            with suppress(ValueError, TypeError):  # OpenAI has them as JSON text
                arguments = json.loads(arguments)  # type: ignore[arg-type]
            yield {"name": name, "arguments": arguments or {}}
        else:
            yield from _stated_in([value.get("function"), value.get("tool_calls")], tools)


def are_the_same(given: Sequence[Function], due: Sequence[Function]) -> bool:
    """Whether each call that is due is made once, in any order, and no other."""
    left = list(given)
    for call in due:
        if not (match := next((each for each in left if _is_same_call(each, call)), None)):
            return False
        left.remove(match)
    return not left


def _is_same_call(given: Function, due: Function) -> bool:
    ours, theirs = given["arguments"], due["arguments"]
    if isinstance(ours, dict) and isinstance(theirs, dict):
        ours = {key: _typed_like(each, theirs.get(key)) for key, each in ours.items()}
    return given["name"] == due["name"] and fields_of(ours) == fields_of(theirs)


def _typed_like(value: Any, due: object) -> Any:
    if isinstance(value, _Untyped) and not isinstance(due, str):
        with suppress(ValueError, RecursionError):
            return due if value == str(due) else json.loads(value)
    return value
