"""`run.export()`: its arguments, and the services that an export is handed to."""

import os
import re
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from ftmagic.api.export_places import (
    destination_of,
    refuse_taken,
    refuse_unfit_place,
    staged_for,
)
from ftmagic.api.export_script import export_script
from ftmagic.api.exported import Export, ModelExport
from ftmagic.api.result import Result
from ftmagic.api.views.front_end import working
from ftmagic.data.questions import evaluation_questions, questions_of_run, some_of
from ftmagic.host.secrets import scrubbed
from ftmagic.inference.exports.outcome import Outcome
from ftmagic.recipe.derived import lora_of, method_of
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
    private: bool,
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
        return export_script(run, to)
    run.adapter()  # which says why, if there is none
    _refuse_unfit_run(run, format)
    quantization, file = (quantization or "q8_0").lower(), None
    if format == "gguf" and to and str(to).lower().endswith(".gguf"):
        refuse_taken(file := Path(to).expanduser().absolute(), is_a_file=True)
    destination = file.parent if file else destination_of(run, format, to)
    refuse_unfit_place(run, format, destination)
    own_name = run.tracked.state.name
    if format == "gguf":
        name = file.name if file else f"{own_name}-{quantization}.gguf"
    uri = _open_its_place(run, format, name or own_name, quantization, private)
    outcome = _write(run, format, file or destination, name or own_name, quantization)
    if format in _OF_MLFLOW and (name is not None or to is None):
        uri = _log_and_register(run, destination, name)
    if format == "hub":
        from ftmagic.inference.exports.pushing import push

        with working("Pushing", f"Uploading to `{name}`…"):
            push(destination, str(name), run.recipe.hub_endpoint)
    assert run.facts.model
    path = destination / str(name) if format == "gguf" else destination
    label, auto_class = run.tracked.watch.folder.label, run.facts.model.auto_class
    return ModelExport(label, format, path, uri, auto_class, **asdict(outcome))


def _open_its_place(
    run: Result, format: str, name: str, quantization: str, private: bool
) -> str | None:
    """Whatever another program or service may refuse, it does so before the merge."""
    if format == "hub":
        from ftmagic.inference.exports.pushing import open_repository

        return open_repository(name, run.recipe.hub_endpoint, private=private)
    if format in _OF_GGUF:
        from ftmagic.inference.exports.gguf import refuse_without_a_converter
        from ftmagic.inference.exports.ollama import running_ollama

        assert run.facts.model
        server = running_ollama(name) if format == "ollama" else None
        refuse_without_a_converter(run.facts.model.architecture, quantization, server)
    return name if format == "ollama" else None


@working("Exporting", "Writing the model, then trying it…")
def _write(run: Result, format: str, destination: Path, name: str, quantization: str) -> Outcome:
    from ftmagic.api.evaluating import usual_metrics
    from ftmagic.inference.exports.writing import Subject, write_export

    watch, recipe, facts = run.tracked.watch, recipe_on_its_base(run.tracked.watch), run.facts
    tried, _ = questions_of_run(watch.folder, facts, _PROMPTS_TRIED)
    method, scored = method_of(recipe), []
    if method.is_supervised and facts.data and facts.data.conversations:
        every = evaluation_questions(watch.folder, facts, method.rows)
        scored = some_of([each for each in every if each.reference is not None], _ROWS_SCORED)
    asked = tried, scored, usual_metrics(run)[0] if scored else None
    stages = stage_recipes(watch)
    subject = Subject(format, run.adapter(), recipe, watch, stages, *asked, name, quantization)
    is_a_file = format == "gguf" and destination.name == name
    with staged_for(destination.parent if is_a_file else destination, [name] * is_a_file) as staged:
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


def _log_and_register(run: Result, folder: Path, name: str | None) -> str:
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
        f"The model is whole in `{folder}`, but MLflow did not take it: {problem}",
        "Check the tracking URI. In Unity Catalog a name is `catalog.schema.model`, and needs the "
        "right to create models in that schema.",
        id="mlflow-unreachable",
    )
