"""`run.export()`: where an export goes."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ftmagic.api.exported import Export, ModelExport, ScriptExport
from ftmagic.api.run import Run, release_held_model, tuned_model
from ftmagic.data.questions import questions_of_run
from ftmagic.host.secrets import scrubbed
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.schema import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts
from ftmagic.records.files import copy_once, write_once
from ftmagic.records.wording import code, did_you_mean, numbered
from ftmagic.runs.identity import refuse_another_base
from ftmagic.views.audience import working

FORMATS = ("adapter", "merged", "mlflow", "script")
_PROMPTS_TRIED = 8


def export(run: Run, format: str, to: str | os.PathLike[str] | None, name: str | None) -> Export:
    if format == "mlflow" and name is None and isinstance(to, str) and _is_a_name(to):
        to, name = None, to
    _refuse_bad_arguments(format, name)
    if format == "script":
        return _export_script(run, to)
    run.adapter  # noqa: B018  # which says why, if there is none
    if format == "adapter" and not lora_of(run._recipe):
        raise FtmagicError(
            "Full tuning makes no adapter.", "Export `merged`, the model in 16 bits."
        )
    destination = _destination(run, format, to)
    outcome = _write(run, format, destination)
    is_logged = format == "mlflow" and (name is not None or to is None)
    uri = _log_and_register(run, destination, name) if is_logged else None
    return ModelExport(run._tracked.watch.folder.label, format, destination, *outcome, uri)


@working("Exporting", "Writing the model, then loading it again to compare…")
def _write(run: Run, format: str, destination: Path) -> tuple[int, int, float, float]:
    adapter, state = run.adapter, run._state
    assert state.trained
    assert state.trained.data
    questions, _ = questions_of_run(run._tracked.watch.folder, state.trained.data, _PROMPTS_TRIED)

    from ftmagic.exports.writing import Subject, write_export

    subject = Subject(adapter, run._recipe, state, run._tracked.watch.manifest, questions)
    with _staged_for(destination) as staged:
        return write_export(format, subject, staged, lambda: tuned_model(run), release_held_model)


@working("Exporting", "Tokenizing the rows…")
def _export_script(run: Run, to: str | os.PathLike[str] | None) -> ScriptExport:
    recipe, state, watch = run._recipe, run._state, run._tracked.watch
    if recipe.method != "sft":
        message = f"A script repeats a supervised run, and this one is {recipe.method.upper()}."
        raise FtmagicError(message, "Export the `adapter` or the `merged` model.")
    if not state.trained:
        message = f"The run `{run.name}` has not begun to train, so its settings are not settled."
        raise FtmagicError(message, "Its `report` says how far it has come.")
    refuse_another_base(watch.manifest)
    if to and (script := Path(to).expanduser().absolute()).suffix == ".py":
        _refuse_taken(script)
        inputs = _destination(run, "script", script.with_name(f"{script.stem}_files"))
    else:
        inputs = _destination(run, "script", to)
        script = inputs / "train.py"

    from ftmagic.exports.script import script_text, write_inputs

    text = script_text(watch.folder, recipe, state.trained, inputs.name * (inputs != script.parent))
    with _staged_for(inputs) as staged:
        write_inputs(watch.folder, recipe, state.trained, [s.loss for s in state.steps], staged)
    write_once(script, text.encode())
    return ScriptExport(watch.folder.label, "script", script, _differences(recipe, state.trained))


def _differences(recipe: Recipe, facts: Facts) -> tuple[str, ...]:
    assert facts.plan
    assert facts.model
    drops = facts.model.has_dropout or ((lora := lora_of(recipe)) and lora.dropout)
    causes = {
        f"{facts.plan.precision} rounds differently in other batches": facts.plan.precision
        != "fp32",
        "8-bit layers scale by the batch": facts.plan.quantization == "8bit",
        "dropout draws other masks": drops,
        "NEFTune draws other noise": recipe.trainer.get("neftune_noise_alpha"),
    }
    return tuple(cause for cause, holds in causes.items() if holds)


@contextmanager
def _staged_for(destination: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="ftmagic-export-") as local:
            yield (staged := Path(local, "export"))
            _copy(staged, destination)
    except OSError as error:
        raise FtmagicError(
            f"The export cannot be written to `{destination}`: {error.strerror or error}.",
            f"It is made in `{tempfile.gettempdir()}` first, so both places need room.",
            id="output-unwritable",
        ) from None


def _is_a_name(text: str) -> bool:
    return not any(sign in text for sign in "/\\") and not text.startswith((".", "~"))


def _refuse_bad_arguments(format: str, name: str | None) -> None:
    if format not in FORMATS:
        fix = did_you_mean(str(format), FORMATS) or f"The formats are {code(FORMATS)}."
        raise FtmagicError(f"`{format}` is not a format of export.", fix)
    if name is not None and format != "mlflow":
        raise FtmagicError("Only an `mlflow` export is registered.", "Leave `name` out.")
    if format == "mlflow" and not find_spec("mlflow"):
        raise FtmagicError("MLflow is not installed.", "Run `%pip install mlflow`.")


def _destination(run: Run, format: str, to: str | os.PathLike[str] | None) -> Path:
    if to is None:
        paths = (run.path / "exports" / name for name in numbered(format))
        return next(path for path in paths if not path.exists())
    _refuse_taken(path := Path(to).expanduser().absolute())
    return path


def _refuse_taken(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        message = f"`{path}` exists, and an export overwrites nothing."
        raise FtmagicError(message, "Give a new or empty folder.", id="output-unwritable")


def _copy(staged: Path, destination: Path) -> None:
    try:
        copy_once(staged, destination)
    except OSError as error:
        if not isinstance(error, FileExistsError):  # then the files are someone else's
            shutil.rmtree(destination, ignore_errors=True)
        raise


def _log_and_register(run: Run, folder: Path, name: str | None) -> str:
    from ftmagic.exports.registry import log_and_register

    tracker = run._tracked.track(even_if_off=True)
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
