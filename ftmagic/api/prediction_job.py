"""One call of `predict` in this process: its engine, its progress and its closing note."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.api.views.front_end import announce, working
from ftmagic.api.views.predictions import predictions_note
from ftmagic.data.examples import evaluation_examples, some_of
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.inference.calibration import Calibration
from ftmagic.inference.parts import Parts
from ftmagic.messages import FtmagicError, counted
from ftmagic.recipe.derived import method_of
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.held_model import held_model, take_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.outputs import Output
from ftmagic.serving.predictor import Example, Prediction, Predictor

if TYPE_CHECKING:
    from ftmagic.inference.tuned_model import TunedModel

_CALIBRATION_ROWS = 200
_calibrations: dict[object, Calibration | None] = {}


@dataclass
class PredictionJob:
    """The model is loaded for the first row that needs it."""

    run: Watch
    output: Output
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
    def _predictor(self) -> Predictor:
        tuned = self._in_vllm() or held_model(self.run)
        tuned = replace(tuned, progress=lambda *told: self._within_chunk(*told))
        opening = tuned.predictor(self.run.task, self.output, self.max_new_tokens)
        return self.stack.enter_context(opening)

    def _in_vllm(self) -> "TunedModel | None":
        """Unless it was asked for by name, a vLLM that does not start costs only time."""
        from ftmagic.export.vllm import in_vllm, is_worth_it

        if not (
            is_worth_it(self.total - self.done) if self.engine == "auto" else self.engine == "vllm"
        ):
            return None
        run = self.run
        try:
            with writing("The merged model", Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY):
                served = in_vllm(partial(take_model, run), recipe_on_its_base(run), run.facts)
                tuned = self.stack.enter_context(served)
        except FtmagicError as error:
            if self.engine == "vllm":
                raise
            self.notes.append(("Engine", f"transformers. {error.findings[0].message}"))
            return None
        self.notes.append(("Engine", "vLLM, on the merged model"))
        return tuned

    def answer(
        self, chunks: Iterable[Sequence[Example]], total: int, parts: Parts | None = None
    ) -> Generator[list[Prediction], None, None]:
        def afresh(chunk: Sequence[Example]) -> list[Prediction]:
            return self._predictor.predict(chunk)

        self.total = total
        with working("Predicting", f"Loading the model for {counted(total, 'row')}…") as count:
            self._within_chunk = lambda done, _: count(self.done + done, total, "rows")
            for chunk in chunks:
                answers = parts.answers(chunk, afresh) if parts else afresh(chunk)
                self.done += len(answers)
                self.troubles.update((a.text is None, a.reason) for a in answers if a.reason)
                count(self.done, total, "rows")
                yield answers
        self._within_chunk = lambda done, total: None

    def close(self, *rows: tuple[str, str]) -> Calibration | None:
        calibration = self._calibration() if self.output.labels and self.done else None
        seconds = time.monotonic() - self.began
        more = [*self.notes, *rows]
        announce(
            predictions_note(self.done, seconds, self.output, self.troubles, calibration, more)
        )
        return calibration

    def _calibration(self) -> Calibration | None:
        """From the closing scores, or where they have no confidences, from a pass of its own."""
        run = self.run
        if (key := (run.manifest.uid, run.adapter(), self.max_new_tokens)) not in _calibrations:
            stored = run.folder.scores() if run.latest().status == "finished" else None
            rows = stored.rows if stored and self.max_new_tokens is None else []
            pairs = [(row.confidence, bool(row.right)) for row in rows if row.confidence]
            pairs = pairs or self._confidences()
            _calibrations[key] = Calibration.of(*zip(*pairs, strict=True)) if pairs else None
        return _calibrations[key]

    def _confidences(self) -> list[tuple[float, bool]]:
        run = self.run
        every = evaluation_examples(run.folder, run.facts, method_of(run.recipe).rows)
        known = [each for each in every if run.task.as_trained(each.reference) is not None]
        if not (asked := some_of(known, _CALIBRATION_ROWS)):
            return []
        with working("Predicting", "Checking the confidence on the evaluation rows…"):
            pairs = zip(self._predictor.predict(asked), asked, strict=True)
        return [
            (each.confidence, each.text == run.task.as_trained(example.reference))
            for each, example in pairs
            if each.confidence
        ]
