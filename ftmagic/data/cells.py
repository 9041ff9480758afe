"""A cell's value as text, or as the structure that it holds."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Self
from uuid import UUID

from ftmagic.data.table import MAX_DEPTH, TOO_DEEP, BadRow

_NOT_TEXT = "Convert that column. If it holds images, name it as `image` in `columns`."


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
