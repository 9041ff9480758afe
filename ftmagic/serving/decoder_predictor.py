"""A language model as a `Predictor`: its answers are held to the labels or the schema."""

import json
import math
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import takewhile

from ftmagic.messages import DataError, counted
from ftmagic.serving.chat import MARK, ChatFormat, Encoded
from ftmagic.serving.choices import Answer, Choices, Growth, Tokens
from ftmagic.serving.language_model import LanguageModel
from ftmagic.serving.outputs import ClosedOutput, LabelOutput, Output, RecordOutput
from ftmagic.serving.predictor import (
    END_OF_REASONING,
    Example,
    Prediction,
    Predictor,
    without_reasoning,
)
from ftmagic.serving.records import RecordGrammar, confidences, with_offsets
from ftmagic.serving.samplers import (
    NOT_FINITE,
    AmongLabels,
    ByGrammar,
    Generation,
    Greedy,
    LogitsNotFinite,
)
from ftmagic.serving.spans import Source
from ftmagic.serving.task import Task
from ftmagic.serving.turns import message

_TOKENS_TO_CLOSE = 1000


@dataclass
class DecoderPredictor(Predictor):
    """A language model whose answers are held to an `Output`."""

    model: LanguageModel
    output: Output
    reasons_first: bool = False
    """Whether the model reasons freely before the answer that is held to the output."""
    max_new_tokens: int | None = None
    known: dict[Encoded, Prediction] | None = None
    """Where this is set, the predictions that need no pass. New ones are added to it."""

    def accepts(self, example: Example) -> bool:
        return isinstance(self._encoded(example), Encoded)

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        encoded, found = list(map(self._encoded, examples)), self.known or {}
        new = [e for e in dict.fromkeys(encoded) if isinstance(e, Encoded) and e not in found]
        if isinstance(self.output, RecordOutput):
            asked = dict(zip(encoded, examples, strict=True))
            answers = self._records(self.output.task, {each: asked[each] for each in new})
        else:
            answers = (self._constrained if self.output.is_constrained else self._freely)(new)
        found |= zip(new, answers, strict=True)
        if self.known is not None:
            self.known = found
        return [Prediction(reason=e) if isinstance(e, str) else found[e] for e in encoded]

    def final_answer(self, text: str) -> str:
        return without_reasoning(text, self.model.format.template.answer_opening)

    def refuse(self, failed: Prediction) -> None:
        """A model that only runs out of tokens is weak and not broken, so it scores 0."""
        if failed.reason == NOT_FINITE:
            raise LogitsNotFinite(self.model.model.dtype)

    def remember(self, answers: Mapping[Encoded, tuple[list[int], float]]) -> None:
        """Start `known` from answers whose every token is likelier than not, and their chances.

        Greedy decoding can give no other, and a label above one half is the likeliest.
        """
        self.known, output = {}, self.output
        if isinstance(output, RecordOutput):  # whose grammar needs the row's text
            return
        is_label = isinstance(output, LabelOutput)
        labels = {ids: each[0] for each, ids in self._choices.answers.items()} if is_label else {}
        for prompt, (tokens, probability) in answers.items():
            own = tokens[len(self._opening) :] if output.is_constrained else tokens
            if not output.is_constrained:
                is_due = len(tokens) <= self._most
            elif self.reasons_first or tokens[: len(self._opening)] != self._opening:
                is_due = False
            elif isinstance(self._sampler, ByGrammar):
                is_due = len(own) <= self._most and self._sampler.allows(own[:-1])
            else:
                is_due = probability > 0.5 and tuple(own) in labels
            if is_due:
                self.known[prompt] = Prediction(labels.get(tuple(own)) or self.model.decode(own))

    @property
    def _most(self) -> int:
        return self.max_new_tokens or self.model.format.max_new_tokens

    def _encoded(self, example: Example) -> Encoded | str:
        """The example's prompt as tokens, or why it cannot be encoded."""
        try:
            return example.problem or self.model.encode(example.prompt, example.tools)
        except DataError as error:
            return error.findings[0].message

    def _generated(self, prompts: list[Encoded]) -> list[Generation]:
        generations = [self.model.start(each, self._most) for each in prompts]
        self.model.finish(generations, Greedy(self.model.stop_ids))
        return generations

    def _freely(self, prompts: list[Encoded]) -> list[Prediction]:
        predictions = []
        for each in self._generated(prompts):
            cut = f"The answer was cut after {counted(len(each.tokens), 'token')}."
            text, reason = self.model.decode(each.tokens), None if each.is_complete else cut
            predictions.append(
                Prediction(reason=NOT_FINITE) if each.is_broken else Prediction(text, reason=reason)
            )
        return predictions

    def _records(self, task: Task, asked: Mapping[Encoded, Example]) -> list[Prediction]:
        grammar, sources = RecordGrammar(task), [Source.of(it, task) for it in asked.values()]
        answers = self._constrained(list(asked), [(grammar.of(it), it.text) for it in sources])
        return [with_offsets(it, task, source) for it, source in zip(answers, sources, strict=True)]

    def _constrained(
        self, prompts: list[Encoded], grammars: Sequence[tuple[str, str]] = ()
    ) -> list[Prediction]:
        """`grammars` has each row's own, with the text that it copies from."""
        most = self._most + _TOKENS_TO_CLOSE + 1
        if self.output.labels:
            most = self._closed.most * (max(map(len, self._choices.answers.values())) + 2)
        openings: list[list[int] | str] = [self._opening] * len(prompts)
        if self.reasons_first:
            openings = list(map(self._reasoning_of, self._generated(prompts)))
        rows = [
            opening if isinstance(opening, str) else self.model.start(prompt, most, opening)
            for prompt, opening in zip(prompts, openings, strict=True)
        ]
        for row, grammar in zip(rows, grammars, strict=False):
            if isinstance(row, Generation):
                row.grammar, row.source = grammar
        due = [each for each in rows if isinstance(each, Generation) and each.max_new_tokens > 0]
        self.model.finish(due, self._sampler)
        found = self._explore([each for each in due if each.is_complete and self.output.labels])
        return [
            Prediction(reason=each) if isinstance(each, str) else self._read(each, found.get(each))
            for each in rows
        ]

    def _explore(self, firsts: list[Generation]) -> dict[Generation, list[Generation]]:
        """Follow each branch that could hold a likelier label than the one found first.

        Returns each row's generations. The branches that they still have were not followed.
        """
        found, quiet = (
            {first: [first] for first in firsts},
            replace(self.model, progress=lambda *_: None),
        )
        while True:
            started = []
            for first, own in found.items():
                best = max(each.confidence for each in own if each.is_complete)
                least = self._closed.least_explored(best)
                for each in own[:]:
                    new = [
                        Generation(
                            first.prompt,
                            first.max_new_tokens,
                            tokens,
                            confidence=share,
                            images=first.images,
                        )
                        for tokens, share in each.branches
                        if share > least
                    ]
                    each.branches = [branch for branch in each.branches if branch[1] <= least]
                    own += new
                    started += new
            if not started:
                return found
            quiet.finish(started, self._sampler)

    def _read(self, first: Generation, explored: list[Generation] | None) -> Prediction:
        if any(each.is_broken for each in explored or [first]):
            return Prediction(reason=NOT_FINITE)
        if not first.is_complete:
            return Prediction(reason="The model ran out of tokens before its answer was whole.")
        if not explored:
            reason = (
                f"The answer was closed after {self._most:,} tokens." if first.was_closed else None
            )
            text, chances = self.model.decode(first.tokens), None
            if isinstance(self.output, RecordOutput) and first.chances:  # vLLM gives none
                assert isinstance(self._sampler, ByGrammar)
                chances = confidences(
                    json.loads(text), self._sampler.spelt(first.tokens), first.chances
                )
            whole = math.prod(first.chances) if first.chances else None
            return Prediction(text, whole, reason, chances)
        best = max(
            (each for each in explored if each.is_complete), key=lambda each: each.confidence
        )
        answer = next(iter(best.state.answers))
        return self._closed.prediction(answer, best.confidence, self._shares(explored))

    def _shares(self, explored: list[Generation]) -> dict[str, float]:
        """Each label's probability of being in the answer."""
        shares, output = defaultdict[str, float](float), self._closed
        if isinstance(output, LabelOutput) and not output.with_probabilities:
            return shares
        for each in explored:
            for start, share in [(each.tokens, each.confidence), *each.branches]:
                below = self._choices.after(start).answers
                total = sum(map(output.prior, below))
                for answer in below:
                    for label in answer:
                        shares[label] += share * output.prior(answer) / total
        return shares

    @property
    def _closed(self) -> ClosedOutput:
        assert isinstance(self.output, ClosedOutput)
        return self.output

    @cached_property
    def _sampler(self) -> Greedy:
        if self.output.labels:
            return AmongLabels(self._choices)
        return ByGrammar(self.model.tokenizer, self.model.stop_ids, self.output.grammar, self._most)

    @cached_property
    def _choices(self) -> Choices:
        """The answers by their tokens as they were trained, with the stop token."""
        output = self._closed

        def tokens_of(answer: Answer) -> Tokens:
            ids = self._as_written(output.write(answer))
            return (*ids[len(self._opening) :], self.model.stop_ids[0])

        def longer(answer: Answer) -> dict[Answer, Tokens]:
            others = output.labels if len(answer) < output.most else ()
            answers = ((*answer, tag) for tag in others if tag not in answer)
            return {each: tokens_of(each) for each in answers}

        @cache
        def closing(tag: str) -> int:
            alone = tokens_of((tag,))
            shared = takewhile(bool, map(operator.eq, alone, tokens_of((tag, tag))))
            return len(alone) - sum(shared)

        growth = Growth(longer, lambda answer: closing(answer[-1])) if output.most > 1 else None
        return Choices({each: tokens_of(each) for each in output.first_answers()}, growth)

    @cached_property
    def _opening(self) -> list[int]:
        """What the template writes before any answer, such as an empty block of reasoning."""
        ids, decode = self._as_written(MARK), self.model.tokenizer.decode
        before = decode(ids).partition(MARK)[0].rstrip(" ")
        return ids[: bisect_left(range(len(ids)), len(before), key=lambda n: len(decode(ids[:n])))]

    def _as_written(self, answer: str) -> list[int]:
        tokenizer, asked = self.model.tokenizer, message("user", "Hello")
        chat = ChatFormat(tokenizer, self.model.format.template, None)
        texts = (
            chat.render([asked], prompt=True),
            chat.render([asked, message("assistant", answer)]),
        )
        prompt, whole, alone = tokenizer([*texts, answer], add_special_tokens=False)["input_ids"]
        ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone
        return list(takewhile(lambda token: token not in self.model.stop_ids, ids))

    def _reasoning_of(self, generation: Generation) -> list[int] | str:
        """The generation's tokens up to the answer's first, or why there is no answer."""
        if generation.is_broken:
            return NOT_FINITE
        ids, decode = generation.tokens, self.model.tokenizer.decode
        ends = (END_OF_REASONING, self.model.format.template.answer_opening)
        if not (end := next((each for each in ends if each and each in decode(ids)), None)):
            unfinished = f"The model's reasoning did not end in {self._most:,} tokens."
            return self._opening if generation.is_complete else unfinished
        after = bisect_left(range(len(ids)), True, key=lambda n: end in decode(ids[:n]))
        return ids[:after] + list(takewhile(lambda token: decode([token]).isspace(), ids[after:]))
