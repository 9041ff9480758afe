"""Text files: their bytes as lines, and plain text or JSON values as records."""

import codecs
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer

from ftmagic.data.table import (
    DOCUMENT,
    MAX_ROW_CHARACTERS,
    NAME_THE_ENCODING,
    TOO_LONG,
    Records,
    Table,
    UsedColumns,
)
from ftmagic.messages import DataError
from ftmagic.serving.cells import TOO_DEEP, TypedNumber, unique_names

_SAMPLE_BYTES = 2**20
# What Excel and Notepad write. Among every encoding there is, short files are often misjudged.
_ENCODINGS = [
    "utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "cp950",
]  # fmt: skip

_CHUNK = 2**18
_GAP = re.compile(r"[\s,\ufeff]*")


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


def _keeping_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Left alone, the last of two values under one key would win."""
    if len(record := dict(pairs)) == len(pairs):
        return record
    return dict(zip(unique_names(key for key, _ in pairs), (v for _, v in pairs), strict=True))


_DECODER = json.JSONDecoder(parse_float=TypedNumber, object_pairs_hook=_keeping_repeats)


def read_json(path: Path, table: Table) -> Records:
    with open_text(path, table) as file:
        for index, (line, value) in enumerate(_values(file, table)):
            if not isinstance(value, dict):
                raise table.refuse(
                    line,
                    f"this is a JSON {'array' if isinstance(value, list) else 'value'}, "
                    "not an object.",
                    'Write each row as an object, such as {"messages": [...]} or {"text": "..."}.',
                )
            if index == 0 and (wrapped := _wrapped_rows(value, table.used_columns)):
                table.unit = "item"
                yield from enumerate(wrapped, 1)
            else:
                yield line, value


def _wrapped_rows(value: dict[str, object], fits: UsedColumns) -> list[dict[str, Any]] | None:
    """The rows of a document such as `{"version": 1, "data": [...]}`."""
    if fits(list(value)):
        return None
    lists = [
        items
        for items in value.values()
        if isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
    ]
    return lists[0] if len(lists) == 1 and fits(list(lists[0][0])) else None


def _values(file: TextIO, table: Table) -> Iterator[tuple[int, Any]]:
    """Each top-level value, or each item of a top-level array, with the line it starts on."""
    buffer, position, line = "", 0, 1
    in_array = at_end = False
    while True:
        gap = _GAP.match(buffer, position)
        assert gap
        line += buffer.count("\n", position, gap.end())
        position = gap.end()
        # With a whole row's worth in hand, a failure to decode is the row's own.
        if not at_end and len(buffer) - position <= MAX_ROW_CHARACTERS:
            more = file.read(MAX_ROW_CHARACTERS + _CHUNK)
            buffer, position, at_end = buffer[position:] + more, 0, not more
            continue
        if position == len(buffer):
            if in_array:
                fix = "It was cut short: export it again, or end it with `]`."
                raise table.refuse(line, "the file ends inside its array.", fix)
            return
        if buffer[position] == ("]" if in_array else "["):
            in_array, position = not in_array, position + 1
            continue
        value, end = _decode(buffer, position, line, table)
        yield line, value
        line += buffer.count("\n", position, end)
        position = end


def _decode(buffer: str, position: int, line: int, table: Table) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(buffer, position)
    except RecursionError:
        raise table.refuse(line, *TOO_DEEP) from None
    except json.JSONDecodeError as error:
        stopped = len(buffer) if error.msg.startswith("Unterminated string") else error.pos
        if stopped - position >= MAX_ROW_CHARACTERS:
            raise table.refuse(line, *TOO_LONG) from None
        error_line = line + buffer.count("\n", position, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise table.refuse(
            line,
            f"this row is not valid JSON ({problem}, at line {error_line}, column {error.colno}).",
            "JSON takes double quotes, no comments, and `\\n` for a line break inside text.",
        ) from None
    except ValueError:
        raise table.refuse(line, "a number has too many digits.", "Put it in quotes.") from None
    if end - position > MAX_ROW_CHARACTERS:
        raise table.refuse(line, *TOO_LONG)
    return value, end
