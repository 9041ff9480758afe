"""Telling a process from a later one with the same id."""

import psutil

from ftmagic.records.folder import Process, Request

# The machine's start is known to a second or so.
_TOLERANCE = 2.0


def identify(pid: int, attempt: str = "") -> Process:
    # A change of the clock moves both, but on Windows only the machine's start.
    started = psutil.Process(pid).create_time() - (0 if psutil.WINDOWS else psutil.boot_time())
    return Process(pid=pid, started=started, attempt=attempt)


def is_orphaned(request: Request) -> bool:
    """In the foreground of a kernel that has gone. Only its own machine can tell."""
    return not request.background and not living(request.kernel)


def living(process: Process) -> psutil.Process | None:
    try:
        is_same = abs(identify(process.pid).started - process.started) < _TOLERANCE
        found = psutil.Process(process.pid)
        return found if is_same and found.status() != psutil.STATUS_ZOMBIE else None
    except psutil.Error:
        return None
