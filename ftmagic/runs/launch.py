"""Starting a worker: a fresh interpreter, with a cleaned copy of this process's environment."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftmagic.host.secrets import scrubbed
from ftmagic.host.variables import single_process
from ftmagic.records.facts import RuntimeName
from ftmagic.records.folder import Attempt, write_once

_LOG_BYTES_KEPT = 2**20


def worker_environment(runtime: RuntimeName, hub_endpoint: str | None) -> dict[str, str]:
    environ = single_process(os.environ)
    # What `%pip` and `sys.path.append` have added exists only in this process.
    paths = (os.fspath(entry) or "." for entry in sys.path)
    environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in paths)
    environ |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if hub_endpoint:
        environ["HF_ENDPOINT"] = hub_endpoint
    if runtime == "colab" and "HF_TOKEN" not in environ:
        # Colab hands its secrets to the kernel alone.
        from huggingface_hub import get_token

        if token := get_token():
            environ["HF_TOKEN"] = token
    return environ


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
