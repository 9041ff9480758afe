"""`python -m ftmagic.runs.worker.rank ATTEMPT` is one of several workers, as torchrun starts it.

It leaves its outcome for the supervisor, and goes as soon as the run is over for any of them.
"""

import gc
import os
import platform
import select
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ftmagic.host.scratch import code_in, keep_log_and_clean_up, living, log_in
from ftmagic.host.variables import launcher_variables, visible_gpus
from ftmagic.messages import Finding
from ftmagic.recipe.derived import code_under
from ftmagic.recipe.values import CODE_KEYS
from ftmagic.records.event_files import Outcome, outcomes, rank_log, write_outcome
from ftmagic.records.events import Ended
from ftmagic.records.folder import Attempt
from ftmagic.runs.worker.job import Job

_POLL_SECONDS = 1
# After another rank has failed: enough to fail in the same way, and to say why.
_GRACE_SECONDS = 15


def serve(attempt_path: str, code: bytes = b"") -> None:
    """Run this rank. It always returns, since under Spark a rank that does not would have the
    others killed."""
    rank, size, local, neighbours = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    job = Job(Attempt(Path(attempt_path)), rank)
    _set_up(job, code)
    _watch(job, rank)
    # Without sharding, each rank is to its libraries a single process with a single GPU.
    is_sharded = job.recipe.strategy != "ddp" and size > 1
    if not is_sharded:
        visible = visible_gpus(os.environ)
        own = str(local) if visible is None else "".join(visible[local : local + 1])
        os.environ["CUDA_VISIBLE_DEVICES"] = own
    gc.disable()
    from ftmagic.engine.distributed import PeerLost, ProcessGroup
    from ftmagic.runs.worker.flow import ending_of

    gc.freeze()
    gc.enable()
    group = ProcessGroup(rank, size, local * is_sharded, neighbours)
    try:
        group.join()
        for name in () if is_sharded else launcher_variables(os.environ):
            del os.environ[name]
        ended = ending_of(job, group)
    except PeerLost as error:
        _report(job, rank, _lost(f"lost touch with the others: {error}"), followed=True)
        return
    if rank and ended.status == "failed":  # whose findings no panel shows
        ended = Ended(status="failed", failures=ended.failures or job.state.errors)
    _report(job, rank, ended)
    if ended.status == "finished":
        group.leave()


def _set_up(job: Job, code: bytes) -> None:
    job.set_allocator()
    job.scratch.mkdir(mode=0o700, parents=True)
    if any(code_under(job.recipe, key) for key in CODE_KEYS):
        handed = code or code_in(Path(job.request.scratch)).read_bytes()
        code_in(job.scratch).write_bytes(handed)
    with log_in(job.scratch).open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)


def _watch(job: Job, rank: int) -> None:
    """Watch for a stop in a thread, since the main one may be waiting inside an exchange, where no
    handler runs."""
    attempt, (heard, told) = job.storage.attempt, socket.socketpair()
    told.setblocking(False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(told.detach())

    def is_abandoned() -> bool:
        supervisor = attempt.worker() if job.request.machine == platform.node() else None
        return attempt.log.exists() or bool(supervisor and not living(supervisor))

    def watch() -> None:
        waited = 0
        while waited < _GRACE_SECONDS and not is_abandoned():
            if select.select([heard], [], [], _POLL_SECONDS)[0] and signal.SIGTERM in heard.recv(
                64
            ):
                break
            has_failed = any(each.ended.status == "failed" for each in outcomes(attempt).values())
            waited += _POLL_SECONDS * has_failed
        _report(job, rank, _lost("was told to end"), followed=True)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _lost(how: str) -> Ended:
    fix = "Run the cell again to go on from the last checkpoint."
    failure = Finding(id="rank-died", level="error", message=f"The process {how[:400]}.", fix=fix)
    return Ended(status="failed", failures=[failure])


def _report(job: Job, rank: int, ended: Ended, *, followed: bool = False) -> None:
    with suppress(OSError):
        if job.storage.has_its_folder and not job.storage.attempt.log.exists():
            job.events.flush()
            write_outcome(
                job.storage.attempt, rank, Outcome(ended=ended, at=time.time(), followed=followed)
            )
            keep_log_and_clean_up(job.scratch, rank_log(job.storage.attempt, rank))
        shutil.rmtree(job.scratch, ignore_errors=True)
        if job.request.machine != platform.node():
            job.scratch.parent.rmdir()


if __name__ == "__main__":
    serve(sys.argv[1])
