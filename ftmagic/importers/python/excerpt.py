"""What a recipe takes from the script's own code, and those statements, for the user to run."""

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftmagic.host.secrets import scrubbed
from ftmagic.importers.draft import Draft
from ftmagic.importers.python.values import (
    Call,
    Function,
    Settings,
    Step,
    Symbol,
    is_call,
    is_unsloths,
)
from ftmagic.importers.source_keys import Keys, is_plain, is_secret
from ftmagic.recipe.writing import Variable

_CHANGING = ("append", "extend", "insert", "update", "add", "setdefault", "remove", "pop", "sort")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_TEXT_COLUMN = re.compile(r"""["']text["']\s*(:|\]\s*=)""")


def excerpt(steps: Sequence[Step], ending: Sequence[str], names: set[str], model: object) -> str:
    """What defines `names`, and then the statements in `ending`."""
    every = [each for step in steps for each in _standing_alone(step, model)]
    every += [Step(node) for line in ending for node in ast.parse(line).body]
    wanted, kept = set(names), _slice(every, names)
    # A function looks its globals up when it is called, and so may use later ones.
    while (
        later := {n for s in kept if isinstance(s.node, _DEFINITIONS) for n in _reads(s.node)}
        - wanted
    ):
        wanted |= later
        kept = _slice(every, wanted)
    parts = (f"\n{_text(s)}\n" if isinstance(s.node, _DEFINITIONS) else _text(s) for s in kept)
    return scrubbed("\n".join(parts).strip())


def _slice(steps: Sequence[Step], names: set[str]) -> list[Step]:
    needed, kept = set(names), []
    for step in reversed(steps):
        bound = set(_binds(step.node))
        if needed & (bound | set(_changes(step.node))):
            kept.append(step)
            is_sure = not isinstance(step.node, ast.If | ast.For | ast.While | ast.Try | ast.Match)
            needed = (needed - bound if is_sure else needed) | _reads(step.node)
    return kept[::-1]


def _standing_alone(step: Step, model: object) -> Iterator[Step]:
    """The statement without a command line, and without loading the model for its tokenizer's
    sake."""
    node, value = step.node, step.value
    value = value[0] if isinstance(value, list) and value else value
    names = list(_binds(node))
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            one = (
                ast.Import([alias])
                if isinstance(node, ast.Import)
                else ast.ImportFrom(node.module, [alias], node.level)
            )
            yield Step(one)
    elif isinstance(value, Settings) and value.is_parsed and names:
        known = {k: v for k, v in value.fields.items() if is_plain(v) and not is_secret(k)}
        yield from _written(
            f"from types import SimpleNamespace\n{names[0]} = SimpleNamespace(**{known!r})"
        )
    elif is_unsloths(value) and is_call(value, "from_pretrained") and len(names) == 2:
        yield from _written(
            "from transformers import AutoTokenizer\n"
            f"{names[1]} = AutoTokenizer.from_pretrained({model!r})"
        )
    elif not (isinstance(value, Call) and is_unsloths(value) and value.name == "get_chat_template"):
        yield step


def _written(source: str) -> list[Step]:
    return [Step(node) for node in ast.parse(source).body]


def _text(step: Step) -> str:
    """The script's own lines, unless taking their indent away would change what they say."""
    same = ast.dump(step.node)
    text = textwrap.dedent(step.cell.lines_of(step.node)) if step.cell else ""
    try:
        is_same = list(map(ast.dump, ast.parse(text).body)) == [same]
    except SyntaxError:
        is_same = False
    return text if is_same else ast.unparse(step.node)


def _in_this_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _in_this_scope(child)


def _binds(statement: ast.AST) -> Iterator[str]:
    for node in _in_this_scope(statement):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                yield name
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, other):
                yield other or name.partition(".")[0]


def _changes(statement: ast.stmt) -> Iterator[str]:
    for node in _in_this_scope(statement):
        match node:
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                yield from _reads(owner)
            case ast.Expr(ast.Call(ast.Attribute(owner, method), _, keywords)):
                if method in _CHANGING or any(each.arg == "inplace" for each in keywords):
                    yield from _reads(owner)


def _reads(node: ast.AST) -> set[str]:
    if isinstance(node, ast.AugAssign):
        return _reads(node.value) | set(_binds(node.target)) | _reads(node.target)
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    children = list(ast.iter_child_nodes(node))
    read = set().union(*map(_reads, children))
    if not isinstance(node, _SCOPES):
        return read
    shared = {
        name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names
    }
    return read - {name for child in children for name in _binds(child)} | shared


@dataclass
class Needs:
    """What a recipe needs of the script.

    In a notebook these are variables. A recipe file finds them through the file of code.
    """

    draft: Draft
    trainer: Call
    _names: set[str] = field(default_factory=set)
    _assignments: list[str] = field(default_factory=list)
    _saving: list[str] = field(default_factory=list)

    def rows(self, keys: Keys, key: str, to: str, code: str) -> None:
        if not code:
            keys.leave_open(key, to)
            return
        name = self._named(code, "train_rows" if to == "data" else "eval_rows")
        source: str | Variable = Variable(name)
        if file := self.draft.options.code_file:
            source = f"{Path(file).with_suffix('')}.{to}.jsonl"
            self._saving.append(f"    {name}.to_json({source!r})")
        why = f"Run `{file}` once, to write it." if file else "Run the script's code first."
        keys.say(key, "translated", f"{self.draft.set(to, source)}. {why}")

    def rewards(self, keys: Keys) -> None:
        entry = keys.entry("reward_funcs")
        if not entry:
            self.draft.leave_open("rewards", "The script names no reward function.")
            return
        is_list = isinstance(entry.value, list)
        labels: list[str | Variable] = []
        for index, function in enumerate(entry.value if is_list else [entry.value]):
            if isinstance(function, Symbol) and function.path.startswith("trl."):
                labels.append(":".join(function.path.rsplit(".", 1)))
                continue
            if isinstance(function, str) or not entry.code:
                keys.leave_open("reward_funcs", "rewards", "A reward is a named function here.")
                return
            own = getattr(function.node, "name", "") if isinstance(function, Function) else ""
            is_in_reach = own and any(each.node is function.node for each in self.trainer.before)
            code = own if is_in_reach else _element(entry.code, index) if is_list else entry.code
            name, file = self._named(code, f"reward_{index + 1}"), self.draft.options.code_file
            labels.append(f"{file}:{name}" if file else Variable(name))
        keys.say("reward_funcs", "translated", f"{self.draft.set('rewards', labels)}.")

    def makes_a_text_column(self) -> bool:
        return bool(_TEXT_COLUMN.search(self.code()))

    def code(self) -> str:
        code = excerpt(self.trainer.before, self._assignments, self._names, self.draft.get("model"))
        saving = ['\nif __name__ == "__main__":', *self._saving] if self._saving else []
        return "\n".join([code, *saving])

    def _named(self, code: str, otherwise: str) -> str:
        name = code if code.isidentifier() else otherwise
        self._names.add(name)
        if name != code:
            self._assignments.append(f"{name} = {code}")
        return name


def _element(code: str, index: int) -> str:
    listed = ast.parse(code, mode="eval").body
    is_written_out = isinstance(listed, ast.List | ast.Tuple)
    return ast.unparse(listed.elts[index]) if is_written_out else f"({code})[{index}]"  # type: ignore[attr-defined]
