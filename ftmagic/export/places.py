"""Where an export goes on disk. It is made in the temporary folder, and then delivered."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.storage import survey_storage
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.messages import FtmagicError, numbered, size
from ftmagic.records.checkpoints import checkpoints_of
from ftmagic.records.delivery import Delivery
from ftmagic.records.model_files import REPLACED_FILES
from ftmagic.runs.base import recipe_on_its_base
from ftmagic.runs.watch import Watch

ELSEWHERE = "Give a folder that has space and that you may write to."


def destination_of(
    run: Watch, to: str | os.PathLike[str] | None, name: str, ending: str | None, overwrite: bool
) -> Delivery:
    """Without `to`, a folder of that `name` in the run's. A path with that `ending` is a file."""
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
    folder, base = run.folder, recipe_on_its_base(run).model
    checkpoints = (each.path for each in checkpoints_of(folder))
    paths = folder.path, folder.adapter, folder.starting_adapter, *checkpoints, Path(base)
    return {path.resolve() for path in paths}


def refuse_unfit_place(needed: int, destination: Path) -> None:
    """Before the model is loaded, since a merge can take many minutes."""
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
    """On local disk. It does not exist yet."""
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
