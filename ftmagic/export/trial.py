"""An export in the program that it is for, held against the trained model."""

import json
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch

from ftmagic.export.outcome import Outcome
from ftmagic.export.servers import Refused
from ftmagic.inference.evaluator import Evaluator, answers_of
from ftmagic.inference.tuned_model import TunedModel
from ftmagic.serving.chat import ChatFormat, Encoded
from ftmagic.serving.gate import Gate
from ftmagic.serving.predictor import Example, Prediction, Predictor, without_reasoning
from ftmagic.serving.task import Task, number_in
from ftmagic.serving.turns import Message

_NEW_TOKENS, _ROUNDING = 32, 0.02
_OF_OPENAI = ("role", "content", "name", "tool_call_id")


class Backend(Predictor):
    """An export, asked as a user would ask it: without a system prompt or template options."""

    name = "transformers"
    max_new_tokens: int | None = None

    def __init__(self, tuned: TunedModel) -> None:
        self.tuned = tuned

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return self.tuned.plain_predictor(self.max_new_tokens).predict(examples)

    def final_answer(self, text: str) -> str:
        return without_reasoning(text, self.tuned.format.template.answer_opening)

    def refuse(self, failed: Prediction) -> None:
        """An export that gives no answer differs, and is reported so."""

    def reads_as(self, example: Example, trained: Encoded) -> bool:
        """Whether the example's prompt has the tokens that training had."""
        tuned = self.tuned
        if not tuned.format.is_chat:
            return tuned.encode(example.prompt, None) == trained
        template = tuned.format.template.model_copy(update={"options": {}})
        vision = tuned.images.vision if tuned.images else None
        text = ChatFormat(tuned.tokenizer, template, None, vision).prompt(
            example.turns, example.tools
        )
        ids = tuned.tokenizer(text, add_special_tokens=False)["input_ids"]
        return Encoded.of(ids, example.images) == trained

    def logits(self, examples: list[Example]) -> torch.Tensor | None:
        return torch.stack(list(map(self.tuned.next_logits, examples)))


class Served(Backend):
    """An export in a server. Of `tuned`, only the tokenizer and the template are left."""

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        most = self.max_new_tokens or self.tuned.format.max_new_tokens
        return [Prediction(self.tuned.tidied(self.answer(each, most))) for each in examples]

    def answer(self, example: Example, most: int) -> str:
        raise NotImplementedError

    def logits(self, examples: list[Example]) -> None:
        return None


class Trial:
    """The trained model is asked at once, so that it can make room for the export."""

    def __init__(
        self,
        tuned: TunedModel,
        task: Task,
        tried: list[Example],
        scored: list[Example],
        gate: Gate,
        *,
        constrains: bool,
    ) -> None:
        """Where the export does not hold answers to their form, it is compared with free ones."""
        free = tuned.plain_predictor()
        self._tried = list(filter(free.accepts, tried)) or [Example("Hello")]
        self._tokens = [tuned.encode(each.prompt, each.tools) for each in self._tried]
        scored = list(filter(free.accepts, scored))
        self._evaluator = Evaluator.of(task, scored, free) if scored else None
        points = list(map(float, task.label_counts)) if task.kind == "number" else []
        self._spread = max(points, default=0) - min(points, default=0)
        self._is_free = task.is_constrained and not constrains
        self._most = None if task.is_constrained and constrains else _NEW_TOKENS
        with tuned.predictor(task) as served:
            self._gate, self._served = gate, self._scored_answers(served)
            self._trained_score = self._score(self._served)
            self._free_score = self._score(self._scored_answers(free)) if self._is_free else None
            alike = tuned.plain_predictor(self._most) if self._most else served
            self._answers = [each.text for each in answers_of(alike, self._tried)]
        self._logits = Backend(tuned).logits(self._tried)
        with tuned.untuned() as base:
            self._effect = _distance(self._logits, Backend(base).logits(self._tried))

    def of(self, opening: AbstractContextManager[Backend | None]) -> Outcome:
        """A server that fails does not cost the user the export."""
        try:
            with opening as program:
                return self._outcome(program) if program else Outcome(adapter_effect=self._effect)
        except Refused as refusal:
            return Outcome(adapter_effect=self._effect, _why_untried=refusal.findings[0].message)

    def _outcome(self, program: Backend) -> Outcome:
        evaluator, answers = self._evaluator, self._scored_answers(program)
        program.max_new_tokens = self._most
        pairs = zip(self._answers, answers_of(program, self._tried), strict=True)
        return Outcome(
            adapter_effect=self._effect,
            program=program.name,
            prompts=len(self._tried),
            same_answers=sum(self._are_alike(text, each.text) for text, each in pairs),
            same_tokens=sum(map(program.reads_as, self._tried, self._tokens)),
            logit_difference=_distance(self._logits, program.logits(self._tried)),
            metric=next(iter(evaluator.metrics)) if evaluator else None,
            rows=len(evaluator.examples) if evaluator else 0,
            score=self._score(answers),
            other_decisions=self._gate.disagreements(evaluator.examples, self._served, answers)
            if evaluator
            else None,
            trained_score=self._trained_score,
            _free_score=self._free_score,
        )

    def _are_alike(self, first: str | None, second: str | None) -> bool:
        """A mean over a scale moves a little as the weights are rounded."""
        ours, theirs = (number_in(each or "") for each in (first, second))
        if self._spread and ours is not None and theirs is not None:
            return abs(ours - theirs) <= _ROUNDING * self._spread
        return first == second

    def _scored_answers(self, predictor: Predictor) -> list[Prediction]:
        return answers_of(predictor, self._evaluator.examples) if self._evaluator else []

    def _score(self, answers: list[Prediction]) -> float | None:
        return self._evaluator.score(answers) if self._evaluator else None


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
