"""Copying finished files into a place of the user's, where a failure or a kill harms nothing.

They are first copied whole into a hidden folder there, and then moved. What a kill leaves is known
by its content, so that a later call removes it and never a file that the user has saved since.
"""

import errno
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftmagic.records.files import (
    copy_file,
    copy_once,
    digest_of,
    files_under,
    remove_empty_folders,
    remove_file,
    remove_folder,
    write_once,
)

_SUFFIX = ".ftmagic-partial"
_BLOCK_BYTES = 2**20
# Without these no program takes a folder for a model, so they are moved last.
_LAST = ("config.json", "adapter_config.json", "MLmodel")


@dataclass(frozen=True)
class Delivery:
    folder: Path
    name: str = ""
    """Of the one file that is delivered. Without it, the whole folder is."""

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
