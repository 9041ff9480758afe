"""Text that YAML reads as a comment, a tag, an anchor or the next key, and so leaves out."""

import json
import re

import yaml

from ftmagic.messages import Finding, shortened
from ftmagic.recipe.sources import Source

KeyPath = tuple[str, ...]

_COMMENT = re.compile(r"[ \t]*#[^\r\n]*")
_MARK = re.compile(r"(!(?!!)|&)(\S*)")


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
    return is_a_row or path[0] in ("system", "template_options")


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
