"""`python -m ftmagic.runs.worker.supervisor ATTEMPT` stands for a run on several devices.

To the kernel it is the worker. It outlives the ranks, and makes one ending of theirs.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from ftmagic.host.diagnosis.memory import LESS_MEMORY
from ftmagic.host.scratch import keep_log_and_clean_up, living, log_in, rank_scratch
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import Finding
from ftmagic.records.event_files import Outcome, launcher_note, outcomes, rank_log
from ftmagic.records.events import Ended
from ftmagic.records.folder import Attempt, Request
from ftmagic.runs.worker.attempts import close
from ftmagic.runs.worker.job import Job

_POLL_SECONDS = 0.2
_EVIDENCE_CHARACTERS = 2500
_RESUME = "Run the cell again to go on from the last checkpoint."


def supervise(attempt: Attempt) -> None:
    request = attempt.request()
    assert request
    signal.signal(signal.SIGTERM, lambda *_: attempt.request_stop())
    size, scratch = request.execution["devices"], Path(request.scratch)
    if request.execution["launcher"] == "local":
        _run_torchrun(attempt, size)
        output = log_in(scratch).read_text(encoding="utf-8", errors="replace")
    else:
        output = _await_spark(attempt, request)
    left = outcomes(attempt)
    silent = {
        rank: keep_log_and_clean_up(rank_scratch(scratch, rank), rank_log(attempt, rank))
        for rank in range(size)
        if rank not in left
    }
    job = Job(attempt)
    close(job, _ending(left, silent, scrubbed(output), was_refused=bool(job.state.errors)))


def _run_torchrun(attempt: Attempt, size: int) -> None:
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // size, 1))}
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
    script = ["--module", "ftmagic.runs.worker.rank", str(attempt.path)]
    subprocess.run(
        [sys.executable, "-P", "-m", "torch.distributed.run", *options, *script],
        env=threads | loopback | dict(os.environ) | {"PYTHONSAFEPATH": "1"},
    )


def _await_spark(attempt: Attempt, request: Request) -> str:
    note = launcher_note(attempt)
    while not note.exists():
        if not living(request.kernel):
            time.sleep(10 * _POLL_SECONDS)  # for the ranks' last words
            return "The kernel has gone, and Spark's job with it."
        time.sleep(_POLL_SECONDS)
    time.sleep(_POLL_SECONDS)  # it may be being written
    return note.read_text(encoding="utf-8")


def _ending(
    left: dict[int, Outcome], silent: dict[int, str], output: str, *, was_refused: bool
) -> Ended:
    """The rank to blame is the first that failed of itself, or else one that left no word."""
    first = left.get(0)
    if was_refused:
        return Ended(status="failed")
    if first and first.ended.status == "finished":
        return first.ended
    by_time = sorted(left.items(), key=lambda item: item[1].at)
    own = [(rank, each) for rank, each in by_time if not each.followed]
    # An error in the libraries' own exchanges may also only follow from a death.
    failed = [(rank, each) for rank, each in own if each.ended.status == "failed"]
    if silent:
        return Ended(status="failed", failures=[_death(silent, bool(left), output)])
    if own and not failed:
        return Ended(status="stopped")
    rank, outcome = (failed or by_time)[0]
    failures = [
        each.model_copy(update={"message": f"On rank {rank}: {each.message}"})
        for each in outcome.ended.failures
    ]
    return Ended(status="failed", failures=failures)


def _death(silent: dict[int, str], did_any_speak: bool, output: str) -> Finding:
    rank, log = next(iter(silent.items()))
    evidence = "\n".join(each[-_EVIDENCE_CHARACTERS:].strip() for each in (log, output) if each)
    if did_any_speak or log:
        message = f"Rank {rank} died without a word: it was killed, or it crashed in native code."
        fix = f"{_RESUME} If the host ran out of memory: {LESS_MEMORY}"
    else:
        message = "The launcher ended, and no rank has reported."
        fix = (
            "Its output is in the evidence. On Spark, each executor needs ftmagic and the `output` "
            "folder at the same path, and there must be a free task slot for each rank."
        )
    return Finding(id="rank-died", level="error", message=message, fix=fix, evidence=evidence)


if __name__ == "__main__":
    supervise(Attempt(Path(sys.argv[1])))
