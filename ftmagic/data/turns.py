"""Turns in OpenAI's and ShareGPT's spellings, as the messages that chat templates take."""

import json
from typing import Any

from ftmagic.data.cells import as_structure, as_text, without_nulls
from ftmagic.data.table import BadRow
from ftmagic.records.examples import Message, Tool, ToolCall, message
from ftmagic.records.wording import code, shortened

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def looks_like_turns(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return {"from", "value"} <= first.keys() or (
        "role" in first and not first.keys().isdisjoint(("content", "tool_calls"))
    )


def read_turns(value: object, column: str) -> list[Message]:
    turns = as_structure(value, column)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise BadRow(
            f"`{column}` holds no list of turns.",
            'Write [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].',
        )
    return [_read_turn(turn, number) for number, turn in enumerate(turns, 1)]


def read_tools(value: object, column: str) -> list[Tool]:
    tools = as_structure(value, column) or []
    specs = [as_structure(tool, column) for tool in (tools if isinstance(tools, list) else [tools])]
    functions = [spec.get("function", spec) if isinstance(spec, dict) else None for spec in specs]
    if not all(isinstance(function, dict) and function.get("name") for function in functions):
        raise BadRow(f"a tool in `{column}` has no name.", "Give each a `name` and `parameters`.")
    return [{"type": "function", "function": without_nulls(function)} for function in functions]


def _read_turn(turn: Any, number: int) -> Message:
    spelt = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if spelt is None:
        fix = "Give each turn `role` and `content`, or `from` and `value`."
        raise BadRow(f"turn {number} has no role.", fix)
    word = str(spelt).strip().lower()
    if word not in ROLES:
        fix = f"Use {code(dict.fromkeys(ROLES.values()), 'or')}."
        raise BadRow(f"turn {number} has the unknown role `{shortened(str(spelt))}`.", fix)
    content = turn.get("content") if turn.get("content") is not None else turn.get("value")
    calls = as_structure(turn.get("tool_calls") or turn.get("function_call"), "tool_calls")
    if word == "function_call":
        content, calls = None, as_structure(content, "function_call")
    elif not calls and turn.keys().isdisjoint(("content", "value")):
        raise BadRow(f"turn {number} has no text.", "Put its text under `content`.")
    calls = [calls] if isinstance(calls, dict | str | int | float) else list(calls or [])
    reasoning = turn.get("reasoning_content") or turn.get("thinking") or turn.get("reasoning") or ""
    if isinstance(content, list) and _are_parts(content):
        content, thought, part_calls = _read_parts(content, number)
        reasoning, calls = reasoning or thought, calls + part_calls
    elif isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False)
    read = message(ROLES[word], as_text(content, "content"))
    if calls:
        read["tool_calls"] = [_read_call(call, number) for call in calls]
    if reasoning:
        read["reasoning_content"] = as_text(reasoning, "reasoning_content")
    if turn.get("name"):
        read["name"] = turn["name"]
    if turn.get("tool_call_id"):
        read["tool_call_id"] = turn["tool_call_id"]
    if 0 in (turn.get("weight"), turn.get("loss_weight")):
        read["weight"] = 0
    return read


def _are_parts(content: list[object]) -> bool:
    return all(isinstance(part, dict) and "type" in part for part in content)


def _read_parts(parts: list[dict[str, object]], number: int) -> tuple[str, str, list[Any]]:
    text, reasoning, calls = "", "", []
    for part in parts:
        kind = part["type"]
        value = next((part[key] for key in ("text", "value") if part.get(key) is not None), None)
        if kind in _TEXT_PARTS:
            text += as_text(value, "content")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value or part.get("thinking"), "content")
        elif kind == "tool_call":
            calls.append(as_structure(value, "tool_call"))
        else:
            raise BadRow(
                f"turn {number} has a part of type `{shortened(str(kind))}`.",
                "ftmagic trains on text: remove the rows that hold images, audio or files.",
            )
    return text, reasoning, calls


def _read_call(call: Any, number: int) -> ToolCall:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(
            f"a tool call in turn {number} has no name.", "Give it `name` and `arguments`."
        )
    # OpenAI keeps arguments as JSON text; templates would encode that text a second time.
    arguments = as_structure(function.get("arguments"), "arguments") or {}
    read = ToolCall(type="function", function={"name": function["name"], "arguments": arguments})
    return read | {"id": call["id"]} if call.get("id") else read
