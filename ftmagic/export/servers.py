"""Other programs that convert or serve a model: running one, and asking it over HTTP."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil
import requests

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
        """`body` is sent as JSON, or is a file to upload."""
        try:
            with requests.Session() as session, ExitStack() as stack:
                session.trust_env = False  # a proxy for the internet knows nothing of this machine
                reply = session.request(
                    method or ("GET" if body is None else "POST"),
                    self.url + path,
                    data=stack.enter_context(body.open("rb")) if isinstance(body, Path) else None,
                    json=None if isinstance(body, Path) else body,
                    timeout=_REPLY_SECONDS,
                )
            if reply.ok:
                return reply.json() if reply.content.strip() else None
        except requests.RequestException as error:
            message = f"{self.name} does not answer at `{self.url}`: {type(error).__name__}."
            raise Refused(message, "Check that it is running there.") from None
        message = f"{self.name} refused `{path}`: {scrubbed(reply.text)[:400]}"
        refusal = Refused(message, "Export `merged` instead.")
        refusal.status = reply.status_code
        raise refusal


@contextmanager
def started(
    name: str,
    command: Callable[[int], tuple[Sequence[object], Mapping[str, str]]],
    health: str,
) -> Iterator[Server]:
    """Start a server on a free port of the loopback.

    For that port, `command` gives the words and variables.
    """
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
