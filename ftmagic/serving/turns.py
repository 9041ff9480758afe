"""Conversations: turns in OpenAI's and ShareGPT's spellings, as chat templates take them."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from pydantic import JsonValue

from ftmagic.messages import code, shortened
from ftmagic.serving.cells import (
    BadRow,
    as_structure,
    as_text,
    is_blank,
    is_image_part,
    without_nulls,
)

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
# As OpenAI, ms-swift, Axolotl and others mark an answer that carries no loss.
_LOSS_KEYS = ("weight", "loss_weight", "loss", "train", "training", "trainable")
_KEYS = {
    *("role", "from", "content", "value", "name", "tool_calls", "function_call", "tool_call_id"),
    *("reasoning_content", "thinking", "reasoning"),
}
_OFF, _ON = ("false", "0", "0.0"), ("true", "1", "1.0")
_SPEAKER = "(Human|User|Assistant|System): ?"

PLACE = "\ufffc"
"""Stands in a turn's text where each of its images goes."""


class Function(TypedDict):
    name: str
    arguments: JsonValue


class ToolCall(TypedDict):
    type: str
    function: Function
    id: NotRequired[str]


class Tool(TypedDict):
    type: str
    function: dict[str, JsonValue]


class Message(TypedDict):
    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    images: NotRequired[list[Any]]
    """A `RowImage` for each `PLACE` in the text. Until they are read, whatever the row gave."""
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    weight: NotRequired[int]
    """This is 0 for an answer that belongs to the prompt, and so carries no loss."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def images_in(messages: Sequence[Message]) -> list[Any]:
    return [each for turn in messages for each in turn.get("images", ())]


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    if system and messages[0]["role"] != "system":
        return [message("system", system), *messages]
    return list(messages)


def looks_like_turns(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return {"from", "value"} <= first.keys() or (
        "role" in first and not first.keys().isdisjoint(("content", "tool_calls"))
    )


def are_answer_turns(value: Any) -> bool:
    """A record with a `role` and a `content` may also be the very JSON that is to be learnt."""
    if not looks_like_turns(value):
        return False
    turns = [each for each in (value if isinstance(value, list) else [value]) if type(each) is dict]
    words = (str(turn.get("role") or turn.get("from")).strip().lower() for turn in turns)
    is_bare = isinstance(value, list) and not any(map(_unread_keys, turns))
    return is_bare or any(ROLES.get(word) == "assistant" for word in words)


def read_dialogue(text: str) -> list[Message] | None:
    """The turns of a text such as "Human: ... Assistant: ...", if it is one."""
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    before, *parts = re.split(rf"(?:^\s*|{gap}){_SPEAKER}", text)
    roles = [ROLES[speaker.lower()] for speaker in parts[::2]]
    if before or "user" not in roles or roles[-1] != "assistant":
        return None
    return [message(role, said.strip()) for role, said in zip(roles, parts[1::2], strict=True)]


def read_turns(value: object, column: str, unread: list[str] | None = None) -> list[Message]:
    """`unread` gains the keys that mean nothing here."""
    turns = as_structure(value, column)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not turns:
        raise BadRow(
            f"`{column}` holds no list of turns.",
            'Write [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].',
        )
    read = [_read_turn(turn, number) for number, turn in enumerate(turns, 1)]
    if unread is not None:
        unread += [key for turn in turns for key in _unread_keys(turn)]
    return read


def _unread_keys(turn: dict[str, object]) -> list[str]:
    return [
        key
        for key, value in turn.items()
        if key not in _KEYS
        and not (key == "images" and PLACE in str(turn.get("content")))
        and value not in (None, "", [], {})
        and not (key in _LOSS_KEYS and str(value).lower() in _OFF + _ON)
    ]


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
    # A turn that has been read before has its images beside its text.
    was_read = isinstance(content, str) and 0 < content.count(PLACE) == len(
        turn.get("images") or ()
    )
    images = turn["images"] if was_read else []
    if isinstance(content, list) and _are_parts(content):
        images = [_image_in(part) for part in content if is_image_part(part)]
        content, thought, part_calls = _read_parts(content, number, PLACE if images else "")
        reasoning, calls = reasoning or thought, calls + part_calls
    elif isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False)
    read = message(ROLES[word], as_text(content, "content"))
    if images:
        read["images"] = list(images)
    if calls:
        read["tool_calls"] = [_read_call(call, number) for call in calls]
    if reasoning:
        read["reasoning_content"] = as_text(reasoning, "reasoning_content")
    if turn.get("name"):
        read["name"] = turn["name"]
    if turn.get("tool_call_id"):
        read["tool_call_id"] = turn["tool_call_id"]
    if any(str(turn[key]).lower() in _OFF for key in _LOSS_KEYS if key in turn):
        read["weight"] = 0
    return read


def _are_parts(content: list[object]) -> bool:
    return all(isinstance(part, dict) and "type" in part for part in content)


def _image_in(part: dict[str, object]) -> object:
    """None where it is in a column of the row."""
    values = (part.get(key) for key in ("image", "image_url", "path", "url"))
    return next((each for each in values if not is_blank(each)), None)


def _read_parts(
    parts: list[dict[str, object]], number: int, place: str
) -> tuple[str, str, list[Any]]:
    text, reasoning, calls = "", "", []
    for part in parts:
        kind = part["type"]
        value = next((part[key] for key in ("text", "value") if part.get(key) is not None), None)
        if kind in _TEXT_PARTS:
            text += as_text(value, "content").replace(place, "")
        elif is_image_part(part):
            text += place
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value or part.get("thinking"), "content")
        elif kind == "tool_call":
            calls.append(as_structure(value, "tool_call"))
        else:
            raise BadRow(
                f"turn {number} has a part of type `{shortened(str(kind))}`.",
                "Only text and images are trained on: remove the rows with audio, video or files.",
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


class Row(TypedDict, total=False):
    """A row as a run stores it, whatever shape it came in. It has `text` or `messages`."""

    text: str
    document: bool
    """Whether that text is a whole file."""
    messages: list[Message]
    tools: list[Tool]
    chosen: list[Message]
    rejected: list[Message]
    """In a preference pair, the two answers to `messages`."""
    columns: dict[str, JsonValue]
    """In a prompt that has no answer, the whole record, which reward functions read."""
    is_text: bool
    """Whether that prompt was a text, and not a conversation."""
    extras: dict[str, float]
    """By role, the columns that only this method reads."""
    weight: float
    """The weight of the row's source, where that is not 1."""
    group: str
    latest: float
    """The value of the column that decides the evaluation set. A date is in seconds."""
    by: Literal["teacher", "person"]
    """Who gave the answer, where the table did not."""
    sample: bool
    """Whether the row is of a review's random sample, which gives the closing score."""
    teacher: str
    """The teacher's answer to such a row."""
    shown: bool
    """Whether the row may not evaluate: the teacher saw its answer, or a review has added it."""
    left_out: bool
    """Whether a person has dropped the row, or the teacher has not answered it."""
    against: str
    """Another system's answer, in a table that is being scored."""
    at: str
    """Where the row stands in its source."""
    unread_keys: list[str]
    """Keys on its turns that mean nothing here. Like `at`, they are no part of its identity."""
    eval: bool
