"""JSON Lines, a JSON array, or objects one after another: one streaming reader for all."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ftmagic.data.readers.text import open_text
from ftmagic.data.table import MAX_ROW_CHARACTERS, TOO_LONG, Records, Table, UsedColumns
from ftmagic.serving.cells import TOO_DEEP, TypedNumber, unique_names

_CHUNK = 2**18
_GAP = re.compile(r"[\s,\ufeff]*")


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
