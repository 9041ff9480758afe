"""The files that make up a model, and a run's checkpoints, which count only once whole."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ftmagic.messages import FtmagicError, code
from ftmagic.records.files import copy_once, digest_of, files_under, remove_folder, write_once
from ftmagic.records.folder import Attempt, RunFolder

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json")
CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer*.json", "tekken.json", "*.model", "*.model.v*", "*.tiktoken", "vocab.*",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*",
    "*processor_config.json",
)  # fmt: skip
# Of an earlier model in the same place, transformers would read these in the new one's stead.
REPLACED_FILES = (
    "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json",
    "adapter_config.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
CODE_FILES = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")

# Reading a whole model would take minutes on a mount. Any tuning changes weights all over.
_SAMPLES, _SAMPLE_BYTES = 256, 2**16

# The one before the newest is for a mount that loses what it had not yet uploaded.
KEPT = 2

_LIST = "whole.json"
_CARD = "README.md"  # which people edit
_SIZES_AND_DIGESTS = TypeAdapter(dict[str, tuple[int, str]])


def model_folder(name: str) -> str | None:
    """The absolute path, if the model's name is that of a folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else None


def digest_of_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        length = path.stat().st_size
        digest.update(f"{path.name} {length}".encode())
        with path.open("rb") as file:
            for start in range(0, length, max(length // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name)

    def is_complete(self, *, thoroughly: bool = False) -> bool:
        return self.damaged_files(thoroughly=thoroughly) == []

    def damaged_files(self, *, thoroughly: bool = True) -> list[str] | None:
        """The files that are not as they were saved. None where there is no list to tell by."""
        if (listed := self._listed()) is None:
            return None
        return [
            name
            for name, (size, digest) in listed.items()
            if name != _CARD and not _is_intact(self.path / name, size, digest, thoroughly)
        ]

    def refuse_damage(self) -> None:
        if damaged := self.damaged_files():
            raise FtmagicError(
                f"The trained weights in `{self.path}` are damaged: what was saved as "
                f"{code(damaged)} is missing or has changed.",
                "Copy the folder again, or run its cell again to train what is lost. If you "
                f"changed them on purpose, delete `{_LIST}` there.",
                id="adapter-damaged",
            )

    def files(self) -> list[Path]:
        """The files that were saved. Where their list is lost, those that a model is made of."""
        listed = self._listed()
        patterns = (*WEIGHT_FILES, *CONFIG_FILES, *TOKENIZER_FILES, _CARD)

        def is_saved(path: Path) -> bool:
            name = path.relative_to(self.path).as_posix()
            return name in listed if listed else any(map(path.match, patterns))

        return [*filter(is_saved, files_under(self.path)), self.path / _LIST]

    def remove(self) -> None:
        remove_folder(self.path)

    def _listed(self) -> dict[str, tuple[int, str]] | None:
        try:
            return _SIZES_AND_DIGESTS.validate_json((self.path / _LIST).read_bytes())
        except (OSError, ValidationError):
            return None


def _is_intact(path: Path, size: int, digest: str, thoroughly: bool) -> bool:
    try:
        return path.stat().st_size == size and (not thoroughly or digest_of(path) == digest)
    except OSError:
        return False


def checkpoints_of(run: RunFolder) -> list[Checkpoint]:
    """Newest first, whole or not."""
    paths = (path for path in run.path.glob("attempts/*/checkpoints/*") if path.name.isdecimal())
    return sorted(map(Checkpoint, paths), key=lambda each: (each.step, each.path), reverse=True)


def copy_complete(staged: Path, destination: Path) -> Checkpoint:
    """Copy a checkpoint from local disk, with the list of files last.

    The finished adapter is copied so too.
    """
    checkpoint = Checkpoint(destination)
    listed = {
        path.relative_to(staged).as_posix(): (path.stat().st_size, digest_of(path))
        for path in files_under(staged)
    }
    try:
        copy_once(staged, destination)
        write_once(
            destination / _LIST, _SIZES_AND_DIGESTS.dump_json(listed, indent=1), durably=True
        )
    except OSError:
        checkpoint.remove()  # on a full disk, that makes room to say so
        raise
    return checkpoint


def publish(staged: Path, attempt: Attempt, step: int) -> Checkpoint:
    """Add a checkpoint to the run. Only once the new one is whole are the older ones pruned."""
    checkpoint = copy_complete(staged, attempt.path / "checkpoints" / f"{step:06d}")
    every = checkpoints_of(attempt.run)
    kept = [each for each in every if each.step <= step and each.is_complete()][:KEPT]
    for each in every:
        if each not in kept:
            each.remove()
    return checkpoint
