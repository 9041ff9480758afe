"""The chat template as an export carries it, so that a bare question gets the trained prompt."""

import json
import re
from functools import partial

from ftmagic.messages import FtmagicError
from ftmagic.records.model import ChatTemplate
from ftmagic.serving.chat import MARK, ChatFormat, TemplateRejects, opening_ids
from ftmagic.serving.turns import message

# Jinja and Go both read a string as JSON writes it.
_quoted = partial(json.dumps, ensure_ascii=False)

_PART = "[{'type': 'text', 'text': %s}]"
_WITH_SYSTEM = (
    "{%- if messages and messages[0]['role'] != 'system'UNLESS %}"
    "{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages %}{%- endif %}"
)
# A caller may have folded it in already, as the cards of earlier exports asked.
_UNLESS_FOLDED = " and not (messages[0]['content'] | string).startswith(SYSTEM)"
_FOLDING = (
    "{%- if messages | length > 1 and messages[0]['role'] == 'system' "
    "and messages[1]['role'] == 'user' %}{%- set messages = [{'role': 'user', 'content': "
    "messages[0]['content'] + '\\n\\n' + messages[1]['content']}] + messages[2:] %}{%- endif %}"
)


def with_its_defaults(chat: ChatFormat, tools: object = None) -> ChatTemplate:
    """The run's system prompt, tools and template options, wherever a caller gives none."""
    opening = "".join(
        f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
        for name, value in chat.template.options.items()
        if name.isidentifier()
    )
    if tools:
        opening += "{%- if tools is not defined or tools is none %}"
        opening += f"{{%- set tools = {_literal(tools)} %}}{{%- endif %}}"
    folds = chat.template.folds_system
    if chat.system:
        default = _WITH_SYSTEM.replace("UNLESS", _UNLESS_FOLDED * folds)
        if chat.template.has_parts:
            default = default.replace("'content': SYSTEM", f"'content': {_PART % 'SYSTEM'}")
        opening += default.replace("SYSTEM", _quoted(chat.system))
    between = _PART % r"'\n\n'" if chat.template.has_parts else r"'\n\n'"
    opening += _FOLDING.replace(r"'\n\n'", between) * folds
    own: ChatTemplate = chat.tokenizer.chat_template
    return opening + own if isinstance(own, str) else {k: opening + v for k, v in own.items()}


def for_ollama(chat: ChatFormat) -> str:
    """The template in Go's language, read off what the exported template writes around each
    turn."""
    turns = [message(role, MARK) for role in ("system", "user", "assistant", "user")]
    try:
        whole, without = (chat.render(each, prompt=True).split(MARK) for each in (turns, turns[1:]))
    except TemplateRejects:
        whole = without = []
    if len(whole) != len(turns) + 1 or len(without) != len(turns):
        raise FtmagicError(
            "This model's chat template cannot be written in Ollama's language.",
            "Export `gguf`, and serve that with `llama-server`, which reads the template as it is.",
        )
    if opening_ids(chat.tokenizer):  # which Ollama adds by itself
        whole[0], without[0] = (
            each[0].removeprefix(chat.tokenizer.bos_token) for each in (whole, without)
        )
    system, first, answer, later, end, alone = (
        f"{{{{ {_quoted(each)} }}}}" for each in (*whole, without[0])
    )
    return (
        "{{ if .System }}" + system + "{{ .System }}" + first + "{{ else }}" + alone + "{{ end }}"
        "{{ $begun := false }}{{ range .Messages }}"
        '{{ if eq .Role "assistant" }}' + answer + "{{ .Content }}"
        '{{ else if ne .Role "system" }}{{ if $begun }}' + later + "{{ end }}"
        "{{ $begun = true }}{{ .Content }}{{ end }}{{ end }}" + end
    )


def _literal(value: object) -> str:
    return re.sub(r'("(?:\\.|[^"\\])*")|null', lambda found: found[1] or "none", _quoted(value))
