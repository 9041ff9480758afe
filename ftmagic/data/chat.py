"""Conversations as the model's chat template writes them, in training and in use alike."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from ftmagic.messages import FtmagicError
from ftmagic.serving.chat import (
    MARK,
    ChatFormat,
    Template,
    TemplateRejects,
    opening_ids,
)
from ftmagic.serving.turns import ToolCall, message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# For base models. It needs no new token, so the adapter fits the base as it is published.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}"
    "{{ 'Assistant: ' + message.content | trim + eos_token }}"
    "{% else %}{{ message.role | capitalize + ': ' + message.content | trim }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def added_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    """Control tokens. Not all are flagged as special; some vocabularies add runs of spaces too."""
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip()
    }


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def template_source(tokenizer: "PreTrainedTokenizerBase") -> str:
    source = tokenizer.chat_template or ""
    return "".join(source.values()) if isinstance(source, dict) else str(source)


def pin_date(
    tokenizer: "PreTrainedTokenizerBase", day: datetime, options: Mapping[str, object]
) -> None:
    """Llama 3.2's template and others write today's date, which would change the prompt daily.

    The date goes into the template's source, so that every export and server has it too.
    """

    def pinned(source: str) -> str:
        source = _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), source)
        # llama.cpp hands Llama's templates a `date_string` of its own.
        is_chosen = "date_string" in options
        return source if is_chosen else source.replace("not date_string is defined", "true")

    if isinstance(own := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: pinned(each) for name, each in own.items()}
    elif own:
        tokenizer.chat_template = pinned(own)


def study_template(
    tokenizer: "PreTrainedTokenizerBase",
    options: Mapping[str, object],
    model_stop_ids: Sequence[int],
    has_parts: bool = False,
) -> Template:
    """Find out how the template ends a turn and treats a system prompt, by rendering samples.

    A tokenizer without a template is given the plain one, which is then saved with it.
    """
    if tokenizer.eos_token is None:
        raise FtmagicError(
            "The tokenizer has no end-of-text token, so the model could not learn to stop.",
            "Choose a causal language model whose tokenizer defines `eos_token`.",
            id="stop-token-not-trained",
        )
    own = bool(tokenizer.chat_template)
    if not own:
        bos = "{{ bos_token }}" if opening_ids(tokenizer) else ""
        tokenizer.chat_template = bos + _PLAIN_TEMPLATE
    chat = ChatFormat(tokenizer, Template(options=dict(options), has_parts=has_parts), None)
    ids = {token: index for index, token in added_tokens(tokenizer).items()}
    controls, answer = any_of(ids), message("assistant", MARK)
    # A few templates end the last answer on another token than the earlier ones.
    last_end, earlier_end = (
        (found := controls.match(chat.after_answer(turns).lstrip())) and found[0]
        for turns in ([answer], [answer, message("user", "Hello"), answer])
    )
    # gpt-oss ends its reasoning on that token too, and must go on from there to its answer.
    reasoned = chat.after_answer([answer | {"reasoning_content": MARK}]).rpartition(MARK)[0]
    is_within = earlier_end != last_end and earlier_end in controls.findall(reasoned)
    ends = [
        last_end or tokenizer.eos_token,
        None if is_within else earlier_end,
        tokenizer.eos_token,
    ]
    stop_ids = [*(tokenizer.convert_tokens_to_ids(end) for end in ends if end), *model_stop_ids]
    if call_end := _call_end(chat, controls):
        stop_ids.append(ids[call_end])
    return Template(
        own=own,
        options=dict(options),
        has_parts=has_parts,
        folds_system=not _keeps_system(chat),
        answer_opening=_answer_opening(chat),
        stop_ids=list(dict.fromkeys(stop_ids)),
        stop_token=tokenizer.convert_ids_to_tokens(stop_ids[0]),
    )


def _answer_opening(chat: ChatFormat) -> str:
    question = message("user", "Hello")
    try:
        prompt = chat.render([question], prompt=True)
        before, mark, _ = chat.render([question, message("assistant", MARK)]).partition(MARK)
    except TemplateRejects:
        return ""
    return before.removeprefix(prompt).strip() if mark and before.startswith(prompt) else ""


def _call_end(chat: ChatFormat, controls: re.Pattern[str]) -> str | None:
    """The token on which a model waits for its tools' results, where it has one for that."""
    call = ToolCall(type="function", function={"name": MARK, "arguments": {}}, id="123456789")
    calling = [message("assistant", "") | {"tool_calls": [call] * count} for count in (1, 2)]
    plain, once, twice = (
        chat.after_answer([turn]).rstrip() for turn in (message("assistant", MARK), *calling)
    )
    end = next(reversed(controls.findall(once)), None)
    # One that closes each call would stop the model before its second.
    is_own = end and once.endswith(end) and end not in plain and twice.count(end) <= 1
    return end if is_own else None


def _keeps_system(chat: ChatFormat) -> bool:
    turns = [message("system", MARK), message("user", "Hello"), message("assistant", "Hello")]
    try:
        return MARK in chat.render(turns)
    except TemplateRejects:
        return False
