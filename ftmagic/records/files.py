"""Writing to a place that allows no append, seek or rename, so that a kill harms nothing.

They are first copied whole into a hidden folder there, and then moved. What a kill leaves is known
by its content, so that a later call removes it and never a file that the user has saved since.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_DRIVE_ROOTS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id"}

_SUFFIX = ".ftmagic-partial"
_BLOCK_BYTES = 2**20
# Without these no program takes a folder for a model, so they are moved last.
_LAST = ("config.json", "adapter_config.json", "MLmodel")


def write_once(path: Path, content: bytes, *, durably: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
        if durably:
            _reach_the_disk(file)


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copy into a new file, and contents only: mounts refuse links, modes and times."""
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
    """Copy as `copy_once` does, in the place of files that were cut short or damaged."""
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
    """Remove the folders at or below `folder` that hold no file."""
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


@dataclass(frozen=True)
class Delivery:
    folder: Path
    name: str = ""
    """The name of the one file that is delivered. Without it, the whole folder is."""

    @property
    def path(self) -> Path:
        return self.folder / self.name

    def is_taken(self) -> bool:
        """Whether the path holds anything but what an unfinished delivery left."""
        ours = self._left_behind()
        if self.name or not self.path.is_dir():
            return (self.path.exists() or self.path.is_symlink()) and not ours
        for entry in (path for path in self.path.iterdir() if path != self._partial):
            files = files_under(entry) if entry.is_dir() else [entry]
            if not set(files) <= set(ours) or not (files or self._partial.exists()):
                return True
        return False

    def deliver(self, staged: Path, replaces: Callable[[Path], bool] | None = None) -> None:
        """Raises `FileExistsError` where a file has appeared, unless `replaces` is given.

        `replaces` then says which other files of the folder go as well.
        """
        self._clear()
        is_new, copies = not self.folder.exists(), self._partial / "files"
        try:
            copy_once(staged, copies, [self.name] if self.name else ())
            names = [path.relative_to(copies).as_posix() for path in files_under(copies)]
            digests = {name: digest_of(staged / name) for name in names}
            write_once(self._list, json.dumps(digests).encode(), durably=True)
            targets = [self.folder / name for name in sorted(names, key=_LAST.__contains__)]
            for path in self._in_the_way(targets, replaces):
                remove_file(path)
            for target in targets:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(copies / target.relative_to(self.folder), target, copy_file)
        except BaseException:
            with suppress(OSError):
                self._clear()
            if is_new:
                remove_empty_folders(self.folder)
            raise
        remove_folder(self._partial)

    @property
    def _partial(self) -> Path:
        return self.folder / (f".{self.name}{_SUFFIX}" if self.name else _SUFFIX)

    @property
    def _list(self) -> Path:
        return self._partial / "digests.json"

    def _in_the_way(
        self, targets: list[Path], replaces: Callable[[Path], bool] | None
    ) -> list[Path]:
        existing = [path for path in targets if path.exists() or path.is_symlink()]
        if not replaces:
            for path in existing:
                self._list.unlink()  # or a file of the user's that equals ours would be cleared
                raise FileExistsError(errno.EEXIST, "File exists", str(path))
            return []
        folders = () if self.name else {path.parent for path in targets}
        beside = (path for folder in folders for path in folder.glob("*") if path.is_file())
        return [*existing, *filter(replaces, beside)]

    def _left_behind(self) -> list[Path]:
        """Files that were moved whole, or that a move by copying had begun."""
        try:
            digests: dict[str, str] = json.loads(self._list.read_bytes())
        except (OSError, ValueError):
            return []
        return [
            path
            for name, digest in digests.items()
            if (path := self.folder / name).is_file()
            and (_is_start_of(path, self._partial / "files" / name) or digest_of(path) == digest)
        ]

    def _clear(self) -> None:
        for path in self._left_behind():
            remove_file(path)
            if path.parent != self.folder:
                remove_empty_folders(self.folder / path.relative_to(self.folder).parts[0])
        remove_folder(self._partial)


def _is_start_of(path: Path, whole: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as start, whole.open("rb") as file:
        blocks = iter(lambda: start.read(_BLOCK_BYTES), b"")
        return all(block == file.read(len(block)) for block in blocks)
    return False
