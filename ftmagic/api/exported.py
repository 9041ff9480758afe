"""What `run.export()` returns, and what it says."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftmagic.api.views.blocks import (
    Verdict,
)
from ftmagic.api.views.rendering import Displayed, Note
from ftmagic.export.format import ModelFormat
from ftmagic.export.outcome import Outcome
from ftmagic.messages import FtmagicError, counted, listing


@dataclass(frozen=True, repr=False)
class Export(Displayed):
    """It can stand wherever a path can."""

    run: str
    format: str
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, repr=False)
class ScriptExport(Export):
    """Its `path` is the script's."""

    differences: tuple[str, ...]
    """Why its losses may stray from the run's by more than 1e-4."""

    def _view(self) -> Note:
        rows = [("Run", f"`{self.run}`"), ("Start", f"`python {self.path}`")]
        sentence = "It has the run's rows, order and settings, and compares its losses as it ends."
        if self.differences:
            rows.append(("Losses", f"close, and not the same, because {listing(self.differences)}"))
        return Note(Verdict("ok", "Exported", sentence), rows=rows)


@dataclass(frozen=True, repr=False)
class ModelExport(Export, Outcome):
    uri: str | None = None
    """Where else it is: in MLflow, on the Hub, or by that name in Ollama."""
    _places: Sequence[tuple[str, str]] = ()
    _loading: str | None = None
    _kind: type[ModelFormat] = ModelFormat

    def _view(self) -> Note:
        rows = [("Run", f"`{self.run}`"), *self._places, *self._measures()]
        if self._loading:
            rows.append(("Load", f"`{self._loading}`"))
        if not self.program:
            sentence = f"It is written. {self._why_untried}"
            return Note(Verdict("warning", "Not tried", sentence), rows=rows)
        alike = f"{self.same_answers} of {self.prompts} prompts get the trained model's answer"
        sentence = f"In {self.program}, {alike}."
        if not self.ok:
            return Note(Verdict("warning", "Differs", f"{sentence} Test it before use."), rows=rows)
        if self._falls_short_of(self.trained_score):
            sentence += " It scores less than `predict`, since nothing there constrains it."
            return Note(Verdict("warning", "Scores less", sentence), rows=rows)
        return Note(Verdict("ok", "Exported", sentence), rows=rows)

    def _measures(self) -> Iterator[tuple[str, str]]:
        if self.metric:
            form = ".0%" if self._scale.is_share else ".1f"
            scores = f"{self.score:{form}} there and {self.trained_score:{form}} as trained"
            yield "Score", f"`{self.metric}` is {scores}, on {counted(self.rows, 'evaluation row')}"
        if self._free_score is not None:
            yield (
                "Form",
                "answers are not held to the labels or the schema, as they are in `mlflow`",
            )
        if others := self.prompts - self.same_tokens:
            differ = (
                f"{others} of {self.prompts} prompts are tokenized differently than in training."
            )
            yield "Tokens", f"{differ} {self._kind.tokens_hint}".rstrip()
        elif self.prompts:
            yield "Tokens", "a bare question gets the prompt that was trained"
        if not math.isnan(self.logit_difference):
            moved = f"the tuning moved them by up to {self.adapter_effect:.2g}"
            yield "Logits", f"differ by at most {self.logit_difference:.2g}, where {moved}"
        if self.same_answers < self.prompts and self._kind.rounds_weights:
            cause = (
                "can change where two tokens score almost alike, because the weights are rounded"
            )
            yield "Answers", f"{cause}. A LoRA run's `adapter` export is not"


class NotPublished(FtmagicError):
    """An export did not pass its trial, and went nowhere. `result` is what the trial found."""

    def __init__(self, result: ModelExport, place: str) -> None:
        found = "differs from the trained model" if result.program else "could not be tried"
        super().__init__(
            f"The export {found}, so it was not {place}.",
            f"To publish it all the same, pass `force=True`.\n{result!r}",
            id="export-unproven",
        )
        self.result = result
