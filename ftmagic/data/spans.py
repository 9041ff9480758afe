"""Which characters of a rendered row carry loss, and whether the template has lost any text.

Nothing is searched for. An answer is what the template writes after its own prompt when that turn
is the last. Where the whole conversation holds it in another form, as when earlier reasoning is
dropped, the answer is trained in a sequence of its own, as the model will meet it.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from pydantic import JsonValue

from ftmagic.data.chat import added_tokens, any_of
from ftmagic.records.data import Fault
from ftmagic.serving.chat import MARK, ChatFormat, TemplateRejects
from ftmagic.serving.turns import PLACE, Message, Row, Tool, message, with_system

_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"\w+")

_OUTLINES_KEPT = 4096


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
            inline = f"<think>{next(marks)}</think>" if "</think>" in turn["content"] else ""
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


@dataclass
class Rendered:
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    whole: bool = False
    """Every token is trained."""
    is_chat: bool = True


@dataclass
class RenderedRow:
    sequences: list[Rendered]
    faults: dict[Fault, str] = field(default_factory=dict)
    """Each fault with a detail, which may be empty."""
    answers: dict[int, str] = field(default_factory=dict)
    """What is trained of each turn, by its index."""
    everything: str = ""
    """All that the template wrote for the row."""


@dataclass(frozen=True)
class Answer:
    prompt: str
    body: str
    stop: str
    is_as_in_use: bool


class Renderer:
    def __init__(self, chat: ChatFormat, train_on: str) -> None:
        self._chat, self._train_on = chat, train_on
        tokenizer = chat.tokenizer
        self._eos: str = tokenizer.eos_token
        controls = added_tokens(tokenizer)
        self._stops = any_of(controls[i] for i in chat.template.stop_ids if i in controls)
        self._closing = re.compile(rf"\s*(?:{self._stops.pattern})")
        self._specials = any_of({*tokenizer.all_special_tokens, chat.template.stop_token})
        self._tail = self._after_the_last_answer()
        self._lost_by_outline: dict[object, str | None] = {}

    def render(self, row: Row) -> RenderedRow:
        if "text" in row:
            return self._plain_text(row["text"])
        turns = with_system(row["messages"], self._chat.system)
        messages, tools, is_prompt = self._chat.folded(turns), row.get("tools"), "columns" in row
        try:
            rendered = self._written(messages, tools, is_prompt)
            if lost := self._lost(messages, tools, is_prompt, rendered):
                return RenderedRow([Rendered(rendered.sequences[-1].text)], {"turn_lost": lost})
        except TemplateRejects as error:
            return RenderedRow([Rendered()], {"rejected": str(error)})
        if len(messages) < len(turns):
            rendered.faults["system_folded"] = ""
        if self._chat.system and turns[0]["content"] != self._chat.system:
            rendered.faults["own_system"] = ""
        unread = row.get("unread_keys", [])
        for turn in turns:
            if turn["role"] == "user" and not turn["content"].strip():
                rendered.faults["empty_prompt"] = ""
            if found := self._specials.search(turn["content"] + turn.get("reasoning_content", "")):
                rendered.faults["special_in_text"] = found[0]
            if turn["role"] != "tool" and str(turn.get("name", "")) not in rendered.everything:
                unread = [*unread, "name"]
        if unread:
            rendered.faults["unread_key"] = ", ".join(dict.fromkeys(unread))
        return rendered

    def _plain_text(self, text: str) -> RenderedRow:
        if not text.strip():
            return RenderedRow([Rendered(is_chat=False)], {"no_answer": ""})
        ending = text.rstrip()
        closed = any(stop.end() == len(ending) for stop in self._stops.finditer(ending))
        sequence = Rendered(text if closed else text + self._eos, whole=True, is_chat=False)
        return RenderedRow([sequence], {"system_unused": ""} if self._chat.system else {})

    def _lost(
        self, messages: list[Message], tools: list[Tool] | None, is_prompt: bool, row: RenderedRow
    ) -> str | None:
        """Texts may repeat each other, so a row is also written with a mark in place of each."""
        key, known = (outline(messages), bool(tools), is_prompt), self._lost_by_outline
        if key not in known:
            if len(known) == _OUTLINES_KEPT:
                known.clear()
            marks = marked(messages)
            written = self._written(marks, tools, is_prompt)
            known[key] = first_lost(marks, None, written.everything, written.answers)
        return known[key] or first_lost(messages, tools, row.everything, row.answers)

    def _written(
        self, messages: list[Message], tools: list[Tool] | None, is_prompt: bool
    ) -> RenderedRow:
        text = self._chat.render(messages, tools, prompt=is_prompt)
        main = Rendered(text, whole=self._train_on == "everything" and not is_prompt)
        row, last = RenderedRow([main], everything=text), len(messages) - 1
        if is_prompt:
            return row
        trained = [
            index
            for index, turn in enumerate(messages)
            if turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        if not trained and not main.whole:
            row.faults["no_answer"] = ""
        for index in trained[-1:] if self._train_on == "last_answer" else reversed(trained):
            turn, so_far = messages[index], messages[: index + 1]
            written = text if index == last else self._chat.render(so_far, tools)
            answer = self._last_answer(so_far, tools, written)
            row.answers[index] = answer.body
            if not turn["content"].strip() and "tool_calls" not in turn:
                row.faults["empty_answer"] = ""
            if not answer.is_as_in_use and index == last:
                row.faults["prompt_differs"] = ""
            if self._place(answer, row.sequences, messages, index, tools):
                continue
            own = answer.prompt + answer.body + answer.stop
            row.everything += own
            if index == last:
                main.text, main.spans = own, [(len(answer.prompt), len(own))]
            else:
                row.sequences.insert(0, Rendered(own, [(len(answer.prompt), len(own))]))
        if len(row.sequences) > 1 and not main.spans and not main.whole:
            row.sequences.pop()
        return row

    def _last_answer(self, messages: list[Message], tools: list[Tool] | None, text: str) -> Answer:
        prompt, start, is_as_in_use = self._prompt(messages[:-1], tools, text)
        end = len(text.removesuffix(self._tail).rstrip())
        stops = list(self._stops.finditer(text, start))
        closing = [stop for stop in stops if stop.end() >= end]
        if stop := next(
            iter(closing or (stops[-1:] if "tool_calls" in messages[-1] else [])), None
        ):
            return Answer(prompt, text[start : stop.start()], stop[0], is_as_in_use)
        return Answer(prompt, text[start:end], self._eos, is_as_in_use)

    def _prompt(
        self, earlier: list[Message], tools: list[Tool] | None, text: str
    ) -> tuple[str, int, bool]:
        """What precedes the answer that ends `text`, its start, and whether that is as in use."""
        prompt = self._chat.render(earlier, tools, prompt=True) if earlier else ""
        if earlier and text.startswith(prompt):
            return prompt, len(prompt), True
        before = self._before_the_mark([*earlier, message("assistant", MARK)], tools)
        # Some templates rewrite the earlier turns once they are answered. The opening stays.
        opening = prompt.removeprefix(self._chat.render(earlier, tools)) if earlier else ""
        start = before.rfind(opening) + len(opening)
        is_opened = opening.strip() and opening in before and not self._stops.search(before, start)
        if is_opened and text.startswith(before[:start]):
            return prompt, start, True
        shared = _common_start(before, text)
        return shared, len(shared), False

    def _place(
        self,
        answer: Answer,
        sequences: list[Rendered],
        messages: list[Message],
        index: int,
        tools: list[Tool] | None,
    ) -> bool:
        """Train the answer within a sequence that already holds it, if one does."""
        for sequence in sequences:
            if sequence.text.startswith(answer.prompt):
                return self._add_span(sequence, answer, len(answer.prompt))
        if reasons(messages[index]) or index == len(messages) - 1:
            return False
        # An empty reasoning block before a plain answer is not worth a sequence of its own.
        swapped = [*messages[:index], message("assistant", MARK), *messages[index + 1 :]]
        try:
            shared = _common_start(self._before_the_mark(swapped, tools), sequences[-1].text)
        except TemplateRejects:
            return False
        is_alike = answer.prompt.startswith(shared)
        return is_alike and self._add_span(sequences[-1], answer, len(shared))

    def _add_span(self, sequence: Rendered, answer: Answer, start: int) -> bool:
        stop = self._closing.match(sequence.text, start + len(answer.body))
        if not stop or not sequence.text.startswith(answer.body, start):
            return False
        sequence.spans.insert(0, (start, stop.end()))
        return True

    def _before_the_mark(self, messages: list[Message], tools: list[Tool] | None) -> str:
        return self._chat.render(messages, tools).partition(MARK)[0]

    def _after_the_last_answer(self) -> str:
        """What the template writes past the stop token, or past the answer where it has none."""
        after = self._chat.after_answer([message("assistant", MARK)])
        stop = self._stops.search(after)
        return after[stop.end() :] if stop else after


def _common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 - not paths
