"""A worker's folder on local disk, where its log grows and its files are staged."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ftmagic.host.secrets import scrubbed
from ftmagic.records.files import write_once

_PREFIX = "ftmagic-worker-"
_LOG_BYTES_KEPT = 2**20


def make_scratch() -> Path:
    return Path(tempfile.mkdtemp(prefix=_PREFIX))


def log_in(scratch: Path) -> Path:
    return scratch / "worker.log"


def rewards_in(scratch: Path) -> Path:
    """Never in the run folder: a function may carry a key, and a pickle is code."""
    return scratch / "rewards.pickle"


def rank_scratch(scratch: Path, rank: int) -> Path:
    return scratch / f"{_PREFIX}{rank}"


def put_away(scratch: Path, kept_log: Path) -> str:
    """Keep the end of the log, which is returned, and remove the rest. Anyone may be first."""
    if not scratch.name.startswith(_PREFIX):  # the name comes from a file in the run folder
        return ""
    text = ""
    with suppress(OSError), log_in(scratch).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES_KEPT))
        text = scrubbed(log.read().decode(errors="replace"))
        write_once(kept_log, text.encode())
    shutil.rmtree(scratch, ignore_errors=True)
    return text
