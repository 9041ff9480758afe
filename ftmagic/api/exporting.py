"""`run.export()`: where an export goes."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ftmagic.api.exported import Export, ModelExport, ScriptExport
from ftmagic.api.result import Result, release_held_model
from ftmagic.api.views.front_end import working
from ftmagic.data.questions import questions_of_run
from ftmagic.data.snapshot import refuse_missing_rows
from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.secrets import scrubbed
from ftmagic.host.storage import survey_storage
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.preflight.planning.reproducibility import accumulation_effects
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts
from ftmagic.records.files import copy_once, remove_folder, write_once
from ftmagic.records.folder import weights_in
from ftmagic.records.wording import code, did_you_mean, numbered, size
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.stages import stage_recipes

FORMATS = ("adapter", "merged", "mlflow", "script")
_PROMPTS_TRIED = 8
_ELSEWHERE = "Give a folder that has space and that you may write to."


def export(run: Result, format: str, to: str | os.PathLike[str] | None, name: str | None) -> Export:
    if format == "mlflow" and name is None and isinstance(to, str) and _is_a_name(to):
        to, name = None, to
    _refuse_bad_arguments(format, name)
    if format == "script":
        return _export_script(run, to)
    run.adapter()  # which says why, if there is none
    if format == "adapter" and not lora_of(run.recipe):
        raise FtmagicError(
            "Full fine-tuning makes no adapter.", "Export `merged`, the model in 16 bits."
        )
    destination = _destination(run, format, to)
    _refuse_unfit_place(run, format, destination)
    outcome = _write(run, format, destination)
    is_logged = format == "mlflow" and (name is not None or to is None)
    uri = _log_and_register(run, destination, name) if is_logged else None
    assert run.facts.model
    label, auto_class = run.tracked.watch.folder.label, run.facts.model.auto_class
    return ModelExport(label, format, destination, *outcome, uri, auto_class)


@working("Exporting", "Writing the model, then loading it again to compare…")
def _write(run: Result, format: str, destination: Path) -> tuple[int, int, float, float]:
    watch, recipe = run.tracked.watch, recipe_on_its_base(run.tracked.watch)
    questions, _ = questions_of_run(watch.folder, run.facts, _PROMPTS_TRIED)

    from ftmagic.inference.exports.writing import Subject, write_export

    subject = Subject(run.adapter(), recipe, watch, stage_recipes(watch), questions)
    with _staged_for(destination) as staged:
        return write_export(format, subject, staged, run.predictor, release_held_model)


@working("Exporting", "Tokenizing the rows…")
def _export_script(run: Result, to: str | os.PathLike[str] | None) -> ScriptExport:
    recipe, state, watch = run.recipe, run.tracked.state, run.tracked.watch
    if not method_of(recipe).is_supervised:
        message = f"A script repeats a supervised run, and this one is {recipe.method.upper()}."
        raise FtmagicError(message, "Export the `adapter` or the `merged` model.")
    if not state.trained:
        message = f"The run `{state.name}` has not begun to train, so its settings are not settled."
        raise FtmagicError(message, "Its `report` says how far it has come.")
    recipe = recipe_on_its_base(watch)
    refuse_missing_rows(watch.folder, state.trained.sources)
    if to and (script := Path(to).expanduser().absolute()).suffix == ".py":
        _refuse_taken(script)
        inputs = _destination(run, "script", script.with_name(f"{script.stem}_files"))
    else:
        inputs = _destination(run, "script", to)
        script = inputs / "train.py"

    from ftmagic.inference.exports.script import script_text, write_inputs

    text = script_text(watch.folder, recipe, state.trained, inputs.name * (inputs != script.parent))
    with _staged_for(inputs) as staged:
        write_inputs(watch.folder, recipe, state.trained, [s.loss for s in state.steps], staged)
    with writing("The script", script, _ELSEWHERE):
        write_once(script, text.encode())
    return ScriptExport(watch.folder.label, "script", script, _differences(recipe, state.trained))


def _differences(recipe: Recipe, facts: Facts) -> tuple[str, ...]:
    assert facts.plan
    assert facts.model
    rounding = [f"{facts.plan.precision} rounds differently in other batches"]
    lora, model = lora_of(recipe), facts.model
    packed = (
        model.quantizes_experts and model.expert_parameters and facts.plan.quantization == "4bit"
    )
    experts = ["the experts stay unquantized, since PEFT adapts only those"]
    return (
        *rounding * (facts.plan.precision != "fp32"),
        *experts * bool(packed and lora and lora.experts),
        *accumulation_effects(recipe, model),
    )


def _refuse_unfit_place(run: Result, format: str, destination: Path) -> None:
    """Before the model is loaded, since a merge can take many minutes."""
    model, weights = run.facts.model, weights_in(run.adapter())
    assert model
    assert weights
    needed = weights.stat().st_size if format == "adapter" else 2 * model.parameters
    runtime = detect_runtime(read_signals()).name
    for place, cure in (
        (destination, _ELSEWHERE),
        (Path(tempfile.gettempdir()), IN_ANOTHER_TEMPORARY),
    ):
        storage = survey_storage(place, runtime)
        if storage.largest_file and needed > storage.largest_file:
            cause = f"a file there may have at most {storage.largest_file // 10**6} MB"
            cure = "Give a folder in a Volume, `/Volumes/CATALOG/SCHEMA/VOLUME/FOLDER`."
        elif storage.refuses:
            cause = "that is no folder that you may write to"
        elif storage.free_bytes is not None and storage.free_bytes < needed:
            cause = f"only {size(storage.free_bytes)} is free"
        else:
            continue
        message = f"The export, of {size(needed)}, cannot be written to `{place}`: {cause}."
        raise FtmagicError(message, cure, id="output-unwritable")


@contextmanager
def _staged_for(destination: Path) -> Iterator[Path]:
    temporary = Path(tempfile.gettempdir())
    with (
        writing("The export", temporary, IN_ANOTHER_TEMPORARY),
        tempfile.TemporaryDirectory(prefix="ftmagic-export-") as local,
    ):
        yield (staged := Path(local, "export"))
        with writing("The export", destination, _ELSEWHERE):
            _copy(staged, destination)


def _is_a_name(text: str) -> bool:
    return not any(sign in text for sign in "/\\") and not text.startswith((".", "~"))


def _refuse_bad_arguments(format: str, name: str | None) -> None:
    if format not in FORMATS:
        order = f"The format comes before the folder, as in `merged {format}`"
        fix = did_you_mean(str(format), FORMATS) or f"{order}. The formats are {code(FORMATS)}."
        raise FtmagicError(f"`{format}` is not a format of export.", fix)
    if name is not None and format != "mlflow":
        raise FtmagicError("Only an `mlflow` export is registered.", "Leave `name` out.")
    if format == "mlflow" and not find_spec("mlflow"):
        raise FtmagicError("MLflow is not installed.", "Run `%pip install mlflow`.")


def _destination(run: Result, format: str, to: str | os.PathLike[str] | None) -> Path:
    if to is None:
        paths = (run.tracked.watch.folder.path / "exports" / name for name in numbered(format))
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
            remove_folder(destination)
        raise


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
