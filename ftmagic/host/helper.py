"""A fresh interpreter that works for this one, so that its imports and crashes stay out of here.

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
from pathlib import Path
from typing import Any

from ftmagic.host import internals
from ftmagic.host.secrets import is_another_hub, scrubbed
from ftmagic.host.survey import detect_runtime, read_signals
from ftmagic.host.variables import single_process, without_launcher
from ftmagic.messages import DataError, FtmagicError

_OF_THE_HUB = ("HF_ENDPOINT", "HF_HUB_DISABLE_", "HF_HUB_OFFLINE")

_IDLE_SECONDS = 600


def child_environment(hub_endpoint: str | None, *, all_gpus: bool = False) -> dict[str, str]:
    """Launcher variables are hidden. Tokens, the Hub's address and `sys.path` are handed on."""
    environ = (without_launcher if all_gpus else single_process)(os.environ)
    # What `%pip` and `sys.path.append` have added exists only in this process.
    environ["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    environ |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if hub_endpoint and is_another_hub(hub_endpoint):
        environ |= {"HF_ENDPOINT": hub_endpoint, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    if "HF_TOKEN" not in environ and detect_runtime(read_signals()).name == "colab":
        # Colab hands its secrets to the kernel alone.
        from huggingface_hub import get_token

        if threading.current_thread() is threading.main_thread():  # where Colab can be asked
            internals.forget_colab_secret()
        if token := get_token():
            environ["HF_TOKEN"] = token
    return environ


def hub_variables() -> dict[str, str]:
    """What tells another machine where models come from, and lets it fetch them."""
    from huggingface_hub import get_token

    environ = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_HUB)}
    return environ | ({"HF_TOKEN": token} if (token := get_token()) else {})


class HelperDied(Exception):
    """The helper process has ended. The message has the exit code and the last output."""


class Helper:
    def __init__(self, module: str, environ: dict[str, str], *, stays: bool = False) -> None:
        """The helper serves `module.replies`.

        The kernel's interrupts do not reach one that `stays`.
        """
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
