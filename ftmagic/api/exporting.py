"""`run.export()`: its arguments, and the services that an export is handed to."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ftmagic.api.export_places import (
    deliver,
    destination_of,
    refuse_unfit_place,
    staging_folder,
)
from ftmagic.api.export_script import export_script
from ftmagic.api.exported import Export, ModelExport, NotPublished
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.data.questions import evaluation_questions, questions_of_run, some_of
from ftmagic.host.secrets import scrubbed
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.sharing import without_places
from ftmagic.records.errors import FtmagicError
from ftmagic.records.wording import code, did_you_mean
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.stages import stage_recipes

FORMATS = ("adapter", "merged", "mlflow", "mlflow-chat", "gguf", "ollama", "hub", "script")
_OF_MLFLOW, _OF_GGUF = ("mlflow", "mlflow-chat"), ("gguf", "ollama")
_WITH_IMAGES = ("adapter", "merged", "mlflow", "hub")
_PROMPTS_TRIED, _ROWS_SCORED = 8, 100


def export(
    run: Result,
    format: str,
    to: str | os.PathLike[str] | None,
    name: str | None,
    quantization: str | None,
    *,
    private: bool,
    overwrite: bool,
    force: bool,
) -> Export:
    is_named = format in ("ollama", "hub") or (format in _OF_MLFLOW and _is_a_name(str(to)))
    if is_named and name is None and isinstance(to, str):
        to, name = None, to
    _refuse_bad_arguments(format, name, quantization, private)
    trained = run.tracked.state.trained
    if trained and trained.data and trained.data.images and format not in _WITH_IMAGES:
        message = f"This run reads images, which the `{format}` export does not."
        raise FtmagicError(message, f"Export {code(_WITH_IMAGES, 'or')}.")
    if format == "script":
        return export_script(run, to, overwrite)
    run.adapter()  # which says why, if there is none
    _refuse_unfit_run(run, format)
    quantization, own_name = (quantization or "q8_0").lower(), run.tracked.state.name
    place = destination_of(run, format, to, overwrite)
    refuse_unfit_place(run, format, place.folder)
    if format == "gguf":
        name = place.name or f"{own_name}-{quantization}.gguf"
    is_logged = format in _OF_MLFLOW and (name is not None or to is None)
    with ExitStack() as stack:
        # Whatever another program or service may refuse, it does so before the merge.
        tried_as = name or own_name
        publish: Callable[[Path], str] | None = None
        if format == "hub":
            from ftmagic.inference.exports.pushing import open_repository

            repository = open_repository(tried_as, private=private, overwrite=overwrite)
            publish = repository.push
        elif format in _OF_GGUF:
            tried_as, publish = _open_converter(
                run, format, tried_as, quantization, overwrite, stack
            )
        elif is_logged:
            publish = partial(_log_and_register, run, name)
        staged = stack.enter_context(staging_folder())
        outcome = _write(run, format, staged, tried_as, quantization)
        deliver(staged, place, overwrite)
        assert run.facts.model
        path = place.folder / str(name) if format == "gguf" else place.folder
        label, auto_class = run.tracked.watch.folder.label, run.facts.model.auto_class
        export = ModelExport(label, format, path, None, auto_class, **asdict(outcome))
        if not publish:
            return export
        if not (export.ok or force):
            raise NotPublished(export)
        # From the staged copy, since the delivered one may lie beside files of the user's.
        with working("Publishing", f"Handing the model over as `{name or own_name}`…"):
            try:
                return replace(export, uri=publish(staged))
            except FtmagicError as error:
                (cause,) = error.findings
                whole = f"The model is whole in `{path}`. {cause.message}"
                raise FtmagicError(whole, cause.fix, id=cause.id) from None


def _open_converter(
    run: Result, format: str, name: str, quantization: str, overwrite: bool, stack: ExitStack
) -> tuple[str, Callable[[Path], str] | None]:
    """The name under which the model is tried, and for Ollama what then gives it its own."""
    from ftmagic.inference.exports import gguf, ollama

    assert run.facts.model
    server = ollama.running_ollama(name, overwrite) if format == "ollama" else None
    gguf.refuse_without_a_converter(run.facts.model.architecture, quantization, server)
    if not server:
        return name, None
    on_trial = stack.enter_context(ollama.trial_name(server))
    return on_trial, lambda _: ollama.copy_model(server, on_trial, name)


@working("Exporting", "Writing the model, then trying it…")
def _write(run: Result, format: str, staged: Path, name: str, quantization: str) -> Outcome:
    from ftmagic.api.evaluating import usual_metrics
    from ftmagic.inference.exports.writing import Subject, write_export

    watch, recipe, facts = run.tracked.watch, recipe_on_its_base(run.tracked.watch), run.facts
    tried, _ = questions_of_run(watch.folder, facts, _PROMPTS_TRIED)
    method, scored = method_of(recipe), []
    if method.is_supervised and facts.data and facts.data.conversations:
        every = evaluation_questions(watch.folder, facts, method.rows)
        scored = some_of([each for each in every if each.reference is not None], _ROWS_SCORED)
    asked = tried, scored, usual_metrics(run)[0] if scored else None
    about = run.adapter(), recipe, facts, watch, stage_recipes(watch, without_places)
    subject = Subject(format, *about, *asked, name, quantization)
    return write_export(subject, staged, run.give_up_predictor)


def _refuse_unfit_run(run: Result, format: str) -> None:
    if format == "adapter" and not lora_of(run.recipe):
        raise FtmagicError(
            "Full fine-tuning makes no adapter.", "Export `merged`, the model in 16 bits."
        )
    if format == "mlflow-chat" and not (run.facts.data and run.facts.data.conversations):
        message = "This run was trained on plain text, so its model does not chat."
        raise FtmagicError(message, "Export `mlflow`, which continues strings.")


def _is_a_name(text: str) -> bool:
    return not any(sign in text for sign in "/\\") and not text.startswith((".", "~"))


def _refuse_bad_arguments(
    format: str, name: str | None, quantization: str | None, private: bool
) -> None:
    if format not in FORMATS:
        order = f"The format comes before the folder, as in `merged {format}`"
        fix = did_you_mean(str(format), FORMATS) or f"{order}. The formats are {code(FORMATS)}."
        raise FtmagicError(f"`{format}` is not a format of export.", fix)
    if name is not None and format not in (*_OF_MLFLOW, "ollama", "hub"):
        message = "Only a model in MLflow, in Ollama or on the Hub has a name."
        raise FtmagicError(message, "Leave `name` out.")
    if format == "hub" and not re.fullmatch(r"[^/\s]+/[^/\s]+", name or ""):
        raise FtmagicError("A push needs a repository.", 'Write `export("hub", "OWNER/NAME")`.')
    if quantization is not None and format not in _OF_GGUF:
        message = f"Only {code(_OF_GGUF)} are quantized."
        raise FtmagicError(message, "Leave `quantization` out.")
    if not private and format != "hub":
        raise FtmagicError("Only a model on the Hub can be public.", "Leave that out.")
    if format in _OF_MLFLOW and not find_spec("mlflow"):
        raise FtmagicError("MLflow is not installed.", "Run `%pip install mlflow`.")


def _log_and_register(run: Result, name: str | None, folder: Path) -> str:
    from ftmagic.inference.exports.registry import log_and_register

    tracker = run.tracked.track(even_if_off=True)
    assert tracker
    tracker.wait()
    problem = tracker.problem
    if not problem and tracker.record and tracker.record.run_id:
        try:
            return log_and_register(folder, tracker.record.run_id, name)
        except Exception as error:
            problem = scrubbed(str(error))[:400]
    raise FtmagicError(
        f"MLflow did not take it: {problem}",
        "Check the tracking URI. In Unity Catalog a name is `catalog.schema.model`, and needs the "
        "right to create models in that schema.",
        id="mlflow-unreachable",
    )
