"""Asking the previewer for tokens, so that the kernel needs no tokenizer."""

import json
import subprocess
import sys
import threading
from contextlib import suppress

from ftmagic.data.rows import SourceRows
from ftmagic.host.subprocesses import child_environment
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Preview
from ftmagic.records.model_files import model_folder
from ftmagic.runs.continuing import resolve_parent

TOKEN_KEYS = {"method", "model", "revision", "system", "template_options", "train_on", "max_length"}
"""Beside the rows, these are all that decides the tokens."""


class Previewer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._environ: dict[str, str] = {}

    def previews(self, recipe: Recipe) -> list[Preview]:
        """Of all of the recipe's rows, so give it few."""
        recipe, _ = resolve_parent(recipe)
        request = recipe.model_dump(mode="json", include=TOKEN_KEYS)
        request["model"] = model_folder(recipe.model) or recipe.model
        request["data"] = [row for _, row in SourceRows(recipe.data[0], recipe)]
        with self._lock:
            line = self._ask(json.dumps(request).encode() + b"\n")
        if not line:
            raise FtmagicError("These rows could not be tokenized.", "Plan says why.")
        reply = json.loads(line)
        if failure := reply.get("failure"):
            raise FtmagicError(failure["message"], failure["fix"], id=failure["id"])
        return [Preview(**each) for each in reply["previews"]]

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(OSError):
                process.communicate()

    def _ask(self, request: bytes) -> bytes:
        environ = child_environment(None)
        if not self._process or self._process.poll() is not None or environ != self._environ:
            self.close()
            self._environ = environ
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ftmagic.runs.previewer"],
                env=environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of the way of the kernel's interrupts
            )
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(request)
            self._process.stdin.flush()
        return self._process.stdout.readline()


PREVIEWER = Previewer()
