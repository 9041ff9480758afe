"""A training example on its way from a reader to the model: as a row, and then as tokens."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from pydantic import JsonValue

NO_LOSS = -100


class Encoded(NamedTuple):
    """A prompt as the model gets it."""

    ids: tuple[int, ...]
    pictures: tuple[str, ...]

    @classmethod
    def of(cls, ids: Iterable[int], pictures: Iterable[str] = ()) -> Self:
        return cls(tuple(ids), tuple(pictures))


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
    """A `Picture` for each `PLACE` in the text. Until they are read, whatever the row gave."""
    name: NotRequired[str]
    tool_call_id: NotRequired[str]
    weight: NotRequired[int]
    """It is 0 for an answer that belongs to the prompt, and so carries no loss."""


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
    """Its source's, where that is not 1."""
    at: str
    """Where the row stands in its source."""
    unread_keys: list[str]
    """Keys on its turns that mean nothing here. Like `at`, they are no part of its identity."""
    eval: bool


class Example(TypedDict):
    """A tokenized row, as the trainer's data set holds it."""

    input_ids: list[int]
    labels: list[int]
    rejected_ids: NotRequired[list[int]]
    rejected_labels: NotRequired[list[int]]
    row: NotRequired[str]
    """For a prompt that has no answer, its `Row` as JSON."""
    extras: NotRequired[dict[str, float]]
    pictures: NotRequired[list[str]]
    text_before: NotRequired[int]
    """The tokens before its first image. Past them, rows with equal ids are not alike."""


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def pictures_in(messages: Sequence[Message]) -> list[Any]:
    return [each for turn in messages for each in turn.get("images", ())]


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    if system and messages[0]["role"] != "system":
        return [message("system", system), *messages]
    return list(messages)
