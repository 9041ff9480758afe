"""Starting a worker: a fresh interpreter, with a cleaned copy of this process's environment."""

import subprocess
import sys
import threading
from pathlib import Path

from ftmagic.host.processes import identify
from ftmagic.host.scratch import log_in
from ftmagic.records.folder import Attempt


def start_worker(
    attempt: Attempt, scratch: Path, environ: dict[str, str], module: str
) -> subprocess.Popen[bytes]:
    with log_in(scratch).open("wb") as log:
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(attempt.path)],
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            # An interrupt and a kernel's shutdown go to its whole process group. The worker is to
            # hear of them through the run folder, and stop between two steps.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    try:
        attempt.write_worker(identify(worker.pid, str(attempt.path.resolve())))
    except BaseException:
        worker.kill()
        raise
    finally:
        threading.Thread(target=worker.wait, daemon=True).start()  # or it would stay a zombie
    return worker
