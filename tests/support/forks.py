"""Workers forked from a server that has imported the stack once, and faults to put into them."""

import errno
import gc
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from ftmagic.host.scratch import identify, log_in
from ftmagic.methods import METHODS

MOMENTS = ("backward", "local save", "copy", "list", "prune", "event", "adapter")

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "ftmagic.runs.worker.flow",
        *(f"ftmagic.methods.{each}.trainer" for each in METHODS),
        "ipykernel.kernelapp",
    ]
)


class Forks:
    """`faults` is for the next worker alone: pairs of a function here, and its arguments."""

    def __init__(self):
        self.faults, self.always, self.started = [], [], []

    def start_worker(self, attempt, scratch, environ, module):
        faults, self.faults = [*self.always, *self.faults], []
        process = SERVER.Process(target=_work, args=(attempt, scratch, environ, faults))
        process.start()
        self.started.append(process)
        attempt.write_worker(identify(process.pid, str(attempt.path.resolve())))
        return SimpleNamespace(pid=process.pid, wait=lambda: process.join() or process.exitcode)

    def end_all(self):
        for process in self.started:
            process.kill()
            process.join()


def _work(attempt, scratch, environ, faults):
    from ftmagic.runs.worker.flow import work
    from ftmagic.runs.worker.job import Job

    gc.freeze()
    os.environ.update(environ)
    with log_in(scratch).open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for fault, *arguments in faults:
        fault(*arguments)
    work(Job(attempt))


def _before(owner, name, act, when=lambda *args: True):
    usual, calls = getattr(owner, name), count(1)

    def patched(*args, **kwargs):
        if when(*args):
            act(next(calls), *args)
        return usual(*args, **kwargs)

    setattr(owner, name, patched)


def kill_at(moment, nth):
    """SIGKILL at the nth time that the worker is at such a moment. A file is left half written."""
    import torch

    from ftmagic.records import checkpoints, event_files

    def die(call, *args):
        if call != nth:
            return
        if moment in ("copy", "adapter"):
            args[1].write(args[0].read(100))
            args[1].flush()
        elif moment in ("list", "event"):
            args[0].write_bytes(args[1][: len(args[1]) // 2])
        elif moment == "prune":
            next(args[0].path.glob("optimizer.pt")).unlink()
        os.kill(os.getpid(), signal.SIGKILL)

    _before(
        *{
            "backward": (torch.autograd, "backward", die),
            "local save": (torch, "save", die),
            "copy": (shutil, "copyfileobj", die, lambda _, to: "checkpoints" in to.name),
            "list": (checkpoints, "write_once", die),
            "prune": (checkpoints.Checkpoint, "remove", die),
            "event": (event_files, "write_once", die, lambda path, text: b'"step"' in text),
            "adapter": (shutil, "copyfileobj", die, lambda _, to: "/adapter/" in to.name),
        }[moment]
    )


def pause_before_step(step, until):
    """Hold the worker in that step until the file `until` exists."""
    from ftmagic.runs.worker.training import Progress

    def wait(call, progress, args, state, *others):
        Path(f"{until}.reached").touch()
        progress._job.events.flush()
        while not Path(until).exists():
            time.sleep(0.02)

    _before(Progress, "on_step_end", wait, lambda _, args, state, *rest: state.global_step == step)


def fill_the_disk(from_step):
    def refuse(call, *args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def is_late(_, to):
        return "checkpoints" in to.name and int(Path(to.name).parent.name) >= from_step

    _before(shutil, "copyfileobj", refuse, is_late)


def hang_in_a_download():
    from huggingface_hub import file_download

    def hang(call, url, file, *others):
        file.write(b"half")
        file.flush()
        time.sleep(600)

    _before(file_download, "http_get", hang, lambda url, *others: "safetensors" in url)


def limit_file_size(most_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))


def lose_access(root, once, number):
    """As soon as the file `once` exists, nothing under `root` can be opened, listed or made."""

    def audit(event, args):
        touches = event in ("open", "os.mkdir", "os.scandir", "os.listdir", "os.remove")
        if touches and str(args[0]).startswith(str(root)) and Path(once).exists():
            raise OSError(number, os.strerror(number), str(args[0]))

    sys.addaudithook(audit)


def be_a_volume(root):
    """From here on, this process cannot append, seek, truncate, link or rename under `root`."""

    def audit(event, args):
        if event == "open" and isinstance(args[0], str | Path) and args[2] & os.O_ACCMODE:
            paths = [args[0]] if not args[2] & os.O_EXCL or args[2] & os.O_RDWR else []
        elif event in ("os.rename", "os.link", "os.symlink", "os.truncate", "os.chmod"):
            paths = args[:2]
        else:
            return
        if any(str(path).startswith(str(root)) for path in paths):
            raise OSError(errno.ENOTSUP, "Operation not supported", str(paths[0]))

    sys.addaudithook(audit)
