"""A script's expressions and its command line's defaults, as far as they can be known."""

import ast
from typing import Any

from ftmagic.importers.python.values import (
    FUNCTIONS,
    TEXT_METHODS,
    UNKNOWN,
    Call,
    Cell,
    Function,
    Part,
    Settings,
    Symbol,
    apply,
    bounded,
    is_call,
    name_of,
    operate,
)
from ftmagic.importers.source_keys import STARRED, Entry, is_plain

_MOST_STEPS = 200_000
_READING = ("get", "items", "keys", "values", "copy", "index", "count")


def outcome(call: Call, earlier: list[Call]) -> Any:
    """None for a call that parses nothing."""
    if call.name == "SimpleNamespace":
        return Settings({name: each.value for name, each in call.keywords.items()})
    if call.name == "parse_args_into_dataclasses" and is_call(call.owner, "HfArgumentParser"):
        kinds = call.owner.value("dataclass_types")
        return [
            Settings(dict(each.fields), is_parsed=True) if isinstance(each, Settings) else UNKNOWN
            for each in (kinds if isinstance(kinds, list) else [kinds])
        ]
    if call.name in ("parse_args", "parse_known_args") and is_call(call.owner, "ArgumentParser"):
        added = (each for each in earlier if each.name == "add_argument")
        parsed = Settings(dict(map(_option, added)), is_parsed=True)
        return parsed if call.name == "parse_args" else [parsed, []]
    return None


def field_default(value: Any) -> Any:
    """The default of what a class's body assigns."""
    if not is_call(value, "field"):
        return value
    return value.value("default") if "default" in value.keywords else UNKNOWN


def _option(added: Call) -> tuple[str, Any]:
    flags = [str(each.value) for each in added.arguments] or [""]
    flag = next((each for each in flags if each.startswith("--")), flags[0])
    named = {name: each.value for name, each in added.keywords.items()}
    name = str(named.get("dest") or flag.lstrip("-").replace("-", "_"))
    if "default" in named:
        is_converted = isinstance(named["default"], str) and name_of(named.get("type")) != "str"
        return name, UNKNOWN if is_converted and "type" in named else named["default"]
    if named.get("action") in ("store_true", "store_false"):
        return name, named["action"] == "store_false"
    return name, UNKNOWN if named.get("required") or not flag.startswith("-") else None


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
                return bounded(constant)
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
                return operate(sign, self.value(left), self.value(right))
            case ast.UnaryOp(unary, operand):
                return operate(unary, self.value(operand))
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
                return apply(lambda *each: "".join(each), *map(self.value, parts))
            case ast.FormattedValue(inner, -1, None):
                return apply(str, self.value(inner))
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
            case Symbol(path) if path in FUNCTIONS and not named:
                return apply(FUNCTIONS[path], *given)
            case Part(str(text), name) if name in TEXT_METHODS and not named:
                return apply(getattr(text, name), *given)
            case Part(dict() | list() as held, str(name)):
                return self._method(held, name, given, named)
        return outcome(call, self.calls) or self.record(call)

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
