"""Other programs that convert or serve a model: running one, and asking it over HTTP."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

import psutil

from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError

_START_SECONDS, _REPLY_SECONDS = 900, 3600


class Refused(FtmagicError):
    """`status` is 0 where nothing answered."""

    status = 0


@dataclass(frozen=True)
class Server:
    name: str
    url: str

    def ask(
        self, path: str, body: Mapping[str, object] | Path | None = None, method: str | None = None
    ) -> Any:
        request = urllib.request.Request(self.url + path, method=method)
        if isinstance(body, Path):
            request.data = body.open("rb")
            request.add_header("Content-Length", str(body.stat().st_size))
        elif body is not None:
            request.data = json.dumps(body).encode()
            request.add_header("Content-Type", "application/json")
        # A proxy that is set for the internet knows nothing of this machine's servers.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request, timeout=_REPLY_SECONDS) as reply:
                return json.loads(reply.read().strip() or "null")
        except urllib.error.HTTPError as error:
            said = scrubbed(error.read().decode(errors="replace"))[:400]
            refusal = Refused(f"{self.name} refused `{path}`: {said}", "Export `merged` instead.")
            refusal.status = error.code
            raise refusal from None
        except (OSError, ValueError, HTTPException) as error:
            message = f"{self.name} does not answer at `{self.url}`: {error}."
            raise Refused(message, "Check that it is running there.") from None
        finally:
            getattr(request.data, "close", bool)()


@contextmanager
def started(
    name: str,
    command: Callable[[int], tuple[Sequence[object], Mapping[str, str]]],
    health: str,
) -> Iterator[Server]:
    """On a free port of the loopback. For that port, `command` gives the words and variables."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    server, deadline = Server(name, f"http://127.0.0.1:{port}"), time.monotonic() + _START_SECONDS
    with _running(*command(port)) as (process, log):
        while not _answers(server, health):
            if process.poll() is not None or time.monotonic() > deadline:
                raise _failure(name, log)
            time.sleep(0.1)
        yield server


def run_to_its_end(name: str, *words: object) -> None:
    with _running(words, {}) as (process, log):
        if process.wait():
            raise _failure(name, log)


@contextmanager
def _running(
    words: Sequence[object], variables: Mapping[str, str]
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            list(map(str, words)),
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        ) as process,
    ):
        try:
            yield process, log
        finally:
            with suppress(psutil.Error):
                children = (
                    psutil.Process(process.pid).children(True) if process.poll() is None else []
                )
                for each in children:
                    with suppress(psutil.Error):
                        each.kill()
            process.kill()


def _answers(server: Server, path: str) -> bool:
    try:
        server.ask(path)
    except Refused:
        return False
    return True


def _failure(name: str, log: IO[bytes]) -> FtmagicError:
    log.seek(0)
    said = scrubbed(log.read().decode(errors="replace")).strip()
    last = " ".join(" ".join(said.splitlines()[-3:]).split())[-500:].rstrip(".")
    cure = "A newer version of it may know this model. `merged` needs no other program."
    return Refused(f"{name} failed: {last}.", cure, evidence=said[-3000:])
