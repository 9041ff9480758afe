"""`run.export()`: write the model, try it, and only then publish it."""

import pkgutil
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ftmagic.api.exported import Export, ModelExport, NotPublished, ScriptExport
from ftmagic.api.views.front_end import working
from ftmagic.data.examples import evaluation_examples, examples_of_run, some_of
from ftmagic.export import FORMATS
from ftmagic.export.card import model_card
from ftmagic.export.format import Arguments, ModelFormat
from ftmagic.export.outcome import Outcome
from ftmagic.export.places import deliver, destination_of, refuse_unfit_place, staging_folder
from ftmagic.messages import FtmagicError, code, did_you_mean
from ftmagic.recipe.derived import method_of
from ftmagic.records.files import bytes_under
from ftmagic.runs.held_model import release_held_model, take_model
from ftmagic.runs.watch import Watch

_PROMPTS_TRIED, _ROWS_SCORED = 8, 100


def export(run: Watch, name: str, arguments: Arguments) -> Export:
    if name not in list(FORMATS):
        order = f"The format comes before the folder, as in `merged {name}`"
        fix = did_you_mean(str(name), FORMATS) or f"{order}. The formats are {code(FORMATS)}."
        raise FtmagicError(f"`{name}` is not a format of export.", fix)
    format: Any = pkgutil.resolve_name(f"ftmagic.export.{FORMATS[name]}")(run, arguments)
    if isinstance(format, ModelFormat):
        return _export_model(name, format)
    with working("Exporting", "Tokenizing the rows…"):
        return ScriptExport(run.folder.label, name, *format.write())


def _export_model(name: str, format: ModelFormat) -> ModelExport:
    run, given = format.run, format.arguments
    run.adapter()  # which says why, if there is none
    place = destination_of(run, given.to, name, format.file_ending, given.overwrite)
    refuse_unfit_place(format.needed_bytes(), place.folder)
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

    run, facts, method = format.run, format.run.facts, method_of(format.run.recipe)
    refuse_without_memory(run.recipe, facts)
    tried, scored = examples_of_run(run.folder, facts, _PROMPTS_TRIED)[0], []
    if method.is_supervised and run.task.columns.is_chat:
        every = evaluation_examples(run.folder, facts, method.rows)
        known = [each for each in every if run.task.as_trained(each.reference) is not None]
        scored = some_of(known, _ROWS_SCORED)
    tried, scored = (list(filter(format.can_be_asked, each)) for each in (tried, scored))
    tuned = take_model(run)  # since two models may not fit
    trial = Trial(tuned, run.task, tried, scored, constrains=format.constrains)
    with quietly():
        outcome = trial.of(format.write(tuned, staged))
    release_held_model()
    (staged / "README.md").write_text(model_card(format), encoding="utf-8")
    return outcome
