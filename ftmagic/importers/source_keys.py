"""Other tools' keys, from the files in `keys/`. Each key of a source ends with one note.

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

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from ftmagic.host.secrets import scrubbed
from ftmagic.importers.draft import Draft, Fate, KeyNote, our_default
from ftmagic.messages import did_you_mean, shortened
from ftmagic.recipe.mistakes import our_line
from ftmagic.recipe.parser import FILL_IN, MAX_VALUES
from ftmagic.recipe.writing import write_value

_WITH_REASONS: tuple[Fate, ...] = ("auto", "no effect", "not supported")

STARRED = "**"
"""Stands among a call's keywords for those that cannot be known."""

_SECRET = re.compile(r"(^|_)(hub_|auth_)token$|^token$|key$|secret|password|webhook|^env$")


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
    """The keys of these groups. Each group is `FILE.NAME`. A later one overrides an earlier."""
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


@dataclass(frozen=True)
class Entry:
    value: Any
    place: str = ""
    code: str = ""
    """How a script spells the value."""


def is_plain(value: object) -> bool:
    """Whether it is known without running anything, and small enough for a recipe."""
    parts = [value]
    for part in parts:
        if isinstance(part, dict | list):
            parts += part.values() if isinstance(part, dict) else part
        if len(parts) > MAX_VALUES or not isinstance(part, dict | list | str | int | float | None):
            return False
    return True


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name))


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


class Keys:
    """Read by TrainingArguments' names where `known.names` has the tool's own."""

    def __init__(self, draft: Draft, entries: Mapping[str, Entry], known: Known, at: str) -> None:
        self.draft, self._entries, self._known, self._at = draft, entries, known, at
        self._said: dict[str, tuple[Fate, str]] = {}

    def entry(self, name: str) -> Entry | None:
        """None for a key that is absent or empty, or that the tool would not read."""
        own = self._own(name)
        entry = self._entries.get(own) if own in self._known.rules else None
        return entry if entry and entry.value is not None else None

    def has(self, name: str) -> bool:
        return self.entry(name) is not None

    def is_emptied(self, name: str) -> bool:
        entry = self._entries.get(self._own(name))
        return entry is not None and entry.value is None

    def first(self, *names: str) -> str:
        """Of a key's spellings, the one that is there. Any others are noted."""
        used, *others = [name for name in names if self.has(name)] or names[:1]
        self.say(others, "no effect", f"`{used}` takes its place.")
        return used

    def get(self, name: str) -> Any:
        entry = self.entry(name)
        return entry.value if entry else self._known.defaults.get(self._own(name))

    def say(self, names: str | list[str], fate: Fate, remark: str) -> None:
        for name in names.split() if isinstance(names, str) else names:
            if self.has(name):
                self._said.setdefault(self._own(name), (fate, remark))

    def carry(self, name: str, to: str) -> None:
        """The value as it is. A default is carried where it is not also ours."""
        if (value := self.get(name)) is not None and (self.has(name) or not self.draft.is_open(to)):
            self.translate(name, to, value)

    def translate(self, names: str, to: str, value: object, why: str = "") -> None:
        """The first of `names` stands for the source's default, if none of them is there."""
        given = [name for name in names.split() if self.has(name)]
        if unknown := [name for name in given if not is_plain(self.get(name))]:
            self.leave_open(unknown[0], to)
            self.say(given, "translated", f"It goes into `{to}`.")
        elif given:
            is_same = self.get(given[0]) == value and to.split(".")[-1] == self._own(given[0])
            remark = f"{self.draft.set(to, value)}. {why}".strip()
            self.say(given, "carried" if is_same else "translated", remark)
        elif value != our_default(to):
            remark = f"{self.draft.set(to, value)}. {why}".strip()
            self.draft.note("default", self._own(names.split()[0]), remark)

    def leave_open(self, name: str, to: str, why: str = "") -> None:
        self.draft.set(to, FILL_IN)
        why = why or "Its value is known only when the script runs."
        self.say(name, "to fill in", f"{why} Write it as `{to}`.")

    def close(self) -> None:
        for own, rule in self._known.rules.items():
            name = next((name for name, each in self._known.names.items() if each == own), own)
            if rule.fate == "carried" and own not in self._said:
                self.carry(name, f"trainer.{name}")
        for name, entry in self._entries.items():
            fate, remark = self._said.get(name) or self._by_rule(name, entry.value)
            key = shortened(self._at + name, 80)
            self.draft.notes.append(KeyNote(fate, key, _shown(name, entry), remark, entry.place))

    def _own(self, name: str) -> str:
        return self._known.names.get(name, name)

    def _by_rule(self, name: str, value: object) -> tuple[Fate, str]:
        if name == STARRED:
            return "to fill in", "It holds settings that are known only when the script runs."
        if not (rule := self._known.rules.get(name)):
            return self._not_a_key(name, value)
        if value is None:
            return "no effect", "It is left empty."
        if rule.fate == "translated":
            return "no effect", "Nothing reads it with these settings."
        if rule.fate == "not supported" and _is_harmless(value, rule.harmless):
            return "no effect", "It asks for nothing that ftmagic lacks."
        return rule.fate, f"{rule.reason}."

    def _not_a_key(self, name: str, value: object) -> tuple[Fate, str]:
        plain = value if is_plain(value) and not is_secret(name) else "..."
        if meant := self._known.invented.get(name):
            return "not a key", f"{meant.strip()}.".replace("VALUE", write_value(plain, ""))
        near = did_you_mean(self._own(name), self._known.rules)
        if (line := our_line({name: plain}, name)) and name not in self._known.names:
            near = f"If you meant it to count, add `{line}`."
        others = self._known.others
        return (
            others.fate,
            f"{others.reason or f'{self.draft.tool} does not have it'}. {near}".strip(),
        )


@contextmanager
def reading(
    draft: Draft, entries: Mapping[str, Entry], known: Known, at: str = ""
) -> Iterator[Keys]:
    keys = Keys(draft, entries, known, at)
    yield keys
    keys.close()


def entries_of(value: object, place: str) -> dict[str, Entry]:
    """The entries of a map within the source. Anything else has none."""
    pairs = value.items() if isinstance(value, dict) else ()
    return {str(name): Entry(each, place) for name, each in pairs}


def _is_harmless(value: object, harmless: tuple[str, ...]) -> bool:
    if not is_plain(value) or not harmless:
        return not value
    return all(
        str(each).lower() in harmless for each in (value if type(value) is list else [value])
    )


def _shown(name: str, entry: Entry) -> str:
    if is_secret(name) and not isinstance(entry.value, bool | None):
        return "***"
    text = write_value(entry.value, "") if is_plain(entry.value) else entry.code or "..."
    return shortened(scrubbed(" ".join(text.split())))
