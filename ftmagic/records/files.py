"""Writing to a place that allows no append, seek or rename."""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_DRIVE_ROOTS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id"}


def write_once(path: Path, content: bytes, *, durably: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
        if durably:
            _reach_the_disk(file)


def copy_file(source: str | Path, target: str | Path) -> None:
    """Into a new file, and contents only: mounts refuse links, modes and times."""
    with Path(source).open("rb") as reader, Path(target).open("xb") as writer:
        shutil.copyfileobj(reader, writer)
        _reach_the_disk(writer)


def copy_once(source: Path, destination: Path, only: Collection[str] = ()) -> None:
    """Copy a folder's files, or `only` those of these names."""
    for path in (each for each in files_under(source) if each.name in only or not only):
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        copy_file(path, target)


def copy_over(source: Path, destination: Path) -> None:
    """As `copy_once`, in the place of files that were cut short or damaged."""
    for path in files_under(source):
        (destination / path.relative_to(source)).unlink(missing_ok=True)
    copy_once(source, destination)


def remove_file(path: Path) -> None:
    """Google Drive keeps what is deleted in its Trash, where it still counts against the quota."""
    if is_on_drive(path) and not path.is_symlink():
        with suppress(OSError):
            os.truncate(path, 0)
    path.unlink(missing_ok=True)


def remove_folder(folder: Path) -> None:
    """A link is removed, and what it leads to stays."""
    if folder.is_symlink():
        folder.unlink()
        return
    for path in files_under(folder) if is_on_drive(folder) else ():
        with suppress(OSError):
            remove_file(path)
    shutil.rmtree(folder, ignore_errors=True)


def remove_empty_folders(folder: Path) -> None:
    """Those at or below `folder` that hold no file."""
    for place, _, _ in () if folder.is_symlink() else os.walk(folder, topdown=False):
        with suppress(OSError):
            Path(place).rmdir()


def is_on_drive(path: Path) -> bool:
    return not _DRIVE_ROOTS.isdisjoint(path.resolve().parts)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def bytes_under(folder: Path) -> int:
    """A run may be removing a checkpoint meanwhile."""
    total = 0
    for path in (Path(place, name) for place, _, names in os.walk(folder) for name in names):
        with suppress(FileNotFoundError):
            total += path.lstat().st_size
    return total


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _reach_the_disk(file: BinaryIO) -> None:
    """Whatever says that a file is whole must not outlive a power cut that the file does not."""
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise
