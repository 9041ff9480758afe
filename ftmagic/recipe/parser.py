"""YAML text to plain values, each with its line, and the text that YAML would leave out.

Scalars stay text and the schema gives them their type. YAML's own guesses would turn `2e-4`
into text, a column named `no` into false, and the commit `0123` into 83.
"""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ftmagic.messages import Finding, RecipeError, did_you_mean, mistake, recipe_error, shortened
from ftmagic.recipe.sources import Source
from ftmagic.recipe.values import OFF_WORDS, ON_WORDS

KeyPath = tuple[str, ...]

_COMMENT = re.compile(r"[ \t]*#[^\r\n]*")
_MARK = re.compile(r"(!(?!!)|&)(\S*)")

MAX_CHARACTERS = 100_000
MAX_DEPTH = 12
MAX_VALUES = 5_000

# The schema has no types for what stands under these, so their scalars are typed here.
FREE_FORM = ("trainer", "template_options", "sweep")
VARIABLE = re.compile(r"\$([^\W\d]\w*)")
FILL_IN = "FILL_IN"
"""What an import writes for a value that it cannot know."""
NO_VALUE = ("", "~", "null")
_FIRST_ROWS = re.compile(r"(\$\w+)(?:(?:\.iloc)?\[0?:(\d+)\]|\.(?:head|limit)\((\d+)\))")
_WITHOUT_A_SPACE = re.compile(r"( *)([a-z_]+):(?!//)(\S.*)")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,30})")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")


def lost_around(text: str, node: yaml.ScalarNode, path: KeyPath) -> Finding | None:
    written = text[node.start_mark.index : node.end_mark.index]
    if node.style or not (
        _is_prose(path) or path[0] in ("output", "columns") or path[-1] == "sheet"
    ):
        return None
    # People set a comment off by a space after its sign, and beside prose by two before it.
    usual = r"(\s\s|\t)\s*#\s" if _is_prose(path) else r"\s*#\s+\S"
    comment = _COMMENT.match(text, node.end_mark.index)
    tail = comment[0].rstrip() if comment and not re.match(usual, comment[0]) else ""
    mark = _MARK.match(written)
    if mark and (mark[1] == "!" or f"*{mark[2]}" not in text):
        kind = "tag" if mark[1] == "!" else "anchor"
        return _loss(node, path, f"`{shortened(mark[0])}` for a {kind}", written + tail)
    if tail and not re.fullmatch(r"\$\w+", node.value):
        return _loss(node, path, f"`{shortened(tail.strip())}` for a comment", node.value + tail)
    return None


def lost_to_commas(text: str, node: yaml.MappingNode, path: KeyPath) -> list[Finding]:
    """In `{prompt: Hello, world}`, `world` is a key without a value."""
    ends: dict[str, tuple[yaml.ScalarNode, int]] = {}
    last = None
    for key, value in node.value if node.flow_style else ():
        if ":" in text[key.end_mark.index : value.start_mark.index] or value.value:
            is_plain = isinstance(value, yaml.ScalarNode) and not value.style
            last = (str(key.value), value) if is_plain else None
        elif last and _is_prose((*path, last[0])):
            ends[last[0]] = last[1], key.end_mark.index
    return [
        _loss(
            value, (*path, key), "a comma for the value's end", text[value.start_mark.index : end]
        )
        for key, (value, end) in ends.items()
    ]


def _is_prose(path: KeyPath) -> bool:
    is_a_row = path[0] in ("data", "eval_data") and not path[-1].isdigit() and len(path) > 2
    is_a_row = is_a_row and path[-1] not in Source.model_fields and "columns" not in path
    return is_a_row or path[0] in ("system", "template_options", "labels")


def _loss(node: yaml.ScalarNode, path: KeyPath, what: str, whole: str) -> Finding:
    quoted = json.dumps(re.sub(r"\s*\n\s*", " ", whole.strip()), ensure_ascii=False)
    kept = f"only `{shortened(node.value)}`" if node.value else "empty"
    return Finding(
        id="recipe-text-lost",
        level="warning",
        message=f"YAML takes {what}, so `{path[-1]}` is {kept}.",
        fix=f"To keep all of it, write `{path[-1]}: {quoted}`",
        key=".".join(path),
        line=node.start_mark.line + 1,
    )


@dataclass
class Parsed:
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    """Each key's line, by dotted path."""
    mistakes: list[Finding] = field(default_factory=list)
    open_values: list[Finding] = field(default_factory=list)
    """Mistakes in a recipe, and none in a draft of one."""
    unresolved: set[str] = field(default_factory=set)
    """Paths of those and of unknown variables, about which the schema need not complain again."""
    variable_names: dict[int, str] = field(default_factory=dict)
    """Each variable's name, by the id of the variable's value."""
    quoted_variables: set[str] = field(default_factory=set)
    cuts: list[Finding] = field(default_factory=list)
    """Warnings of text that YAML leaves out."""


def read_recipe_file(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise RecipeError(
            f"The recipe file `{shortened(str(path), 200)}` cannot be read: {error.strerror}.",
            "Give the path of a YAML file, or its text as `key: value` lines.",
        ) from None
    except UnicodeDecodeError:
        raise RecipeError(f"`{path}` is not UTF-8 text.", "Save it as UTF-8.") from None


def parse(text: str, variables: Mapping[str, object]) -> Parsed:
    if len(text) > MAX_CHARACTERS:
        raise _refusal(f"The recipe is longer than {MAX_CHARACTERS:,} characters.")
    try:
        _refuse_deep_nesting(text)
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = _syntax_mistake(error, text)
        raise recipe_error([_missing_space(text, cause.line or 0) or cause]) from None
    builder = _Builder(text, variables)
    if isinstance(root, yaml.MappingNode):
        builder.parsed.values = builder.build(root, ())
    elif root is not None:
        fix = "Start with `model: NAME`. For Python code, write `%%finetune --python`."
        problem = mistake(None, "A recipe is lines of `key: value`.", fix, 1)
        raise recipe_error([_missing_space(text, root.end_mark.line + 1) or problem])
    return builder.parsed


def _missing_space(text: str, fault: int) -> Finding | None:
    """YAML reads `model:name` as one word, and stumbles over the line after it."""
    for number, line in enumerate(text.splitlines()[:fault], 1):
        # An indented line further up may be a part of a long text.
        if (found := _WITHOUT_A_SPACE.match(line)) and (not found[1] or number >= fault - 1):
            fix = f"Write `{found[2]}: {shortened(found[3].strip())}`."
            return mistake(None, f"A space is missing after `{found[2]}:`.", fix, number)
    return None


def _refusal(message: str) -> RecipeError:
    return RecipeError(message, "Put long values in notebook variables, and write `$name`.")


def _refuse_deep_nesting(text: str) -> None:
    # Events come from a loop; composing them recurses.
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _refusal(f"The recipe is nested more than {MAX_DEPTH} levels deep.")


def _syntax_mistake(error: yaml.YAMLError, text: str) -> Finding:
    if isinstance(error, yaml.reader.ReaderError):
        line = 1 + text.count("\n", 0, error.position)
        return mistake(None, "There is a control character here.", "Delete it.", line)
    assert isinstance(error, yaml.MarkedYAMLError)
    problem = error.problem or "unreadable"
    # Where a bracket, quote or key was left open, the place that opened it is the one to mend.
    left_open = re.search("flow|quoted|simple key", error.context or "")
    mark = error.context_mark if left_open and error.context_mark else error.problem_mark
    if "\\t" in problem:
        fix = "Indent with spaces, not tabs."
    elif "double-quoted" in (error.context or "") and "escape" in problem:
        fix = "Put text with backslashes in single quotes."
    elif left_open:
        fix = "Close every bracket and quote, and put a colon and a space after each key."
        if mark and re.search(r"\s#|\$\w+\[", text[mark.index :].partition("\n")[0]):
            fix += " Inside brackets, put text with a `#` in quotes, and no Python after a `$name`."
    else:
        fix = (
            "Write `key: value`, indent the keys of one map alike, and put text that holds "
            "`: ` or starts with a symbol in quotes."
        )
    message = f"This is not valid YAML: {problem}."
    return mistake(None, message, fix, 1 + mark.line if mark else None)


class _Builder:
    def __init__(self, text: str, variables: Mapping[str, object]) -> None:
        self.parsed = Parsed()
        self._text, self._variables = text, variables
        self._built = 0

    def build(self, node: yaml.Node, path: KeyPath) -> Any:
        self._built += 1
        # Aliases can multiply a short text, or refer to themselves.
        if self._built > MAX_VALUES or len(path) > MAX_DEPTH:
            raise _refusal(
                f"The recipe expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels of nesting."
            )
        self.parsed.lines.setdefault(".".join(path), self._line(node))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, str(index))) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        self.parsed.cuts += filter(None, [lost_around(self._text, node, path)])
        return self._scalar(node, path)

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        self.parsed.cuts += lost_to_commas(self._text, node, path)
        for key_node, value_node in node.value:
            line = self._line(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                self._note(path, "A key must be a word.", "Put text with braces in quotes.", line)
                continue
            key_path = (*path, key_node.value)
            dotted = ".".join(key_path)
            if key_node.value in values:
                message = f"`{dotted}` is already set on line {self.parsed.lines[dotted]}."
                self._note(key_path, message, "Keep one of the two.", line)
                continue
            self.parsed.lines[dotted] = line
            values[key_node.value] = self.build(value_node, key_path)
        return values

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        text: str = node.value
        variable = VARIABLE.fullmatch(text)
        if node.style:
            if variable:
                self.parsed.quoted_variables.add(text)
            return text
        if variable:
            return self._variable(variable[1], path, self._line(node))
        if (start := VARIABLE.match(text)) and start[1] in self._variables and _is_code(text[1:]):
            return self._expression(text, path, self._line(node))
        if text == FILL_IN:
            self.parsed.unresolved.add(dotted := ".".join(path))
            message = f"`{dotted}` is still to be filled in."
            self.parsed.open_values.append(
                mistake(dotted, message, "Write its value.", self._line(node))
            )
        if text in NO_VALUE:
            return None
        return typed(text) if path[0] in FREE_FORM else text

    def _variable(self, name: str, path: KeyPath, line: int) -> object:
        if name in self._variables:
            value = self._variables[name]
            self.parsed.variable_names[id(value)] = f"${name}"
            return value
        visible = (f"${known}" for known in self._variables if not known.startswith("_"))
        fix = did_you_mean(f"${name}", visible) or (
            "Run the cell that defines it first, or put the value in quotes if it is plain text."
        )
        self._note(path, f"There is no variable named `{name}`.", fix, line)
        self.parsed.unresolved.add(".".join(path))
        return None

    def _expression(self, text: str, path: KeyPath, line: int) -> None:
        fix = (
            f"Run `value = {shortened(text[1:], 200)}` first, and write `$value`. If it is plain "
            "text, put it in quotes."
        )
        if (first := _FIRST_ROWS.fullmatch(text)) and path[-1] in ("data", "eval_data"):
            fix = f"Write `{path[-1]}: {{source: {first[1]}, limit: {first[2] or first[3]}}}`."
        self._note(path, f"`{shortened(text)}` is Python, and a `$` takes only a name.", fix, line)
        self.parsed.unresolved.add(".".join(path))

    def _note(self, path: KeyPath, message: str, fix: str, line: int) -> None:
        self.parsed.mistakes.append(mistake(".".join(path), message, fix, line))

    def _line(self, node: yaml.Node) -> int:
        return 1 + int(node.start_mark.line)


def _is_code(text: str) -> bool:
    try:
        return isinstance(
            ast.parse(text, mode="eval").body, ast.Subscript | ast.Attribute | ast.Call
        )
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def typed(text: str) -> bool | int | float | str | None:
    if text.lower() in (*ON_WORDS, *OFF_WORDS):
        return text.lower() in ON_WORDS
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else text
