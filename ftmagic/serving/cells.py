"""A table's columns by name, and a cell's value as text or as the structure that it holds."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal, Self
from uuid import UUID

import pyarrow as pa

MAX_DEPTH = 32
TOO_DEEP = (
    f"the row is nested deeper than the limit of {MAX_DEPTH} levels.",
    "Flatten it, or store the nested part as text.",
)

_NOT_TEXT = "Convert that column. If it holds images, name it as `image` in `columns`."

# Beside any other column, `text` may as well be the prompt of a labelled set.
_BOOKKEEPING = re.compile(
    r"(.*_)?id|idx|index|url|source|meta(data)?|title|date|timestamp|lang(uage)?|unnamed:.*|__.*"
)
_GAPS = re.compile(r"[\s_-]+")

_REPEATS_TOLD_APART = 100


ColumnType = Literal["string", "digits", "integer", "number", "boolean", "other"]
"""`digits` is text that spells a number, as in a CSV file."""


_DIGITS = re.compile(r"\s*[-+]?[\d.]+\s*")
# By numpy's letters for them.
_KINDS = {bool: "b", int: "i"}
_TYPES: dict[str, ColumnType] = {"b": "boolean", "i": "integer", "u": "integer", "f": "number"}


class BadRow(Exception):
    """A fault in one record. Whoever knows its place turns it into a `DataError`."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause, fix


class TypedNumber(float):
    """A JSON number that remembers its spelling, so that `1.50` arrives as typed."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class Shown(str):
    """A workbook's cell as its sheet shows it, with the value and the format that it has there."""

    value: object
    number_format: str

    def __new__(cls, text: str, value: object, number_format: str = "General") -> Self:
        cell = super().__new__(cls, text)
        cell.value, cell.number_format = value, number_format
        return cell


class Unreadable(Shown):
    """A cell that is an error only if its column is used. It is text, so that it fits a grid."""

    fix: str

    def __new__(cls, what: str, fix: str, value: object = None) -> Self:
        cell = super().__new__(cls, what, value)
        cell.fix = fix
        return cell


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, float) or type(value).__name__ in ("float16", "float32"):
        return value != value  # NaN, also as numpy's
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def common_type(so_far: ColumnType | None, cell: object) -> ColumnType | None:
    """The type of a column, given that of its earlier cells and one more."""
    if is_blank(cell):
        return so_far
    value = cell.value if isinstance(cell, Shown) else cell
    own: ColumnType
    if isinstance(value, str):
        own = "digits" if so_far != "string" and _DIGITS.fullmatch(value) else "string"
    else:
        kind = getattr(getattr(value, "dtype", None), "kind", None) or _KINDS.get(type(value))
        own = _TYPES.get("f" if isinstance(value, float) else str(kind), "other")
    if so_far in (None, own):
        return own
    both = {so_far, own}
    return (
        "number"
        if both == {"integer", "number"}
        else "string"
        if both == {"string", "digits"}
        else "other"
    )


def as_text(value: object, column: str) -> str:
    if isinstance(value, str):
        return str(value) if isinstance(value, Shown) else value
    if isinstance(value, TypedNumber):
        return value.spelling
    value = plain(value)
    if isinstance(value, list | dict):
        raise BadRow(
            f"`{column}` holds a {'list' if isinstance(value, list) else 'map'}, not text.",
            'Give each row its own record. From pandas, use `to_json(orient="records")`.',
        )
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value)


def plain(value: object, depth: int = 1) -> Any:
    """The value in JSON's types, from whatever pandas, numpy or Arrow made of it."""
    if isinstance(value, str):
        return str(value) if isinstance(value, Shown) else value
    if depth > MAX_DEPTH:
        raise BadRow(*TOO_DEEP)
    if getattr(getattr(value, "dtype", None), "char", None) in ("e", "f"):
        value = _in_its_own_digits(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_blank(value):
        return None
    if is_image_part(value) and depth > 2:  # within a turn, where it may hold bytes
        return value
    if isinstance(value, dict):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, datetime) and value.time() == time() and value.tzinfo is None:
        return str(value.date())
    if isinstance(value, date | time | timedelta | Decimal | UUID):
        return str(value)
    if not isinstance(value, str | int | float):
        raise BadRow(f"a cell holds {type(value).__name__}, not text.", _NOT_TEXT)
    return value


def is_image_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in ("image", "image_url", "input_image")


def _in_its_own_digits(narrow_floats: Any) -> Any:
    """numpy's float32 4.7 would become 4.699999809265137."""
    return narrow_floats.astype(str).astype(float)


def as_structure(value: object, column: str) -> Any:
    """A list or map, also where a flat file or an API keeps it as JSON text."""
    if not isinstance(value, str):
        return plain(value)
    if not value.strip():
        return None
    try:
        return plain(json.loads(value))
    except RecursionError:
        raise BadRow(*TOO_DEEP) from None
    except ValueError as error:
        raise BadRow(
            f"`{column}` is text that is not valid JSON ({error}).",
            "Write it with `json.dumps`, or keep the rows as JSONL.",
        ) from None


def without_nulls(value: object) -> Any:
    """Arrow gives every struct every key, so a tool's schema gains nulls that it never had."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(folded(name)))


def folded(name: str) -> str:
    return _GAPS.sub("_", name.strip().casefold())


def clashing(names: Sequence[str], used: Iterable[str], named: Collection[str]) -> list[str]:
    """Columns that could each be the one that is `used`. Those in `named` were asked for."""
    for column in used:
        twins = [name for name in names if folded(name) == folded(column)]
        named_exactly = column in named and len({t.strip() for t in twins}) == len(twins)
        if len(twins) > 1 and not named_exactly:
            return twins
    return []


def column_named(names: Sequence[str], wanted: str) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if folded(name) == folded(wanted)), None)


def unique_names(cells: Iterable[str]) -> list[str]:
    """Each name once. A repeat gains a space, so that the two still count as one name twice."""
    names, seen = [], Counter[str]()
    for position, cell in enumerate(cells, 1):
        name = cell.strip() or f"Unnamed: {position}"
        names.append(name + " " * min(seen[name], _REPEATS_TOLD_APART))
        seen[name] += 1
    return names


def shortest(value: Any, kind: pa.DataType) -> Any:
    """A float32's 4.7 is 4.699999809265137 once it is a Python float."""
    if isinstance(value, float) and kind in (pa.float16(), pa.float32()):
        return float(str(kind.to_pandas_dtype()(value)))
    if isinstance(value, dict) and pa.types.is_map(kind):
        return {key: shortest(item, kind.item_type) for key, item in value.items()}
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: shortest(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [shortest(item, kind.value_type) for item in value]
    return value


def pandas_records(frame: Any) -> Iterator[dict[str, object]]:
    names = unique_names(map(str, frame.columns))
    for values in zip(*(_pandas_cells(column) for _, column in frame.items()), strict=True):
        yield dict(zip(names, values, strict=True))


def _pandas_cells(column: Any) -> Any:
    if (kind := getattr(column.dtype, "pyarrow_dtype", None)) is not None:
        return (shortest(cell, kind) for cell in column)
    if column.dtype.kind != "f" or not hasattr(column.dtype, "itemsize"):
        return column
    numbers = column.to_numpy(f"f{column.dtype.itemsize}", na_value=math.nan)
    known = numbers[numbers == numbers]
    # In numpy's types, one missing value makes floats of a column of whole numbers.
    has_gaps = str(column.dtype) == "float64" and len(known) < len(numbers)
    if has_gaps and (abs(known) < 2**53).all() and (known % 1 == 0).all():
        return (None if math.isnan(number) else int(number) for number in numbers)
    return numbers
