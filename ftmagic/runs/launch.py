"""Starting a worker: a fresh interpreter, with a cleaned copy of this process's environment."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ftmagic.host.secrets import scrubbed
from ftmagic.records.folder import Attempt, write_once

_LOG_BYTES_KEPT = 2**20


@contextmanager
def running_worker(attempt: Attempt, environ: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """On leaving, the worker has exited and its output is in the run folder."""
    # The log grows by appending, so it stays on local disk until it is whole.
    with tempfile.TemporaryDirectory(prefix="ftmagic-") as scratch, tempfile.TemporaryFile() as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", "ftmagic.training", str(attempt.path), scratch],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            # An interrupt goes to the kernel's whole process group. The worker is to hear of it
            # through the run folder, and stop between two updates.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            yield worker
        finally:
            worker.kill()
            worker.wait()
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_BYTES_KEPT))
            write_once(attempt.log, scrubbed(log.read().decode(errors="replace"), environ).encode())
