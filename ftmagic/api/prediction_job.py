"""One call of `predict` in this process: its engine, its progress and its closing note."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.api.result import Result
from ftmagic.api.views.front_end import announce, working
from ftmagic.api.views.predictions import predictions_note
from ftmagic.data.questions import evaluation_questions, some_of
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.inference.prediction.calibration import Calibration
from ftmagic.inference.prediction.forms import Answer, Form
from ftmagic.inference.prediction.parts import Parts, Questions
from ftmagic.recipe.derived import method_of
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import counted
from ftmagic.runs.base import recipe_on_its_base

if TYPE_CHECKING:
    from ftmagic.inference.prediction.answering import Answering
    from ftmagic.inference.predictor import Predictor

_CALIBRATION_ROWS = 200


@dataclass
class PredictionJob:
    """The model is loaded for the first row that needs it."""

    run: Result
    form: Form
    reasons: bool
    max_new_tokens: int | None
    engine: str
    stack: ExitStack
    total: int = 0
    notes: list[tuple[str, str]] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    done: int = 0
    troubles: Counter[tuple[bool, str]] = field(default_factory=Counter)
    _within_chunk: Callable[[int, int], None] = lambda done, total: None

    @cached_property
    def _answering(self) -> "Answering":
        from ftmagic.inference.prediction.answering import Answering

        tuned = self._in_vllm() or self.run.predictor()
        tuned = replace(tuned, progress=lambda *told: self._within_chunk(*told))
        answering = Answering(tuned, self.form, self.reasons, self.max_new_tokens)
        self.stack.enter_context(answering.at_speed())
        return answering

    def _in_vllm(self) -> "Predictor | None":
        """Unless it was asked for by name, a vLLM that does not start costs only time."""
        from ftmagic.inference.prediction.in_vllm import in_vllm, is_worth_it

        if not (
            is_worth_it(self.total - self.done) if self.engine == "auto" else self.engine == "vllm"
        ):
            return None
        run = self.run
        try:
            with writing("The merged model", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY):
                served = in_vllm(
                    run.give_up_predictor, recipe_on_its_base(run.tracked.watch), run.facts
                )
                tuned = self.stack.enter_context(served)
        except FtmagicError as error:
            if self.engine == "vllm":
                raise
            self.notes.append(("Engine", f"transformers. {error.findings[0].message}"))
            return None
        self.notes.append(("Engine", "vLLM, on the merged model"))
        return tuned

    def answer(
        self, questions: Iterable[Questions], total: int, parts: Parts | None = None
    ) -> Generator[list[Answer], None, None]:
        def afresh(chunk: Questions) -> list[Answer]:
            return self._answering.answer(chunk)

        self.total = total
        with working("Predicting", f"Loading the model for {counted(total, 'row')}…") as count:
            self._within_chunk = lambda done, _: count(self.done + done, total, "rows")
            for chunk in questions:
                answers = parts.answers(chunk, afresh) if parts else afresh(chunk)
                self.done += len(answers)
                self.troubles.update((a.text is None, a.reason) for a in answers if a.reason)
                count(self.done, total, "rows")
                yield answers
        self._within_chunk = lambda done, total: None

    def close(self, *rows: tuple[str, str]) -> Calibration | None:
        calibration = self._calibration() if self.form.labels and self.done else None
        seconds = time.monotonic() - self.began
        more = [*self.notes, *rows]
        announce(predictions_note(self.done, seconds, self.form, self.troubles, calibration, more))
        return calibration

    def _calibration(self) -> Calibration | None:
        run, key = self.run, (self.run.adapter(), self.max_new_tokens)
        if key not in run.calibrations:
            every = evaluation_questions(
                run.tracked.watch.folder, run.facts, method_of(run.recipe).rows
            )
            asked = some_of(
                [each for each in every if each.reference is not None], _CALIBRATION_ROWS
            )
            with working("Predicting", "Checking the confidence on the evaluation rows…"):
                pairs = zip(self._answering.answer(asked) if asked else [], asked, strict=True)
            rows = [(a.confidence, a.text == q.reference) for a, q in pairs if a.confidence]
            run.calibrations[key] = Calibration.of(*zip(*rows, strict=True)) if rows else None
        return run.calibrations[key]
