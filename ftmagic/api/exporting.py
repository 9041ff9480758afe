"""`run.export()`: write the model, try it, and only then publish it; and what the call returns."""

import math
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ftmagic.api.views.blocks import (
    Verdict,
)
from ftmagic.api.views.front_end import working
from ftmagic.api.views.rendering import Displayed, Note
from ftmagic.data.examples import evaluation_examples, examples_of_run, some_of
from ftmagic.export import ALL_FORMATS, CLASSIFIER_FORMATS, FORMATS
from ftmagic.export.card import model_card
from ftmagic.export.format import (
    Arguments,
    ModelFormat,
    deliver,
    destination_of,
    refuse_unfit_place,
    staging_folder,
)
from ftmagic.export.outcome import Outcome
from ftmagic.messages import FtmagicError, code, counted, did_you_mean, listing
from ftmagic.recipe.derived import method_of
from ftmagic.records.files import bytes_under
from ftmagic.runs.held_model import release_held_model, take_model
from ftmagic.runs.watch import Watch
from ftmagic.serving.gate import Gate

_PROMPTS_TRIED, _ROWS_SCORED = 8, 100


@dataclass(frozen=True, repr=False)
class Export(Displayed):
    """An export on disk, which can stand wherever a path can."""

    run: str
    format: str
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True, repr=False)
class ScriptExport(Export):
    """An exported script. `path` is the script's."""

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
    """The model's other address: in MLflow, on the Hub, or by that name in Ollama."""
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
            form = ".0%" if self._scale.is_share else ".3g"
            scores = f"{self.score:{form}} there and {self.trained_score:{form}} as trained"
            rows = counted(self.rows, "evaluation row")
            rows += "" if self.other_decisions is None else ", with none held back"
            yield "Score", f"`{self.metric}` is {scores}, on {rows}"
        if self.other_decisions is not None:
            alike = f"{self.rows - self.other_decisions:,} of {counted(self.rows, 'row')}"
            yield "Threshold", f"{alike} are answered or held back as by `predict`"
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
        elif self.prompts and not math.isnan(self.adapter_effect):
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


def export(run: Watch, name: str, arguments: Arguments) -> Export:
    if name not in ALL_FORMATS:
        order = f"The format comes before the folder, as in `merged {name}`"
        known = f"{order}. The formats are {code(ALL_FORMATS)}."
        fix = did_you_mean(str(name), ALL_FORMATS) or known
        raise FtmagicError(f"`{name}` is not a format of export.", fix)
    is_classifier = bool((facts := run.latest().trained) and facts.is_classifier)
    if name not in (formats := CLASSIFIER_FORMATS if is_classifier else FORMATS):
        ours, its = ("a classifier", "a decoder") if is_classifier else ("a decoder", "an encoder")
        message = f"`{name}` is a format for {its}, and this run's model is {ours}."
        raise FtmagicError(message, f"Export {code(formats, 'or')}.")
    if is_classifier:
        run.adapter()  # which says why, if there is none
    format: Any = pkgutil.resolve_name(f"ftmagic.export.{formats[name]}")(run, arguments)
    if isinstance(format, ModelFormat):
        return _export_model(name, format)
    with working("Exporting", "Tokenizing the rows…"):
        return ScriptExport(run.folder.label, name, *format.write())


def _export_model(name: str, format: ModelFormat) -> ModelExport:
    run, given = format.run, format.arguments
    run.adapter()  # which says why, if there is none
    place = destination_of(run, given.to, name, format.file_ending, given.overwrite)
    refuse_unfit_place(format.needed_bytes(), place.folder)
    if format.has_a_gate and run.task.is_constrained:
        from ftmagic.runs.calibration import calibration_of  # which imports scikit-learn

        proof = given.proof
        format.gate = proof.gate if proof else Gate(calibration=calibration_of(run, working))
    with ExitStack() as stack:
        publish, staged = format.open(place, stack), stack.enter_context(staging_folder())
        outcome, path = _write_and_try(format, staged), format.path_in(place.folder)
        total = bytes_under(staged)
        deliver(staged, place, given.overwrite)

        def exported(uri: str | None) -> ModelExport:
            shown = format.places(path, total, uri), format.loading(uri), type(format)
            return ModelExport(run.folder.label, name, path, uri, *shown, **asdict(outcome))

        if not publish:
            return exported(None)
        if not (outcome.ok or given.force):
            raise NotPublished(exported(None), format.published_as)
        # From the staged copy, since the delivered one may lie beside files of the user's.
        with working(
            "Publishing", f"Handing the model over as `{given.name or run.manifest.name}`…"
        ):
            try:
                return exported(publish(staged))
            except FtmagicError as error:
                (cause,) = error.findings
                whole = f"The model is whole in `{path}`. {cause.message}"
                raise FtmagicError(whole, cause.fix, id=cause.id) from None


@working("Exporting", "Writing the model, then trying it…")
def _write_and_try(format: ModelFormat, staged: Path) -> Outcome:
    from ftmagic.export.trial import Trial
    from ftmagic.export.weights import quietly, refuse_without_memory

    if tried_itself := format.write_and_try(staged):
        return tried_itself
    run, facts, method = format.run, format.run.facts, method_of(format.run.recipe)
    refuse_without_memory(run.recipe, facts)
    tried, scored = examples_of_run(run.folder, facts, _PROMPTS_TRIED)[0], []
    if method.is_supervised and run.task.columns.is_chat:
        every = evaluation_examples(run.folder, facts, method.rows)
        known = [each for each in every if run.task.as_trained(each.reference) is not None]
        scored = some_of(known, _ROWS_SCORED)
    tried, scored = (list(filter(format.can_be_asked, each)) for each in (tried, scored))
    tuned = take_model(run)  # since two models may not fit
    trial = Trial(tuned, run.task, tried, scored, format.gate, constrains=format.constrains)
    with quietly():
        outcome = trial.of(format.write(tuned, staged))
    release_held_model()
    (staged / "README.md").write_text(model_card(format), encoding="utf-8")
    return outcome
