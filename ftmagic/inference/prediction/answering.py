"""Questions answered in a form. No row stops the others."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from ftmagic.data.chat import MARK, ChatFormat
from ftmagic.data.questions import END_OF_REASONING, Question
from ftmagic.engine.decoding.choosers import NOT_FINITE, Draft, Greedy
from ftmagic.inference.prediction.constraints import AmongLabels, ByGrammar
from ftmagic.inference.prediction.forms import Answer, Form
from ftmagic.inference.predictor import Predictor
from ftmagic.models.unpacking import unpacked
from ftmagic.records.errors import DataError
from ftmagic.records.examples import Encoded, message
from ftmagic.records.wording import counted

_TOKENS_TO_CLOSE = 1000


@dataclass
class Answering:
    tuned: Predictor
    form: Form
    reasons: bool
    """Whether the model reasons first. Only its answer is held to the form."""
    max_new_tokens: int | None

    def at_speed(self) -> AbstractContextManager[None]:
        return nullcontext() if self.tuned.elsewhere else unpacked(self.tuned.model)

    def answer(self, questions: Sequence[Question | str]) -> list[Answer]:
        """A text among them is why that row has no question."""
        encoded = list(map(self._encoded, questions))
        prompts = list(dict.fromkeys(each for each in encoded if isinstance(each, Encoded)))
        is_free = not (self.form.labels or self.form.grammar)
        found = dict(
            zip(prompts, (self._freely if is_free else self._in_form)(prompts), strict=True)
        )
        return [Answer(reason=each) if isinstance(each, str) else found[each] for each in encoded]

    @property
    def _most(self) -> int:
        return self.max_new_tokens or self.tuned.usual_new_tokens

    def _encoded(self, question: Question | str) -> Encoded | str:
        if isinstance(question, str):
            return question
        try:
            return self.tuned.encode(question.prompt, question.tools)
        except DataError as error:
            return error.findings[0].message

    def _drafts(self, prompts: list[Encoded]) -> list[Draft]:
        drafts = [self.tuned.draft(ids, self._most) for ids in prompts]
        self.tuned.finish(drafts, Greedy(self.tuned.data.template.stop_ids))
        return drafts

    def _freely(self, prompts: list[Encoded]) -> list[Answer]:
        return [
            Answer(reason=NOT_FINITE)
            if each.is_broken
            else Answer(
                self.tuned.decode(each.tokens), reason=None if each.is_whole else _cut(each)
            )
            for each in self._drafts(prompts)
        ]

    def _in_form(self, prompts: list[Encoded]) -> list[Answer]:
        room = max(map(len, self._labels), default=self._most + _TOKENS_TO_CLOSE) + 1
        starts: list[list[int] | str] = [self._opening] * len(prompts)
        if self.reasons:
            starts = list(map(self._reasoning_of, self._drafts(prompts)))
        drafts = [
            start if isinstance(start, str) else self.tuned.draft(prompt, room, start)
            for prompt, start in zip(prompts, starts, strict=True)
        ]
        due = [each for each in drafts if isinstance(each, Draft) and each.room > 0]
        self.tuned.finish(due, self._chooser)
        return [
            Answer(reason=each) if isinstance(each, str) else self._read(each) for each in drafts
        ]

    def _read(self, draft: Draft) -> Answer:
        if draft.is_broken:
            return Answer(reason=NOT_FINITE)
        if not draft.is_whole:
            return Answer(reason="The model ran out of tokens before its answer was whole.")
        if self._labels:
            return Answer(self._labels[tuple(draft.tokens)], draft.confidence)
        reason = f"The answer was closed after {self._most:,} tokens." if draft.was_closed else None
        return Answer(self.tuned.decode(draft.tokens), reason=reason)

    @cached_property
    def _chooser(self) -> Greedy:
        if self._labels:
            return AmongLabels(list(self._labels))
        stops = self.tuned.data.template.stop_ids
        return ByGrammar(self.tuned.tokenizer, stops, self.form.grammar, self._most)

    @cached_property
    def _labels(self) -> dict[tuple[int, ...], str]:
        """Each by its tokens as they were trained, with the stop token."""
        stop = self.tuned.data.template.stop_ids[0]
        written = {label: self._as_written(label) for label in self.form.labels}
        return {(*ids[len(self._opening) :], stop): label for label, ids in written.items()}

    @cached_property
    def _opening(self) -> list[int]:
        """What the template writes before any answer, such as an empty block of reasoning."""
        ids, decode = self._as_written(MARK), self.tuned.tokenizer.decode
        before = decode(ids).partition(MARK)[0].rstrip(" ")
        return ids[: bisect_left(range(len(ids)), len(before), key=lambda n: len(decode(ids[:n])))]

    def _as_written(self, answer: str) -> list[int]:
        tokenizer, template = self.tuned.tokenizer, self.tuned.data.template
        chat, asked = ChatFormat(tokenizer, template, None), message("user", "Hello")
        texts = [
            chat.render([asked], prompt=True),
            chat.render([asked, message("assistant", answer)]),
        ]
        prompt, whole, alone = tokenizer([*texts, answer], add_special_tokens=False)["input_ids"]
        ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
        return list(takewhile(lambda token: token not in template.stop_ids, ids))

    def _reasoning_of(self, draft: Draft) -> list[int] | str:
        """The draft's tokens up to the answer's first, or why there is no answer."""
        if draft.is_broken:
            return NOT_FINITE
        ids, decode = draft.tokens, self.tuned.tokenizer.decode
        ends = (END_OF_REASONING, self.tuned.data.template.answer_opening)
        if not (end := next((each for each in ends if each and each in decode(ids)), None)):
            unfinished = f"The model's reasoning did not end in {self._most:,} tokens."
            return self._opening if draft.is_whole else unfinished
        after = bisect_left(range(len(ids)), True, key=lambda n: end in decode(ids[:n]))
        return ids[:after] + list(takewhile(lambda token: decode([token]).isspace(), ids[after:]))


def _cut(draft: Draft) -> str:
    return f"The answer was cut after {counted(len(draft.tokens), 'token')}."
