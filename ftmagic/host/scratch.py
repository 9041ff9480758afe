"""A worker on this machine: its process, its folder on local disk, and the code handed to it."""

import asyncio
import inspect
import os
import pickle
import shutil
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError, shortened
from ftmagic.records.files import copy_once, copy_over, write_once
from ftmagic.records.folder import Process, Request

# The machine's start is known to a second or so.
_TOLERANCE = 2.0

_PREFIX = "ftmagic-worker-"
_LOG_BYTES_KEPT = 2**20


def identify(pid: int, attempt: str = "") -> Process:
    # A change of the clock moves both, but on Windows only the machine's start.
    started = psutil.Process(pid).create_time() - (0 if psutil.WINDOWS else psutil.boot_time())
    return Process(pid=pid, started=started, attempt=attempt)


def is_orphaned(request: Request) -> bool:
    """Whether the run is in the foreground of a kernel that has gone.

    Only its own machine can tell.
    """
    return not request.background and not living(request.kernel)


def living(process: Process) -> psutil.Process | None:
    try:
        is_same = abs(identify(process.pid).started - process.started) < _TOLERANCE
        found = psutil.Process(process.pid)
        return found if is_same and found.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None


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


def receive_code(scratch: Path, key: str) -> dict[str, Any]:
    """The kernel that started this worker wrote them, to a folder that only its user can read."""
    path, received, noun = code_in(scratch), {}, key.removesuffix("s")
    for name, pickled in pickle.loads(path.read_bytes())[key].items() if path.exists() else ():
        try:
            received[name] = pickle.loads(pickled)
        except Exception as error:
            fix = "Install what it needs where the worker runs, or define that in the notebook."
            what = f"The {noun} `{name}` cannot be rebuilt in the worker"
            raise code_failure(noun, what, error, fix) from None
    return received


def awaited(result: Any) -> Any:
    """The result of a user's function, which may be `async`."""
    if not inspect.iscoroutine(result):
        return result
    with ThreadPoolExecutor(1) as thread:  # a kernel's own thread has a running loop
        return thread.submit(asyncio.run, result).result()


def code_failure(noun: str, what: str, error: Exception, fix: str) -> FtmagicError:
    trace = error.__traceback__ and error.__traceback__.tb_next
    return FtmagicError(
        scrubbed(f"{what}: {type(error).__name__}: {shortened(str(error), 300)}"),
        scrubbed(fix),
        id=f"{noun}-failed",
        evidence=scrubbed("".join(traceback.format_exception(type(error), error, trace)))[-3000:],
    )


def remove_stranded(repository: Path) -> None:
    """The Hub's client names each partial file anew, and so never resumes or removes one.

    Before version 1 it has one name, without the second dot, and does resume it.
    """
    for partial in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{partial.name.split('.')[0]}.lock"
        # A living download holds it, and a killed one until its last thread has gone.
        with suppress(OSError), FileLock(lock, timeout=2):
            partial.unlink()
