"""Calling a generator in a fresh process, so that its imports and crashes stay out of the kernel.

A request is one line of JSON, and so is each item of the reply, and its end or its failure.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from ftmagic.host.secrets import scrubbed
from ftmagic.messages import DataError, FtmagicError

_IDLE_SECONDS = 600


class HelperDied(Exception):
    """Its message has the exit code and the last output."""


class Helper:
    def __init__(self, module: str, environ: dict[str, str], *, stays: bool = False) -> None:
        """It serves `module.replies`. The kernel's interrupts do not reach one that `stays`."""
        self.environ, self._log = environ, tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module],
            env=environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=stays,
        )

    def ask(self, **request: object) -> Iterator[Any]:
        assert self.process.stdin
        assert self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        # A process that dies can leave half a line.
        for kind, content in (
            json.loads(each) for each in self.process.stdout if each[-1:] == b"\n"
        ):
            if kind == "end":
                return
            if kind != "item":
                error = DataError if kind == DataError.__name__ else FtmagicError
                raise error(
                    scrubbed(content["message"], self.environ), content["fix"], id=content["id"]
                )
            yield content
        code = self.process.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        output = scrubbed(self._log.read().decode(errors="replace"), self.environ)
        raise HelperDied(f"The process died with code {code}.\n{output}")

    def close(self) -> None:
        self.process.kill()
        with self._log, suppress(OSError):
            self.process.communicate()


def _serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print, also from native code
    while True:
        (idle := threading.Timer(_IDLE_SECONDS, os._exit, [0])).start()
        if not (line := sys.stdin.readline()):
            os._exit(0)  # a broken CUDA can hang as it is torn down
        idle.cancel()
        try:
            for item in import_module(module).replies(**json.loads(line)):
                print(json.dumps(["item", item]), file=replies)
            last: list[object] = ["end", None]
        except FtmagicError as error:
            last = [type(error).__name__, error.findings[0].model_dump()]
        print(json.dumps(last), file=replies, flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
