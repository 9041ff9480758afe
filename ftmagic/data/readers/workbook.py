"""A workbook's file, opened for reading its sheets."""

import re
import tempfile
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import ParseError

from ftmagic.messages import DataError, size

MAX_UNPACKED_BYTES = 2**30
SAVE_AGAIN = "Open it in Excel, and save it as a workbook without a password, or as CSV."

_CHUNK_BYTES = 2**22
_EMPTY_CELL = re.compile(rb'<(?:x:)?c r="[^<>]*+(?:(?<=/)>|></(?:x:)?c>)')
_EMPTY_ROW = re.compile(rb'<(?:x:)?row r="[^<>]*+(?:(?<=/)>|>\s*</(?:x:)?row>)')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')


@dataclass(frozen=True)
class Workbook:
    values: Any
    formulas: Any
    merged: dict[str, list[str]]
    """Ranges such as `A2:A5`, by sheet."""


@contextmanager
def open_workbook(path: Path, name: str) -> Iterator[Workbook]:
    from openpyxl.reader.excel import ExcelReader

    try:
        with ExitStack() as stack:
            slim = stack.enter_context(tempfile.TemporaryFile())
            merged, books = _copy_without_empty_cells(path, name, slim), []
            with warnings.catch_warnings(action="ignore"):  # about styles that it does not know
                for results in (True, False):
                    reader = ExcelReader(slim, read_only=True, data_only=results)
                    reader.read()
                    books.append(stack.enter_context(closing(reader.wb)))
            sheets = reader.parser.find_sheets()
            yield Workbook(books[0], books[1], {s.name: merged[at.target] for s, at in sheets})
    except (zipfile.BadZipFile, KeyError, ParseError, ValueError):
        raise DataError(f"{name} is not a workbook that can be read.", SAVE_AGAIN) from None


def _copy_without_empty_cells(path: Path, name: str, to: IO[bytes]) -> dict[str, list[str]]:
    """openpyxl takes minutes over cells that have only a format, and streams no merged ranges.

    python-calamine is quick, but gives no number formats. Returns the ranges, by part.
    """
    merged = defaultdict[str, list[str]](list)
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(to, "w") as copy:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            cause = f"{name} unpacks to more than {size(MAX_UNPACKED_BYTES)}."
            raise DataError(cause, "Save the sheet as CSV.")
        for part in dict.fromkeys(archive.namelist()):
            with archive.open(part) as source, copy.open(part, "w") as sink:
                for chunk in _whole_rows(source):
                    is_sheet = "/worksheets/" in part
                    kept = _EMPTY_ROW.sub(b"", _EMPTY_CELL.sub(b"", chunk)) if is_sheet else chunk
                    merged[part] += map(bytes.decode, _MERGED.findall(kept))
                    sink.write(kept)
    return merged


def _whole_rows(source: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while chunk := source.read(_CHUNK_BYTES):
        chunk = rest + chunk
        end = max(chunk.rfind(b"<row "), chunk.rfind(b"<x:row "))
        end = end if end > 0 else chunk.rfind(b"<") if b"<" in chunk[1:] else len(chunk)
        yield chunk[:end]
        rest = chunk[end:]
    yield rest
