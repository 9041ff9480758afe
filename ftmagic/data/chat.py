"""Conversations as the model's chat template writes them, in training and in use alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ftmagic.records.errors import FtmagicError
from ftmagic.records.examples import Message, Tool, message, with_system
from ftmagic.records.facts import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# Letters only, so that no template trims, escapes or splits them.
MARK = "QZXMARKXZQ"

# For base models. It adds no token, since LoRA would leave a new token's embedding untrained.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}"
    "{{ 'Assistant: ' + message.content | trim + eos_token }}"
    "{% else %}{{ message.role | capitalize + ': ' + message.content | trim }}{% endif %}"
    "{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class TemplateRejects(Exception):
    """The template raised on this conversation."""


class ChatFormat:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", template: Template, system: str | None
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.system = system

    def folded(self, messages: list[Message]) -> list[Message]:
        """For a template without a system turn, that text opens the first user turn."""
        roles = [turn["role"] for turn in messages[:2]]
        if not self.template.folds_system or roles != ["system", "user"]:
            return messages
        system, user, *rest = messages
        return [user | {"content": f"{system['content']}\n\n{user['content']}"}, *rest]

    def render(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, prompt: bool = False
    ) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    list(messages),
                    tools=tools,
                    tokenize=False,
                    add_generation_prompt=prompt,
                    **self.template.options,
                )
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateRejects(str(error)) from None

    def prompt(self, messages: Sequence[Message], tools: list[Tool] | None = None) -> str:
        return self.render(self.folded(with_system(messages, self.system)), tools, prompt=True)


def added_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    """Control tokens. Not all are flagged as special; some vocabularies add runs of spaces too."""
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip()
    }


def opening_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The BOS that this tokenizer puts before plain text, if it does."""
    first: list[int] = tokenizer("a")["input_ids"][:1]
    return first if first == [tokenizer.bos_token_id] else []


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def template_source(tokenizer: "PreTrainedTokenizerBase") -> str:
    source = tokenizer.chat_template or ""
    return "".join(source.values()) if isinstance(source, dict) else str(source)


def study_template(
    tokenizer: "PreTrainedTokenizerBase",
    options: Mapping[str, object],
    model_stop_ids: Sequence[int],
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
    chat = ChatFormat(tokenizer, Template(options=dict(options)), None)
    last_end, earlier_end = _turn_end(chat, exchanges=1), _turn_end(chat, exchanges=2)
    ends = (tokenizer.eos_token_id if last_end is None else last_end, earlier_end)
    stop_ids = [id for id in (*ends, tokenizer.eos_token_id, *model_stop_ids) if id is not None]
    return Template(
        own=own,
        options=dict(options),
        folds_system=not _keeps_system(chat),
        closes_turns=earlier_end is not None,
        stop_ids=list(dict.fromkeys(stop_ids)),
        stop_token=tokenizer.convert_ids_to_tokens(stop_ids[0]),
    )


def _turn_end(chat: ChatFormat, exchanges: int) -> int | None:
    """The token after the first answer. A few templates have another for the last answer."""
    try:
        text = chat.render([message("user", "Hello"), message("assistant", MARK)] * exchanges)
    except TemplateRejects:
        return None
    ids = {token: index for index, token in added_tokens(chat.tokenizer).items()}
    found = any_of(ids).match(text.partition(MARK)[2].lstrip())
    return ids[found[0]] if found else None


def _keeps_system(chat: ChatFormat) -> bool:
    turns = [message("system", MARK), message("user", "Hello"), message("assistant", "Hello")]
    try:
        return MARK in chat.render(turns)
    except TemplateRejects:
        return False
