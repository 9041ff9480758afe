"""A worker's folder on local disk, where its log grows and its files are staged."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ftmagic.host.downloads import remove_stranded
from ftmagic.host.secrets import scrubbed
from ftmagic.records.files import copy_once, copy_over, write_once

_PREFIX = "ftmagic-worker-"
_LOG_BYTES_KEPT = 2**20


def make_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix=_PREFIX))


def log_in(scratch: Path) -> Path:
    return scratch / "worker.log"


def code_in(scratch: Path) -> Path:
    """Never in the run folder: a function may carry a key, and a pickle is code."""
    return scratch / "code.pickle"


def rank_scratch(scratch: Path, rank: int) -> Path:
    return scratch / f"{_PREFIX}{rank}"


def trainer_output_in(scratch: Path) -> Path:
    return scratch / "trainer"


def note_download(scratch: Path, repository: Path) -> None:
    (scratch / "downloading").write_bytes(os.fsencode(repository))


def unsent_beside(scratch: Path) -> Path:
    """Stands in for the run folder once the worker has lost access to that."""
    return scratch.with_name(f"{scratch.name}-unsent")


def deliver_unsent(scratch: Path, run: Path) -> None:
    if not scratch.name.startswith(_PREFIX) or not (unsent := unsent_beside(scratch)).exists():
        return
    with suppress(OSError), FileLock(unsent.with_suffix(".lock")):
        copy_over(unsent, run)
        shutil.rmtree(unsent)


def keep_log_and_clean_up(scratch: Path, kept_log: Path) -> str:
    """Keep the end of the log, which is returned, and the trainer's own logs beside it.

    The rest is removed. Anyone may be first.
    """
    if not scratch.name.startswith(_PREFIX):  # the name comes from a file in the run folder
        return ""
    text = ""
    with suppress(OSError), log_in(scratch).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES_KEPT))
        text = scrubbed(log.read().decode(errors="replace"))
        write_once(kept_log, text.encode())
    with suppress(OSError):
        for checkpoint in trainer_output_in(scratch).glob("*checkpoint-*"):
            shutil.rmtree(checkpoint)
        copy_once(trainer_output_in(scratch), kept_log.with_name("trainer"))
    with suppress(OSError):
        remove_stranded(Path(os.fsdecode((scratch / "downloading").read_bytes())))
    shutil.rmtree(scratch, ignore_errors=True)
    return text
