"""Kernels and workers that start at once, because importing the stack takes most of a tiny run.

`python -m MODULE` is served by a fork of a process that has paid for the imports. What the caller
starts is a stand-in, which passes on its streams and signals, and lives exactly as long.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress

from tests.support.forks import SERVER

_STAND_IN = """#!{python} -IS
import json, os, signal, socket, sys
if "-m" not in sys.argv[1:3]:
    os.execv({python!r}, [{python!r}, *sys.argv[1:]])
link = socket.socket(socket.AF_UNIX)
link.connect({address!r})
socket.send_fds(link, [b"."], [0, 1, 2])
link.sendall(json.dumps([sys.argv, dict(os.environ), os.getcwd()]).encode() + b"\\n")
replies = link.makefile()
pid = int(replies.readline())
for kind in (signal.SIGINT, signal.SIGTERM):
    signal.signal(kind, lambda kind, frame: os.kill(pid, kind))
sys.exit(int(replies.readline() or 1))
"""


class WarmPython:
    def __init__(self, folder):
        self._folder, self.path, self._started = folder, folder / "python", []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address := str(folder / "socket"))
        self._listener.listen()
        self.path.write_text(_STAND_IN.format(python=sys.executable, address=address))
        self.path.chmod(0o755)
        threading.Thread(target=self._serve, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for process in self._started:
            process.kill()
            process.join()

    def for_kernels(self):
        """The kernel `python3` is warm from here on, and so are its workers."""
        self._install_kernel(str(self.path))

    def for_workers(self):
        """The kernel `python3` starts as a user's does, without torch. Its workers are warm."""
        setting = f"__import__('sys').executable = {str(self.path)!r}"
        self._install_kernel(sys.executable, f"--IPKernelApp.exec_lines={setting}")

    def _install_kernel(self, python, *options):
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}", *options]
        spec = self._folder / "kernels" / "python3" / "kernel.json"
        spec.parent.mkdir(parents=True, exist_ok=True)
        spec.write_text(
            json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
        )
        os.environ.update(JUPYTER_PATH=str(self._folder))

    def _serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as link:
                    (process := SERVER.Process(target=_run, args=(link,))).start()
                self._started.append(process)


def _run(link):
    gc.freeze()
    os.setsid()  # a kernel that shuts down kills its group
    for number, stream in enumerate(socket.recv_fds(link, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    argv, environ, directory = json.loads(link.makefile().readline())
    os.environ.clear()
    os.environ.update(environ)
    os.chdir(directory)
    sys.stdin, sys.executable, sys.argv = os.fdopen(0), argv[0], argv[argv.index("-m") + 1 :]

    def die_with_the_stand_in():
        with suppress(OSError):
            link.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_the_stand_in, daemon=True).start()
    link.sendall(b"%d\n" % os.getpid())
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    link.sendall(b"%d\n" % status)
