"""Expressions, as far as they can be known without running anything."""

import ast
from typing import Any

from ftmagic.importers.python import arithmetic, parsers
from ftmagic.importers.python.cells import Cell
from ftmagic.importers.python.values import (
    UNKNOWN,
    Call,
    Function,
    Part,
    Settings,
    Symbol,
)
from ftmagic.importers.source_keys import STARRED, Entry, is_plain

_MOST_STEPS = 200_000
_READING = ("get", "items", "keys", "values", "copy", "index", "count")


class TooLong(Exception):
    pass


class Expressions:
    def __init__(self) -> None:
        self.cell = Cell("", "", [])
        self.scopes: list[dict[str, Any]] = [{"__name__": "__main__"}]
        self.calls: list[Call] = []
        self.is_certain = True
        """Whether the script surely comes this way."""
        self._steps = 0

    def enter(self, function: Function, call: Call) -> Any:
        raise NotImplementedError

    def record(self, call: Call) -> Call:
        self.calls.append(call)
        return call

    def count_a_step(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooLong

    def value(self, node: ast.expr | None) -> Any:
        self.count_a_step()
        match node:
            case None:
                return None
            case ast.Constant(constant):
                return arithmetic.bounded(constant)
            case ast.Name(name):
                return next((s[name] for s in reversed(self.scopes) if name in s), Symbol(name))
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return list(map(self.value, items))
            case ast.Dict(keys, values):
                return self._map(keys, values)
            case ast.Lambda():
                return Function(node, self.cell, self.scopes)
            case ast.Attribute(owner, name):
                return _attribute(self.value(owner), name)
            case ast.Subscript(owner, key):
                return item(self.value(owner), self.value(key))
            case ast.Call():
                return self._call(node)
        return self._computed(node)

    def _computed(self, node: ast.expr) -> Any:
        match node:
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return arithmetic.operate(sign, self.value(left), self.value(right))
            case ast.UnaryOp(unary, operand):
                return arithmetic.operate(unary, self.value(operand))
            case ast.BoolOp(joint, [*others, last]):
                for each in map(self.value, others):
                    if not is_plain(each) or bool(each) == isinstance(joint, ast.Or):
                        return each if is_plain(each) else UNKNOWN
                return self.value(last)
            case ast.IfExp(test, when_true, when_false):
                holds = self.value(test)
                return (
                    self.value(when_true if holds else when_false) if is_plain(holds) else UNKNOWN
                )
            case ast.JoinedStr(parts):
                return arithmetic.apply(lambda *each: "".join(each), *map(self.value, parts))
            case ast.FormattedValue(inner, -1, None):
                return arithmetic.apply(str, self.value(inner))
        return UNKNOWN

    def _map(self, keys: list[ast.expr | None], values: list[ast.expr]) -> Any:
        merged: dict[str, Any] = {}
        for key, value in zip(keys, map(self.value, values), strict=True):
            name = self.value(key)
            if not isinstance(name, str) and (key or not isinstance(value, dict)):
                return UNKNOWN
            merged |= {name: value} if key else value
        return merged

    def _entry(self, node: ast.expr) -> Entry:
        return Entry(self.value(node), self.cell.place(node), ast.unparse(node))

    def _call(self, node: ast.Call) -> Any:
        callee, keywords = self.value(node.func), {}
        arguments = list(map(self._entry, node.args))
        for keyword in node.keywords:
            entry = self._entry(keyword.value)
            if keyword.arg or not isinstance(entry.value, dict):
                keywords[keyword.arg or STARRED] = entry
            else:
                keywords |= {name: Entry(each, entry.place) for name, each in entry.value.items()}
        call = Call(callee, arguments, keywords, self.cell.place(node))
        given, named = [each.value for each in arguments], {k: e.value for k, e in keywords.items()}
        match callee:
            case Function():
                return self.enter(callee, call)
            case Settings(fields):
                return Settings(fields | dict(zip(fields, given, strict=False)) | named)
            case Symbol("dict") if not given:
                return named
            case Symbol(path) if path in arithmetic.FUNCTIONS and not named:
                return arithmetic.apply(arithmetic.FUNCTIONS[path], *given)
            case Part(str(text), name) if name in arithmetic.TEXT_METHODS and not named:
                return arithmetic.apply(getattr(text, name), *given)
            case Part(dict() | list() as held, str(name)):
                return self._method(held, name, given, named)
        return parsers.outcome(call, self.calls) or self.record(call)

    def _method(self, held: object, name: str, given: list[Any], named: dict[str, object]) -> Any:
        match held, name, given:
            case dict(), "get", [str(key), *default] if STARRED not in held:
                return held.get(key, default[0] if default else None)
            case dict(), "update", [] | [dict()]:
                changes = (given[0] if given else {}) | named
                held.update(changes if self.is_certain else dict.fromkeys(changes, UNKNOWN))
            case list(), "append", [one] if self.is_certain:
                held.append(one)
            case list(), _, _ if name not in _READING:
                held.append(UNKNOWN)
            case dict(), _, _ if name not in _READING:
                held[STARRED] = UNKNOWN
        return UNKNOWN


def item(owner: object, key: object) -> Any:
    if isinstance(owner, dict) and isinstance(key, str):
        return owner.get(key, UNKNOWN)
    if isinstance(owner, list) and isinstance(key, int):
        return owner[key] if -len(owner) <= key < len(owner) else UNKNOWN
    return Part(owner, key)


def _attribute(owner: object, name: str) -> Any:
    match owner:
        case Symbol(path):
            return Symbol(f"{path}.{name}"[-200:])
        case Settings(fields):
            return fields.get(name, UNKNOWN)
        case Call(keywords=keywords) if name in keywords:
            return keywords[name].value
    return Part(owner, name)
