"""Faults in the columns that a data set still has beside its tokens."""

import json
import math
import re
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from ftmagic.messages import shortened
from ftmagic.records.data import Fault

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "model"}
# Enough of a turn to find it by.
_PROBE_CHARACTERS = 24
_MISSING_AS_TEXT = re.compile(r"\b(None|nan)\b")


def turns_of(columns: dict[str, object]) -> list[dict[str, Any]]:
    lists = (columns.get(name) for name in ("messages", "prompt", "completion"))
    turns = [turn for each in lists if isinstance(each, list) for turn in each]
    return [turn for turn in turns if isinstance(turn, dict) and "role" in turn]


def column_faults(
    columns: dict[str, object], ids: list[int], tokenizer: "PreTrainedTokenizerBase", is_whole: bool
) -> dict[Fault, str]:
    turns, text = turns_of(columns), tokenizer.decode(ids)
    calls = [call.get("function", call) for turn in turns for call in turn.get("tool_calls") or ()]
    arguments = [call.get("arguments") for call in calls]
    missing = [name for name, value in columns.items() if _is_missing(value)]
    faults: dict[Fault, str] = {}
    if unknown := [turn["role"] for turn in turns if turn["role"] not in _ROLES]:
        faults["unknown_role"] = shortened(str(unknown[0]))
    elif is_whole and (lost := _lost_turn(turns, calls, text)):
        faults["turn_lost"] = lost
    elif is_whole and turns and _prompt_differs(columns, text, tokenizer):
        faults["prompt_differs"] = ""
    if any(isinstance(each, str) and json.dumps(each)[1:-1] in text for each in arguments):
        faults["string_arguments"] = ""
    if _has_null([columns.get("tools") or [], arguments]) and re.search(r"\b(null|None)\b", text):
        faults["null_keys"] = ""
    if missing and not turns and _MISSING_AS_TEXT.search(text):
        faults["missing_cell"] = shortened(missing[0])
    return faults


def _lost_turn(
    turns: list[dict[str, object]], calls: list[dict[str, object]], text: str
) -> str | None:
    written = _letters(text)
    for turn in turns:
        content = turn.get("content")
        # Templates drop the reasoning of earlier turns on purpose, and escape a tool's result.
        if isinstance(content, str) and turn["role"] in ("system", "user", "assistant"):
            said = _letters(content.rpartition("</think>")[2])
            if said[:_PROBE_CHARACTERS] not in written:
                return f"a turn of the {turn['role']}"
    is_lost = any(_letters(str(call.get("name"))) not in written for call in calls)
    return "a tool call" if is_lost else None


def _prompt_differs(
    columns: dict[str, Any], text: str, tokenizer: "PreTrainedTokenizerBase"
) -> bool:
    if not isinstance(columns.get("prompt"), list) or columns.get("tools"):
        return False
    options = columns.get("chat_template_kwargs") or {}
    try:
        asked = tokenizer.apply_chat_template(
            columns["prompt"], add_generation_prompt=True, tokenize=False, **options
        )
    except (TemplateError, ValueError):  # the trainer was given a template of its own
        return False
    return not _letters(text).startswith(_letters(asked))


def _letters(text: str) -> str:
    """Decoding changes spaces, and a normalizer may change whatever is not ASCII."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _has_null(value: object) -> bool:
    if isinstance(value, dict):
        return any(
            (each is None and k != "default") or _has_null(each) for k, each in value.items()
        )
    return isinstance(value, list) and any(map(_has_null, value))


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
