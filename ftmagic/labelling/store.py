"""A teacher's replies, kept beside the runs so that each is paid for once.

A reply is written to a file of its own as it arrives, since mounts cannot append. The files are
joined into one afterwards. They hold a digest of each prompt, and not its text.
"""

import hashlib
import json
import uuid
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from ftmagic.messages import Record
from ftmagic.records.files import remove_file, write_once

STORES = ".teachers"
"""The folder in `output` that holds the stores. No run can have this name."""


class Reply(Record):
    """All that a teacher has said to one prompt."""

    key: str
    text: str = ""
    failure: str | None = None
    """Why the last reply is of no use, where that does not follow from its text."""
    attempts: int = 0
    """The replies that were given, fitting or not."""
    calls: int = 0
    tokens: int = 0
    seconds: float = 0


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class ReplyStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._replies = folder, dict[str, Reply]()
        self._files = list(folder.glob("*.jsonl"))
        for path in self._files:
            with suppress(FileNotFoundError):  # another kernel has just joined it into its own
                self._read(path)

    def get(self, key: str) -> Reply:
        return self._replies.get(key) or Reply(key=key)

    def put(self, *replies: Reply) -> None:
        self._files.append(self._write(replies))
        self._replies |= {each.key: each for each in replies}

    def join_files(self) -> None:
        if len(files := list(self._files)) > 1:
            joined = self._write(tuple(self._replies.values()))
            for path in files:
                remove_file(path)
            self._files = [joined, *self._files[len(files) :]]

    def _read(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            with suppress(ValidationError):  # a kill has cut the line, and it is asked again
                reply = Reply.model_validate_json(line)
                if reply.calls >= self.get(reply.key).calls:
                    self._replies[reply.key] = reply

    def _write(self, replies: tuple[Reply, ...]) -> Path:
        lines = "".join(f"{each.model_dump_json()}\n" for each in replies)
        path = self.folder / f"{uuid.uuid4().hex}.jsonl"
        write_once(path, lines.encode(), durably=len(replies) > 1)
        return path
