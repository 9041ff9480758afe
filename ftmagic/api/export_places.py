"""Where an export goes on disk. It is made in the temporary folder, and overwrites nothing."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ftmagic.api.result import Result
from ftmagic.host.runtime import detect_runtime, read_signals
from ftmagic.host.storage import survey_storage
from ftmagic.host.writing import IN_ANOTHER_TEMPORARY, writing
from ftmagic.records.errors import FtmagicError
from ftmagic.records.files import copy_once, remove_folder
from ftmagic.records.folder import weights_in
from ftmagic.records.wording import numbered, size

ELSEWHERE = "Give a folder that has space and that you may write to."


def destination_of(run: Result, format: str, to: str | os.PathLike[str] | None) -> Path:
    if to is None:
        paths = (run.tracked.watch.folder.path / "exports" / name for name in numbered(format))
        return next(path for path in paths if not path.exists())
    refuse_taken(path := Path(to).expanduser().absolute())
    return path


def refuse_taken(path: Path, *, is_a_file: bool = False) -> None:
    if path.exists() and (is_a_file or not path.is_dir() or any(path.iterdir())):
        message = f"`{path}` exists, and an export overwrites nothing."
        raise FtmagicError(
            message,
            "Give a new file." if is_a_file else "Give a new or empty folder.",
            id="output-unwritable",
        )


def refuse_unfit_place(run: Result, format: str, destination: Path) -> None:
    """Before the model is loaded, since a merge can take many minutes."""
    model, weights = run.facts.model, weights_in(run.adapter())
    assert model
    assert weights
    needed = weights.stat().st_size if format == "adapter" else 2 * model.parameters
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
def staged_for(destination: Path, only: Sequence[str] = ()) -> Iterator[Path]:
    temporary = Path(tempfile.gettempdir())
    with (
        writing("The export", temporary, IN_ANOTHER_TEMPORARY),
        tempfile.TemporaryDirectory(prefix="ftmagic-export-") as local,
    ):
        yield (staged := Path(local, "export"))
        with writing("The export", destination, ELSEWHERE):
            _copy(staged, destination, only)


def _copy(staged: Path, destination: Path, only: Sequence[str]) -> None:
    try:
        copy_once(staged, destination, only)
    except OSError as error:
        if not isinstance(error, FileExistsError):  # then the files are someone else's
            for name in only:
                (destination / name).unlink(missing_ok=True)
            if not only:
                remove_folder(destination)
        raise
