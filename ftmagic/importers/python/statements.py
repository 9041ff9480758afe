"""A walk through a script's statements, in the order in which it would run them."""

import ast
from collections.abc import Sequence
from typing import Any

from ftmagic.importers.python import expressions
from ftmagic.importers.python.expressions import Expressions, item
from ftmagic.importers.python.values import (
    UNKNOWN,
    Call,
    Cell,
    Function,
    Settings,
    Step,
    Symbol,
    operate,
)
from ftmagic.importers.source_keys import STARRED, Entry, is_plain

_DEEPEST_CALL = 5


class _Returned(Exception):
    pass


class Walk(Expressions):
    def __init__(self, cells: Sequence[Cell]) -> None:
        super().__init__()
        self.modules: set[str] = set()
        self._steps_taken: list[Step] = []
        self._depth = 0
        for self.cell in cells:
            self._block(self.cell.statements)

    def record(self, call: Call) -> Call:
        if call.name.endswith("Trainer"):
            call.before = list(self._steps_taken)
        return super().record(call)

    def enter(self, function: Function, call: Call) -> Any:
        node = function.node
        if self._depth == _DEEPEST_CALL:
            return UNKNOWN
        outside = self.cell, self.scopes, len(self._steps_taken)
        self.cell, self.scopes, self._depth = function.cell, function.scopes, self._depth + 1
        try:
            given = self._parameters(node.args, call)
            self.scopes = [*self.scopes, {}]
            for name, entry in given.items():
                self.scopes[-1][name] = entry.value
                if entry.code and entry.code != name:
                    self._steps_taken.append(_assignment(name, entry))
            if isinstance(node, ast.Lambda):
                return self.value(node.body)
            self._block(node.body)
        except _Returned as returned:
            return returned.args[0]
        finally:
            self.cell, self.scopes, self._depth = *outside[:2], self._depth - 1
            del self._steps_taken[outside[2] :]
        return None

    def _parameters(self, declared: ast.arguments, call: Call) -> dict[str, Entry]:
        positional = [each.arg for each in (*declared.posonlyargs, *declared.args)]
        by_name = [each.arg for each in declared.kwonlyargs]
        defaults = [
            *zip(reversed(positional), reversed(declared.defaults), strict=False),
            *zip(by_name, declared.kw_defaults, strict=True),
        ]
        rest = [each.arg for each in (declared.vararg, declared.kwarg) if each]
        given = dict.fromkeys([*positional, *by_name, *rest], Entry(UNKNOWN))
        if STARRED not in call.keywords:
            given |= {name: self._entry(default) for name, default in defaults if default}
        passed = call.entries(*positional)
        if declared.kwarg:
            others = {name: each.value for name, each in passed.items() if name not in given}
            given[declared.kwarg.arg] = Entry(others)
        return given | {name: each for name, each in passed.items() if name in given}

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            self.count_a_step()
            if isinstance(node, ast.If) and is_plain(holds := self.value(node.test)):
                self._block(node.body if holds else node.orelse)
                continue
            start = len(self._steps_taken)
            value = self._statement(node)
            self._steps_taken[start:] = [Step(node, self.cell, value)]  # as a whole

    def _statement(self, node: ast.stmt) -> Any:
        match node:
            case ast.Assign(targets, expression):
                value = self.value(expression)
                for target in targets:
                    self._assign(target, value)
                return value
            case ast.AnnAssign(target, _, default):
                self._assign(target, self.value(default) if default else UNKNOWN)
            case ast.AugAssign(target, sign, operand):
                changed = operate(sign, self.value(target), self.value(operand))
                self._assign(target, changed)
            case ast.Expr(expression):
                self.value(expression)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.scopes[-1][node.name] = Function(node, self.cell, self.scopes)
            case ast.ClassDef():
                self._class(node)
            case ast.Return(result) if self._depth:
                returned = self.value(result)
                raise _Returned(returned if self.is_certain else UNKNOWN)
            case ast.If(_, body, otherwise):
                self._one_of(body, otherwise)
            case ast.For() | ast.While():
                if isinstance(node, ast.For):
                    self._assign(node.target, UNKNOWN)
                self._one_of(node.body, node.orelse)
            case ast.With(contexts, body):
                for each in filter(None, (context.optional_vars for context in contexts)):
                    self._assign(each, UNKNOWN)
                self._block(body)
            case ast.Try(body, _, otherwise, last):
                self._block([*body, *otherwise, *last])
            case ast.Match(_, cases):
                self._one_of(*(each.body for each in cases))
        return None

    def _assign(self, target: ast.expr, value: object) -> None:
        match target:
            case ast.Name(name):
                self.scopes[-1][name] = value
            case ast.Tuple(parts) | ast.List(parts):
                for index, part in enumerate(parts):
                    self._assign(part, item(value, index))
            case ast.Subscript(owner, key):
                self._change(self.value(owner), self.value(key), value, target)
            case ast.Attribute(owner, name):
                self._change(self.value(owner), name, value, target)

    def _change(self, held: object, key: object, value: object, target: ast.expr) -> None:
        value = value if self.is_certain and isinstance(key, str) else UNKNOWN
        key = key if isinstance(key, str) else STARRED
        if isinstance(held, list):
            held.append(UNKNOWN)
        elif isinstance(held, dict | Settings):
            (held if isinstance(held, dict) else held.fields)[key] = value
        elif isinstance(held, Call) and held.name.endswith(("Config", "Arguments")):
            held.keywords[key] = Entry(value, self.cell.place(target))

    def _one_of(self, *blocks: Sequence[ast.stmt]) -> None:
        """A name on which they disagree is unknown afterwards."""
        scope, was_certain = self.scopes[-1], self.is_certain
        before, outcomes, self.is_certain = dict(scope), [], False
        try:
            for block in blocks:
                self._block(block)
                outcomes.append(dict(scope))
                scope.clear()
                scope.update(before)
        finally:
            self.is_certain = was_certain
        for name, value in (pair for outcome in outcomes for pair in outcome.items()):
            others = (each.get(name, value) for each in outcomes)
            agree = all(each is value or (is_plain(each) and each == value) for each in others)
            scope[name] = value if agree else UNKNOWN

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for each in node.names:
            path = f"{node.module}.{each.name}" if isinstance(node, ast.ImportFrom) else each.name
            self.modules.add(first := path.partition(".")[0])
            is_package = isinstance(node, ast.Import) and not each.asname
            name = first if is_package else each.asname or each.name
            self.scopes[-1][name] = Symbol(first if is_package else path)

    def _class(self, node: ast.ClassDef) -> None:
        bases, outside = list(map(self.value, node.bases)), self.scopes
        body: dict[str, Any] = {}
        self.scopes = [*outside, body]
        self._block(node.body)
        self.scopes = outside
        fields = {name: expressions.field_default(value) for name, value in body.items()}
        if bases and isinstance(bases[0], Symbol) and bases[0].path.endswith("Trainer"):
            outside[-1][node.name] = Symbol(f"{node.name}.{bases[0].path}")
            self.record(Call(Symbol("class"), [Entry(node.name)], {}, self.cell.place(node)))
        elif "__init__" in body or "__post_init__" in body:
            outside[-1][node.name] = UNKNOWN
        else:
            inherited = bases[0].fields if bases and isinstance(bases[0], Settings) else {}
            outside[-1][node.name] = Settings(inherited | fields)


def _assignment(name: str, entry: Entry) -> Step:
    value = ast.parse(f"({entry.code},)", mode="eval").body
    assert isinstance(value, ast.Tuple)
    return Step(
        ast.Assign([ast.Name(name, ast.Store())], value.elts[0], lineno=0), None, entry.value
    )
