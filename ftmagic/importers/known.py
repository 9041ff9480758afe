"""What other tools' keys are, from the files in `keys/`.

A group of keys has these sections:

    read            keys that the tool's own module translates
    under trainer   keys that go under `trainer` as they are
    auto, no effect, not supported
                    reasons, each with its keys. An unsupported key does no harm while it is off,
                    or else while it has one of the values after its `=`
    defaults        the tool's, where a translation needs them
    names           the tool's names for TrainingArguments'
    invented        keys that circulate and do not exist, with what was probably meant
    others          what to say of any other key
"""

from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from ftmagic.records.imports import Fate

_WITH_REASONS: tuple[Fate, ...] = ("auto", "no effect", "not supported")


@dataclass(frozen=True)
class Rule:
    fate: Fate
    reason: str = ""
    harmless: tuple[str, ...] = ()


@dataclass
class Known:
    rules: dict[str, Rule] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)
    invented: dict[str, str] = field(default_factory=dict)
    others: Rule = Rule("not a key")


def known(*groups: str) -> Known:
    """Each group is `FILE.NAME`. A later one overrides an earlier."""
    merged = Known()
    for file, name in (group.split(".") for group in groups):
        sections = _groups_in(file)[name]
        merged.rules |= dict.fromkeys(sections.get("read", "").split(), Rule("translated"))
        merged.rules |= dict.fromkeys(sections.get("under trainer", "").split(), Rule("carried"))
        for fate in _WITH_REASONS:
            for reason, keys in sections.get(fate, {}).items():
                for key, _, values in (each.partition("=") for each in keys.split()):
                    merged.rules[key] = Rule(fate, reason, tuple(filter(None, values.split("|"))))
        merged.defaults |= sections.get("defaults", {})
        merged.names |= sections.get("names", {})
        merged.invented |= sections.get("invented", {})
        for fate, reason in sections.get("others", {}).items():
            merged.others = Rule(fate, reason)
    return merged


@cache
def _groups_in(file: str) -> dict[str, dict[str, Any]]:
    return dict(yaml.safe_load((files(__package__) / "keys" / f"{file}.yaml").read_bytes()))
