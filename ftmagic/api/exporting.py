"""`run.export()`: where an export goes, and what is said of it."""

import os
import shutil
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ftmagic.api.run import Run, release_held_model, tuned_model
from ftmagic.data.questions import questions_of_run
from ftmagic.host.secrets import scrubbed
from ftmagic.records.errors import FtmagicError
from ftmagic.records.files import copy_once, files_under
from ftmagic.records.wording import code, did_you_mean, numbered, size
from ftmagic.views.audience import working
from ftmagic.views.note import Note
from ftmagic.views.panel import Verdict

FORMATS = ("adapter", "merged", "mlflow")
_PROMPTS_TRIED = 8


@dataclass(frozen=True, repr=False)
class Export:
    """It can stand wherever a path can."""

    run: str
    format: str
    path: Path
    prompts: int
    same_answers: int
    logit_difference: float
    """The largest, between the export as it loads and the trained model."""
    adapter_effect: float
    """The same measure between the trained model and its base, for scale."""
    uri: str | None = None
    """For an MLflow model that was logged or registered."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def note(self) -> Note:
        is_faithful = self.logit_difference <= self.adapter_effect / 2 and self.same_answers
        tried = f"{self.same_answers} of {self.prompts} prompts get the trained model's answer"
        logits = (
            f"differ by at most {self.logit_difference:.2g}, where the tuning moved them by up to "
            f"{self.adapter_effect:.2g}"
        )
        loading = {
            "adapter": "PeftModel.from_pretrained(base, PATH)",
            "merged": "AutoModelForCausalLM.from_pretrained(PATH)",
            "mlflow": f"mlflow.pyfunc.load_model({self.uri!r})"
            if self.uri
            else "mlflow.pyfunc.load_model(PATH)",
        }
        total = size(sum(path.stat().st_size for path in files_under(self.path)))
        rows = [
            ("Run", f"`{self.run}`"),
            ("Path", f"`{self.path}` ({total})"),
            ("Logits", logits),
            ("Load", f"`{loading[self.format]}`"),
        ]
        if is_faithful:
            return Note(Verdict("ok", "Exported", f"Loaded again, {tried}."), rows=rows)
        return Note(
            Verdict("warning", "Differs", f"Loaded again, {tried}. Test it before use."), rows=rows
        )

    def __repr__(self) -> str:
        return repr(self.note)

    def _repr_html_(self) -> str:
        return self.note._repr_html_()


def export(run: Run, format: str, to: str | os.PathLike[str] | None, name: str | None) -> Export:
    if format == "mlflow" and name is None and isinstance(to, str) and _is_a_name(to):
        to, name = None, to
    _refuse_bad_arguments(format, name)
    run.adapter  # noqa: B018  # which says why, if there is none
    if format == "adapter" and not run._recipe.adapters:
        raise FtmagicError(
            "Full tuning makes no adapter.", "Export `merged`, the model in 16 bits."
        )
    destination = _destination(run, format, to)
    outcome = _write(run, format, destination)
    is_logged = format == "mlflow" and (name is not None or to is None)
    uri = _log_and_register(run, destination, name) if is_logged else None
    return Export(run._tracked.watch.folder.label, format, destination, *outcome, uri)


@working("Exporting", "Writing the model, then loading it again to compare…")
def _write(run: Run, format: str, destination: Path) -> tuple[int, int, float, float]:
    adapter, state = run.adapter, run._state
    assert state.trained
    assert state.trained.data
    questions, _ = questions_of_run(run._tracked.watch.folder, state.trained.data, _PROMPTS_TRIED)

    from ftmagic.exports.writing import Subject, write_export

    subject = Subject(adapter, run._recipe, state, run._tracked.watch.manifest, questions)
    try:
        with tempfile.TemporaryDirectory(prefix="ftmagic-export-") as local:
            staged = Path(local, "export")
            outcome = write_export(
                format, subject, staged, lambda: tuned_model(run), release_held_model
            )
            _copy(staged, destination)
    except OSError as error:
        raise FtmagicError(
            f"The export cannot be written to `{destination}`: {error.strerror or error}.",
            f"It is made in `{tempfile.gettempdir()}` first, so both places need room.",
            id="output-unwritable",
        ) from None
    return outcome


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
    path = Path(to).expanduser().absolute()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        message = f"`{path}` exists, and an export overwrites nothing."
        raise FtmagicError(message, "Give a new or empty folder.", id="output-unwritable")
    return path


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
