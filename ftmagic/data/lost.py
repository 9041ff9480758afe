"""Whether all that a conversation says is in what the template wrote for it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from pydantic import JsonValue

from ftmagic.serving.chat import MARK
from ftmagic.serving.turns import PLACE, Message, Tool

_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"\w+")


def first_lost(
    messages: Sequence[Message], tools: list[Tool] | None, text: str, answers: Mapping[int, str]
) -> str | None:
    """What a trained turn says must be in its entry of `answers`, and the rest in `text`."""
    for index, turn in enumerate(messages):
        for what, said in _said(turn, is_trained=index in answers):
            if not _holds(answers.get(index, text), said):
                return what
    if not all(_holds(text, str(tool["function"]["name"])) for tool in tools or ()):
        return "the list of tools"
    return None


def reasons(turn: Message) -> bool:
    return "reasoning_content" in turn or "</think>" in turn["content"]


def outline(messages: Sequence[Message]) -> tuple[object, ...]:
    """All that `marked` keeps of a conversation and that a template would branch on."""
    return tuple(
        (
            *(turn["role"], turn.get("weight"), len(turn.get("tool_calls", ()))),
            *(bool(turn["content"].strip()), "</think>" in turn["content"], *sorted(turn)),
        )
        for turn in messages
    )


def marked(messages: Sequence[Message]) -> list[Message]:
    """The conversation with a different mark for each text."""
    marks = (f"{MARK}{number}Z" for number in count())
    turns = [turn.copy() for turn in messages]
    for turn in turns:
        turn.pop("images", None)
        if turn["content"].strip():
            inline = f"<think>{next(marks)}</think>" * ("</think>" in turn["content"])
            turn["content"] = inline + next(marks)
        if "reasoning_content" in turn:
            turn["reasoning_content"] = next(marks)
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": {"name": next(marks), "arguments": {next(marks): next(marks)}}}
                for call in turn["tool_calls"]
            ]
    return turns


def _said(turn: Message, is_trained: bool) -> Iterator[tuple[str, str]]:
    for call in turn.get("tool_calls", ()):
        for text in (call["function"]["name"], *_texts_in(call["function"]["arguments"])):
            yield "a tool call", text
    *thoughts, answer = _THINK_TAG.split(turn["content"].replace(PLACE, " "))
    yield f"a turn of the role {turn['role']}", answer
    # Templates drop the reasoning of an answer that is only context, as they do in use.
    if is_trained or turn["role"] != "assistant":
        for thought in (*thoughts, turn.get("reasoning_content", "")):
            yield "the reasoning", thought


def _texts_in(value: JsonValue) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value if isinstance(value, list) else (*value, *value.values()):
            yield from _texts_in(item)


def _holds(text: str, said: str) -> bool:
    """Word by word, where a template has quoted or escaped it."""
    return said.strip() in text or all(
        word in text or json.dumps(word)[1:-1] in text for word in set(_WORD.findall(said))
    )
