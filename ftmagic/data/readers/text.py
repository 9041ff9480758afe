"""Text files: turning their bytes into lines, and plain text into rows."""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from ftmagic.data.table import (
    DOCUMENT,
    MAX_ROW_CHARACTERS,
    NAME_THE_ENCODING,
    TOO_LONG,
    Records,
    Table,
)
from ftmagic.messages import DataError

_SAMPLE_BYTES = 2**20
# What Excel and Notepad write. Among every encoding there is, short files are often misjudged.
_ENCODINGS = [
    "utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950",
]  # fmt: skip


@contextmanager
def open_text(path: Path, table: Table) -> Iterator[TextIO]:
    """The file as text, with `\\n` line ends and no byte-order mark."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            encoding = table.options.encoding or _judge_encoding(file.read(_SAMPLE_BYTES), table)
            name = codecs.lookup(encoding).name
            table.encoding = None if name.startswith("utf-8") else name
            file.seek(0)
            # A stray byte becomes a lone surrogate, which the snapshot refuses by its line.
            yield io.TextIOWrapper(file, table.encoding or "utf-8-sig", "surrogateescape")
    except UnicodeError:
        raise DataError(f"{table.name} is not {table.encoding} text.", NAME_THE_ENCODING) from None
    except (EOFError, zlib.error):
        raise DataError(f"{table.name} is cut short or damaged.", "Copy it again.") from None


def bounded_lines(file: TextIO, table: Table) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise table.refuse(number, *TOO_LONG)
        yield line


def read_lines(path: Path, table: Table) -> Records:
    """A row of plain text for each line."""
    with open_text(path, table) as file:
        for number, line in enumerate(bounded_lines(file, table), 1):
            yield number, {"text": line.removesuffix("\n")}


def read_document(path: Path, table: Table) -> Records:
    """The whole file as one row of plain text."""
    table.unit = DOCUMENT
    with open_text(path, table) as file:
        if len(text := file.read(MAX_ROW_CHARACTERS + 1)) > MAX_ROW_CHARACTERS:
            raise table.refuse(1, TOO_LONG[0], "Split the document into several files.")
        yield 1, {"text": text}


def _judge_encoding(sample: bytes, table: Table) -> str:
    if len(sample) == _SAMPLE_BYTES:
        sample = sample.rpartition(b"\n")[0]  # so as not to end in the middle of a character
    readings = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not readings:
        raise DataError(f"{table.name} is not text in a known encoding.", NAME_THE_ENCODING)
    # Its own first choice can be a code page for valid UTF-8, and cp1250 for French.
    return min(
        readings,
        key=lambda r: (r.encoding != "utf_8", r.chaos, "cp1252" not in r.could_be_from_charset),
    ).encoding
