"""Which characters of a rendered row the model should learn: each answer and its stop token.

No generation markers are needed. An answer starts where the template's own prompt for it ends,
and runs through the next stop token.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ftmagic.data.chat import MARK, ChatFormat, TemplateRejects, added_tokens, any_of
from ftmagic.records.examples import Message, Row, Tool, ToolCall, message, with_system
from ftmagic.records.facts import Fault


@dataclass
class Rendered:
    text: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)
    whole: bool = False
    """Every token is trained."""
    is_chat: bool = True
    faults: dict[Fault, str] = field(default_factory=dict)
    """Each with a detail, which may be empty."""


class Renderer:
    def __init__(self, chat: ChatFormat, train_on: str) -> None:
        self._chat, self._train_on = chat, train_on
        tokenizer = chat.tokenizer
        self._eos: str = tokenizer.eos_token
        controls = added_tokens(tokenizer)
        self._stops = any_of(controls[i] for i in chat.template.stop_ids if i in controls)
        self._specials = any_of({*tokenizer.all_special_tokens, chat.template.stop_token})

    def render(self, row: Row) -> Rendered:
        if "text" in row:
            return self._plain_text(row["text"])
        turns = with_system(row["messages"], self._chat.system)
        messages = self._chat.folded(turns)
        try:
            rendered = (
                Rendered(self._chat.render(messages, row.get("tools"), prompt=True))
                if "columns" in row
                else self._conversation(messages, row.get("tools"))
            )
        except TemplateRejects as error:
            return Rendered(faults={"rejected": str(error)})
        if len(messages) < len(turns):
            rendered.faults["system_folded"] = ""
        for turn in turns:
            if turn["role"] == "user" and not turn["content"].strip():
                rendered.faults["empty_prompt"] = ""
            if found := self._specials.search(turn["content"]):
                rendered.faults["special_in_text"] = found[0]
        return rendered

    def _plain_text(self, text: str) -> Rendered:
        if not text.strip():
            return Rendered(is_chat=False, faults={"no_answer": ""})
        ending = text.rstrip()
        closed = any(stop.end() == len(ending) for stop in self._stops.finditer(ending))
        return Rendered(text if closed else text + self._eos, whole=True, is_chat=False)

    def _conversation(self, messages: list[Message], tools: list[Tool] | None) -> Rendered:
        text = self._chat.render(messages, tools)
        rendered = Rendered(text, whole=self._train_on == "everything")
        answers = [
            index
            for index, turn in enumerate(messages)
            if turn["role"] == "assistant" and turn.get("weight") != 0
        ]
        if lost := next(self._lost(messages, tools, text, answers), None):
            rendered.faults["turn_lost"] = lost
            return rendered
        if not answers and not rendered.whole:
            rendered.faults["no_answer"] = ""
        for index in answers[-1:] if self._train_on == "last_answer" else answers:
            turn = messages[index]
            if not turn["content"].strip() and "tool_calls" not in turn:
                rendered.faults["empty_answer"] = ""
            start, as_in_use = self._start(messages, index, tools, text)
            if not as_in_use and index == len(messages) - 1:
                rendered.faults["prompt_differs"] = ""
            self._add_span(rendered, turn, start, is_last=index == len(messages) - 1)
            if "tool_calls" in turn and index + 1 < len(messages):
                self._keep_out_result(rendered, messages, index + 1, tools)
        return rendered

    def _start(
        self, messages: list[Message], index: int, tools: list[Tool] | None, text: str
    ) -> tuple[int, bool]:
        """Where an answer starts, and whether what precedes it is the prompt as used."""
        if index:
            prompt = self._chat.render(messages[:index], tools, prompt=True)
            if text.startswith(prompt):
                return len(prompt), True
        # The template writes this turn's surroundings another way in a longer conversation.
        # Swap the turn for a mark: the answer starts where the two renderings part.
        swapped = [*messages[:index], message("assistant", MARK), *messages[index + 1 :]]
        before = self._chat.render(swapped, tools).partition(MARK)[0]
        return len(os.path.commonprefix([before, text])), False  # noqa: RUF071 - not paths

    def _add_span(self, rendered: Rendered, turn: Message, start: int, is_last: bool) -> None:
        text = rendered.text
        can_close = is_last or self._chat.template.closes_turns
        end = self._end_of_stop(text, turn, start) if can_close else None
        if end is None:
            content = turn["content"].strip()
            found = text.find(content, start)
            is_copied = found >= 0 and "tool_calls" not in turn
            end = found + len(content) if is_copied else start
            if is_last:
                rendered.text = (text[:end] if is_copied else text.rstrip()) + self._eos
                end = len(rendered.text)
            else:
                rendered.faults["no_stop"] = ""
        rendered.spans.append((start, end))

    def _keep_out_result(
        self, rendered: Rendered, messages: list[Message], index: int, tools: list[Tool] | None
    ) -> None:
        """Some templates write a tool's result inside the turn that called it."""
        result = self._marked(messages, index, messages[index] | {"content": MARK}, tools).find(
            MARK
        )
        start, end = rendered.spans[-1]
        if start < result < end:
            rendered.spans[-1] = start, result
            rendered.faults["no_stop"] = ""

    def _end_of_stop(self, text: str, turn: Message, start: int) -> int | None:
        """Stop tokens may also stand inside the answer's text, and after its reasoning."""
        inner = len(self._stops.findall(turn["content"])) + ("reasoning_content" in turn)
        stops = list(islice(self._stops.finditer(text, start), inner + 1))
        answer, calls = _visible(turn["content"]), turn.get("tool_calls")
        for stop in stops[:-1]:
            before = text[start : stop.start()].rstrip()
            if calls[-1]["function"]["name"] in before if calls else before.endswith(answer):
                return stop.end()
        return stops[-1].end() if stops else None

    def _lost(
        self, messages: list[Message], tools: list[Tool] | None, text: str, answers: list[int]
    ) -> Iterator[str]:
        """What the template leaves out without a word."""
        for index, turn in enumerate(messages):
            if "tool_calls" in turn:
                calls = [_renamed(call) for call in turn["tool_calls"]]
                if MARK not in self._marked(messages, index, turn | {"tool_calls": calls}, tools):
                    yield "a tool call"
            if _visible(turn["content"]) not in text and MARK not in self._marked(
                messages, index, turn | {"content": MARK}, tools
            ):
                yield f"a turn of the role {turn['role']}"
        if tools and str(tools[0]["function"]["name"]) not in self._chat.render(
            messages[:2], tools
        ):
            yield "the list of tools"
        # Templates drop the reasoning of earlier answers on purpose, as they do in use.
        if answers and _reasoning(messages[answers[-1]]) not in text:
            yield "the reasoning"

    def _marked(
        self, messages: list[Message], index: int, changed: Message, tools: list[Tool] | None
    ) -> str:
        return self._chat.render([*messages[:index], changed, *messages[index + 1 :]], tools)


def _renamed(call: ToolCall) -> ToolCall:
    return call | {"function": call["function"] | {"name": MARK}}


def _visible(content: str) -> str:
    """The part of a turn that templates copy as it stands."""
    return content.rpartition("</think>")[2].strip()


def _reasoning(turn: Message) -> str:
    inline = turn["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return str(turn.get("reasoning_content") or inline).strip()
