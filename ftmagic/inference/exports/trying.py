"""An export in the program that it is for, held against the trained model."""

import json
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from ftmagic.data.chat import ChatFormat
from ftmagic.data.questions import Question, without_reasoning
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.inference.exports.servers import Refused
from ftmagic.inference.predictor import Predictor
from ftmagic.inference.scoring.examining import room_for
from ftmagic.inference.scoring.metrics import METRICS
from ftmagic.records.examples import Encoded, Message, message

_NEW_TOKENS = 32
_OF_OPENAI = ("role", "content", "name", "tool_call_id")


class Program:
    """It is asked as a user would ask it: without the system prompt or the template's options."""

    name = "transformers"

    def __init__(self, like: Predictor) -> None:
        self.like = like

    def answers(self, questions: list[Question], most: int) -> list[str]:
        prompts, tools = [each.prompt for each in questions], [each.tools for each in questions]
        return self.like.generate(prompts, most, tools)

    def reads_as(self, question: Question, trained: Encoded) -> bool:
        """Whether its prompt has the tokens that training had."""
        like = self.like
        if not like.data.conversations:
            return like.encode(question.prompt, None) == trained
        template = like.data.template.model_copy(update={"options": {}})
        chat = ChatFormat(
            like.tokenizer, template, None, like.seeing.vision if like.seeing else None
        )
        text = chat.prompt(turns_of(question), question.tools)
        ids = like.tokenizer(text, add_special_tokens=False)["input_ids"]
        return Encoded.of(ids, question.pictures) == trained

    def logits(self, questions: list[Question]) -> torch.Tensor | None:
        return torch.stack([self.like.next_logits(each.prompt, each.tools) for each in questions])


class Served(Program):
    """Of the predictor that it is like, only the tokenizer and the template are left."""

    def answers(self, questions: list[Question], most: int) -> list[str]:
        return [self.like.tidied(self.answer(each, most)) for each in questions]

    def answer(self, question: Question, most: int) -> str:
        raise NotImplementedError

    def logits(self, questions: list[Question]) -> None:
        return None


class Trial:
    """It asks the trained model at once, so that this can make room for the export."""

    def __init__(
        self, tuned: Predictor, tried: list[Question], scored: list[Question], metric: str | None
    ) -> None:
        self._tried, self._scored = (
            [each for each in asked if tuned.can_answer(each.prompt, each.tools)]
            for asked in (tried, scored if metric else [])
        )
        self._tried, self._metric = self._tried or [Question("Hello")], metric
        self._tokens = [tuned.encode(each.prompt, each.tools) for each in self._tried]
        self._trained = self._behaviour(Program(tuned))
        with tuned.untuned() as base:
            self._effect = _distance(self._trained.logits, Program(base).logits(self._tried))

    def of(self, opening: AbstractContextManager[Program | None]) -> Outcome:
        """A server that fails does not cost the user the export."""
        try:
            with opening as program:
                return self._outcome(program) if program else Outcome(adapter_effect=self._effect)
        except Refused as refusal:
            return Outcome(adapter_effect=self._effect, _why_untried=refusal.findings[0].message)

    def _outcome(self, program: Program) -> Outcome:
        trained, actual = self._trained, self._behaviour(program)
        return Outcome(
            adapter_effect=self._effect,
            program=program.name,
            prompts=len(self._tried),
            same_answers=sum(map(str.__eq__, trained.answers, actual.answers)),
            same_tokens=sum(map(program.reads_as, self._tried, self._tokens)),
            logit_difference=_distance(trained.logits, actual.logits),
            metric=self._metric if self._scored else None,
            rows=len(self._scored),
            score=actual.score,
            trained_score=trained.score,
        )

    def _behaviour(self, program: Program) -> "_Behaviour":
        like, score = program.like, None
        if self._metric and self._scored:
            texts = program.answers(self._scored, room_for(like))
            answers = [without_reasoning(each, like.data.template.answer_opening) for each in texts]
            metric = METRICS[self._metric]
            score = metric.score(metric.count(answers, self._scored).sum(0))
        answers = program.answers(self._tried, _NEW_TOKENS)
        return _Behaviour(answers, program.logits(self._tried), score)


@dataclass(frozen=True)
class _Behaviour:
    answers: list[str]
    logits: torch.Tensor | None
    score: float | None


def turns_of(question: Question) -> list[Message]:
    prompt = question.prompt
    return [message("user", prompt)] if isinstance(prompt, str) else prompt


def as_openai_has_it(turn: Message) -> dict[str, object]:
    """There, a call has an id, and its arguments are text."""
    calls = [
        {"id": "call00000", **each}
        | {"function": each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}}
        for each in turn.get("tool_calls", ())
    ]
    own = {key: value for key, value in turn.items() if key in _OF_OPENAI}
    return own | ({"tool_calls": calls} if calls else {})


def _distance(first: torch.Tensor | None, second: torch.Tensor | None) -> float:
    return math.nan if first is None or second is None else float((first - second).abs().max())
