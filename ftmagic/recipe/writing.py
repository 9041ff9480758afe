"""A recipe as people write it, with `$names` left standing: from text, and back to text."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ftmagic.messages import recipe_error
from ftmagic.recipe.parser import FREE_FORM, NO_VALUE, VARIABLE, parse, typed

_TEXT, _LIST, _MAP = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map"))


@dataclass(frozen=True)
class Variable:
    name: str

    def __str__(self) -> str:
        return f"${self.name}"


class AnyVariable(Mapping[str, Variable]):
    def __getitem__(self, name: str) -> Variable:
        return Variable(name)

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def read_values(text: str) -> dict[str, Any]:
    """Only the YAML must be sound. Whether it is a recipe is left to the schema."""
    parsed = parse(text, AnyVariable())
    if parsed.mistakes:
        raise recipe_error(parsed.mistakes)
    return parsed.values


def write_values(values: Mapping[str, object]) -> str:
    """A line for each key. `read_values` gives the same back."""
    pairs = [(_node(key), _node(value, key in FREE_FORM)) for key, value in values.items()]
    for _, node in pairs:
        if isinstance(node, yaml.ScalarNode) and _is_lines(node.value):
            node.style = "|"
    return _text(yaml.MappingNode(_MAP, pairs, flow_style=False)) if pairs else ""


def write_value(value: object, key: str) -> str:
    """What would stand after that key, on one line."""
    return _text(_node(value, key in FREE_FORM)).removesuffix("\n...\n").strip()


def _is_lines(text: str) -> bool:
    """IPython would strip what looks like a prompt from the start of a line."""
    has_prompt = re.search(r"^\s*(>>>|\.\.\.|In \[)", text, re.MULTILINE)
    return "\n" in text and text.replace("\n", "").isprintable() and not has_prompt


def _text(node: yaml.Node) -> str:
    return str(yaml.serialize(node, Dumper=yaml.BaseDumper, allow_unicode=True, width=10**9))


def _node(value: Any, is_typed: bool = False) -> yaml.Node:
    if isinstance(value, Mapping):
        pairs = [(_node(key), _node(item, is_typed)) for key, item in value.items()]
        return yaml.MappingNode(_MAP, pairs, flow_style=True)
    if isinstance(value, list | tuple):
        return yaml.SequenceNode(_LIST, [_node(item, is_typed) for item in value], flow_style=True)
    if value is None or isinstance(value, bool):
        return yaml.ScalarNode(_TEXT, "null" if value is None else str(value).lower())
    if not isinstance(value, str):
        is_whole = isinstance(value, float) and value.is_integer() and not is_typed
        return yaml.ScalarNode(_TEXT, str(int(value) if is_whole else value))
    means_more = VARIABLE.match(value) or value in NO_VALUE or (is_typed and typed(value) != value)
    is_quoted = means_more or not value.isprintable()
    return yaml.ScalarNode(_TEXT, value, style='"' if is_quoted else None)
