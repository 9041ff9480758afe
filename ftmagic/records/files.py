"""Writing to a place that allows no append, seek or rename."""

import errno
import hashlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO


def write_once(path: Path, content: bytes, *, durably: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
        if durably:
            _reach_the_disk(file)


def copy_once(source: Path, destination: Path, only: Collection[str] = ()) -> None:
    """Copy a folder's files, contents only: mounts refuse links, modes and times."""
    for path in (each for each in files_under(source) if each.name in only or not only):
        target = destination / path.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with path.open("rb") as reader, target.open("xb") as writer:
            shutil.copyfileobj(reader, writer)
            _reach_the_disk(writer)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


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
