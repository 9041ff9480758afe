"""The few operations on known values that settings are computed with. None can grow large."""

import ast
import operator
import posixpath
from collections.abc import Callable
from typing import Any

from ftmagic.importers.python.values import UNKNOWN
from ftmagic.importers.source_keys import is_plain

_LONGEST, _LARGEST = 100_000, 10**18

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: lambda first, second: +first * +second,  # the signs refuse text and lists
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: lambda base, power: base**power if abs(power) <= 64 else UNKNOWN,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, bool, float, int, len, list, max, min, str)},
    "os.path.join": posixpath.join,
}
TEXT_METHODS = ("lower", "split", "startswith", "endswith", "strip")


def operate(sign: ast.AST, *operands: object) -> Any:
    return apply(_OPERATORS[type(sign)], *operands) if type(sign) in _OPERATORS else UNKNOWN


def apply(function: Callable[..., object], *operands: object) -> Any:
    if not all(map(is_plain, operands)):
        return UNKNOWN
    try:
        return bounded(function(*operands))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return UNKNOWN


def bounded(value: Any) -> Any:
    if isinstance(value, int | float):
        return value if abs(value) < _LARGEST else UNKNOWN
    return value if is_plain(value) and len(value or "") < _LONGEST else UNKNOWN
