"""What every format of export has in common: its arguments, and its place on disk."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ftmagic.export.outcome import Outcome
from ftmagic.host.storage import IN_ANOTHER_TEMPORARY, survey_storage, writing
from ftmagic.host.survey import detect_runtime, read_signals
from ftmagic.messages import FtmagicError, numbered, size
from ftmagic.recipe.derived import model_of
from ftmagic.records.checkpoints import REPLACED_FILES, checkpoints_of
from ftmagic.records.files import Delivery
from ftmagic.records.thresholds import Proof
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.tracking import Tracker
from ftmagic.runs.watch import Watch
from ftmagic.serving.gate import Gate

if TYPE_CHECKING:
    from ftmagic.export.trial import Backend
    from ftmagic.inference.tuned_model import TunedModel
    from ftmagic.serving.predictor import Example


Publish = Callable[[Path], str]
"""Hands a staged export to a service, and returns its address there."""

ELSEWHERE = "Give a folder that has space and that you may write to."


@dataclass(frozen=True)
class Arguments:
    """The arguments of `Run.export`."""

    to: str | os.PathLike[str] | None
    name: str | None
    quantization: str | None
    private: bool
    overwrite: bool
    force: bool
    tracker: Callable[[], Tracker]
    """Starts the run's record in MLflow, if there is none yet."""
    proof: Proof | None = None


class Format:
    has_a_name: ClassVar[bool] = False
    """Whether it goes to a service under a name, which may stand in the place of the folder."""
    is_quantized: ClassVar[bool] = False
    can_be_public: ClassVar[bool] = False
    reads_images: ClassVar[bool] = True
    has_a_gate: ClassVar[bool] = False
    """Whether it calibrates and holds rows back, as `predict` does."""
    file_ending: ClassVar[str | None] = None

    def __init__(self, run: Watch, arguments: Arguments) -> None:
        """Raises for what this format cannot be given."""
        to, name = arguments.to, arguments.name
        if name is None and isinstance(to, str) and self.is_a_name(to):
            arguments = replace(arguments, to=None, name=to)
        self.run, self.arguments = run, arguments
        if arguments.name is not None and not self.has_a_name:
            message = "Only a model in MLflow, in Ollama or on the Hub has a name."
            raise FtmagicError(message, "Leave `name` out.")
        if arguments.quantization is not None and not self.is_quantized:
            raise FtmagicError(
                "Only `gguf`, `ollama` and `onnx` are quantized.", "Leave `quantization` out."
            )
        if not (arguments.private or self.can_be_public):
            raise FtmagicError("Only a model on the Hub can be public.", "Leave that out.")
        if arguments.proof and not self.has_a_gate:
            message = "Only the format `mlflow` can hold rows back."
            raise FtmagicError(message, "Export that, or leave `threshold` out.")
        trained = run.latest().trained
        if trained and trained.data and trained.data.images and not self.reads_images:
            raise FtmagicError(
                "This run reads images, which this format of export does not.",
                "Export `adapter`, `merged`, `mlflow` or `hub`.",
            )

    def is_a_name(self, to: str) -> bool:
        return self.has_a_name


class ModelFormat(Format):
    """A format that holds the trained weights, and is tried before it is published."""

    library: ClassVar[str] = "transformers"
    usage: ClassVar[str]
    """How the export is loaded, for its card. The text may name `{auto_class}`."""
    of_the_base: ClassVar[str] = "The base was {base} in training."
    constrains: ClassVar[bool] = False
    """Whether it holds answers to the labels or the schema, as `predict` does."""
    has_columns: ClassVar[bool] = False
    """Whether it takes a table with the run's columns, and not texts."""
    rounds_weights: ClassVar[bool] = True
    tokens_hint: ClassVar[str] = ""
    """What may help where its prompts are tokenized differently."""
    published_as: ClassVar[str] = ""
    gate = Gate()

    def needed_bytes(self) -> int:
        return 2 * self.run.facts.model.parameters

    def open(self, place: Delivery, stack: ExitStack) -> Publish | None:
        """Whatever another program or service may refuse, it does so here, before the merge."""
        return None

    def can_be_asked(self, example: "Example") -> bool:
        return True

    def write(self, tuned: "TunedModel", folder: Path) -> "AbstractContextManager[Backend | None]":
        """Write the export into a new `folder` on local disk.

        Returns what opens the export in its program.
        """
        raise NotImplementedError

    def write_and_try(self, folder: Path) -> Outcome | None:
        """A format that is not a decoder's writes and tries its export by itself."""
        return None

    def path_in(self, folder: Path) -> Path:
        return folder

    def places(self, path: Path, total: int, uri: str | None) -> list[tuple[str, str]]:
        """The rows that say where the export is, for the closing note."""
        return [("Path", f"`{path}` ({size(total)})")]

    def loading(self, uri: str | None) -> str | None:
        """The line that loads it."""
        raise NotImplementedError


def destination_of(
    run: Watch, to: str | os.PathLike[str] | None, name: str, ending: str | None, overwrite: bool
) -> Delivery:
    """Where an export goes.

    Without `to`, a folder of that `name` in the run's. A path with that `ending` is a file.
    """
    if to is None:
        exports = run.folder.path / "exports"
        places = (Delivery(exports / each) for each in numbered(name))
        return next(place for place in places if not place.is_taken())
    path = Path(to).expanduser().absolute()
    is_a_file = path.suffix.lower() == ending
    place = Delivery(path.parent, path.name) if is_a_file else Delivery(path)
    if not place.is_taken():
        return place
    new = "Give a new file" if is_a_file else "Give a new or empty folder"
    if path.is_dir() == is_a_file:
        message, cure = (
            f"`{path}` exists, and is no {'file' if is_a_file else 'folder'}.",
            f"{new}.",
        )
    elif not overwrite:
        message = f"`{path}` exists, and an export overwrites nothing unasked."
        cure = f"{new}, or pass `overwrite=True`."
    elif path.resolve() in _needed_by(run):
        message, cure = f"`{path}` holds what this run itself needs.", f"{new}."
    else:
        return place
    raise FtmagicError(message, cure, id="output-unwritable")


def _needed_by(run: Watch) -> set[Path]:
    folder, base = run.folder, model_of(recipe_on_its_base(run))
    checkpoints = (each.path for each in checkpoints_of(folder))
    paths = folder.path, folder.adapter, folder.starting_adapter, *checkpoints, Path(base)
    return {path.resolve() for path in paths}


def refuse_unfit_place(needed: int, destination: Path) -> None:
    """Refuse a place without room before the model is loaded, since a merge can take many
    minutes."""
    runtime = detect_runtime(read_signals()).name
    for place, cure in (
        (destination, ELSEWHERE),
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
def staging_folder() -> Iterator[Path]:
    """A path on local disk that does not exist yet."""
    temporary = Path(tempfile.gettempdir())
    with (
        writing("The export", temporary, IN_ANOTHER_TEMPORARY),
        tempfile.TemporaryDirectory(prefix="ftmagic-export-") as local,
    ):
        yield Path(local, "export")


def deliver(staged: Path, destination: Delivery, overwrite: bool) -> None:
    with writing("The export", destination.path, ELSEWHERE):
        destination.deliver(staged, _is_of_an_earlier_model if overwrite else None)


def _is_of_an_earlier_model(path: Path) -> bool:
    return any(map(path.match, REPLACED_FILES))
