"""Text files: turning their bytes into lines, and plain text into rows."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from ftmagic.data.table import MAX_ROW_CHARACTERS, TOO_LONG, Records, Table
from ftmagic.records.errors import DataError

_SAMPLE_BYTES = 2**20
# What Excel and Notepad write. Among every encoding there is, short files are often misjudged.
_ENCODINGS = [
    "utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256",
    "cp932", "gb18030", "cp949", "cp950", "mac_roman",
]  # fmt: skip
_NAME_THE_ENCODING = (
    "Save it as UTF-8, or name its encoding: `data: {source: FILE, encoding: cp1252}`."
)


@contextmanager
def open_text(path: Path, encoding: str | None, table: Table) -> Iterator[TextIO]:
    """The file as text with `\\n` line ends and no byte-order mark."""
    name = codecs.lookup(encoding or _judge_encoding(path, table)).name
    table.encoding = None if name.startswith("utf-8") else name
    try:
        with path.open(encoding="utf-8-sig" if name == "utf-8" else name) as file:
            yield file
    except UnicodeError:
        with path.open(encoding=name.replace("utf-16", "utf-16-le"), errors="replace") as file:
            line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise table.refuse(line, f"this is not {name} text.", _NAME_THE_ENCODING) from None


def bounded_lines(file: TextIO, table: Table) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise table.refuse(number, *TOO_LONG)
        yield line


def read_lines(path: Path, encoding: str | None, table: Table) -> Records:
    """A row of plain text for each line."""
    with open_text(path, encoding, table) as file:
        for number, line in enumerate(bounded_lines(file, table), 1):
            yield number, {"text": line.removesuffix("\n")}


def _judge_encoding(path: Path, table: Table) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:
        sample = sample.rpartition(b"\n")[0]  # not in the middle of a character
    match = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise DataError(f"{table.name} does not look like text.", _NAME_THE_ENCODING)
    return match.encoding
