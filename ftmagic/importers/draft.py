"""The recipe that an import builds up, and what became of each of the source's keys."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from ftmagic.messages import FtmagicError, RecipeError
from ftmagic.recipe.derived import contradictions
from ftmagic.recipe.parser import FILL_IN
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.writing import Variable, write_value, write_values

Fate = Literal[
    "to fill in", "not supported", "not a key", "carried", "translated", "default", "auto",
    "no effect",
]  # fmt: skip


@dataclass(frozen=True)
class KeyNote:
    fate: Fate
    key: str
    value: str
    """The key's value as it may be shown, which is empty where the source leaves the key out."""
    remark: str
    place: str = ""


@dataclass(frozen=True)
class Imported:
    file: str
    tool: str
    recipe: str
    notes: list[KeyNote]
    code: str = ""
    """The part of a script that defines the recipe's rewards and rows."""


@dataclass(frozen=True)
class Options:
    devices: int | None = None
    """How many the source ran on, which no file need say."""
    method: str | None = None
    code_file: str = ""

    def __post_init__(self) -> None:
        if self.devices is not None and self.devices < 1:
            raise FtmagicError("`--devices` must be 1 or more.", "Give the number of GPUs.")
        if self.code_file and not self.code_file.endswith(".py"):
            raise FtmagicError("`--code` names a Python file.", "End it in `.py`.")


@dataclass
class Draft:
    tool: str
    options: Options
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[KeyNote] = field(default_factory=list)
    code: str = ""
    has_images: bool = False

    @property
    def method(self) -> str:
        return str(self.values.get("method", "sft"))

    def get(self, path: str) -> Any:
        return _at(self.values, path)

    def is_open(self, path: str) -> bool:
        return _is_open(self.get(path))

    def set(self, path: str, value: object) -> str:
        """Returns the line as a note shows it."""
        section, _, key = path.rpartition(".")
        (self.values.setdefault(section, {}) if section else self.values)[key] = value
        return f"`{path}: {write_value(value, section or key)}`"

    def note(self, fate: Fate, key: str, remark: str) -> None:
        """Note something that is no key in the source."""
        self.notes.append(KeyNote(fate, key, "", remark))

    def leave_open(self, path: str, remark: str) -> None:
        self.set(path, FILL_IN)
        self.note("to fill in", path, remark)

    def finished(self) -> str:
        """The recipe as YAML. What the schema would refuse is noted: the source's values are
        unchecked."""
        for key in ("model", "data"):
            if not self.values.get(key):
                self.leave_open(key, "The source names none.")
        ordered = {key: self.values[key] for key in Recipe.model_fields if key in self.values}
        settled = {k: _with_placeholders(v) for k, v in ordered.items() if not _is_open(v)}
        try:
            mistakes = contradictions(Recipe(**{"model": "any", "data": "any"} | settled))
        except RecipeError as error:
            mistakes = error.findings
        for each in mistakes:
            if not _is_open(ordered.get(top := (each.key or "").split(".")[0])):
                self.note("to fill in", each.key or top, f"{each.message} {each.fix}".strip())
        return write_values(ordered)


def our_default(path: str) -> Any:
    return _at(_defaults(), path)


def refuse_if_mistyped(name: str, value: object, choices: Iterable[object]) -> None:
    """Refuse a misspelt choice, before a value such as `DPO` is refused as a method that is
    lacking."""
    meant = unicodedata.normalize("NFKC", str(value)).lower().strip(". ")
    if meant in choices:
        raise FtmagicError(
            f"`{name}: {value}` is not as its tool spells it.",
            f"Write `{name}: {meant}`.",
            id="import-refused",
        )


def lacking(what: str) -> FtmagicError:
    return FtmagicError(
        f"This is a config for {what}, which ftmagic does not have.",
        "It has SFT on text and images, and DPO, KTO and GRPO on text. For others, put the "
        "training code under `%%finetune --python`.",
        id="import-refused",
    )


@cache
def _defaults() -> dict[str, Any]:
    return Recipe(model="any", data="any").model_dump(mode="json")


def _at(values: object, path: str) -> Any:
    for key in path.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _is_open(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_open, value.values() if isinstance(value, dict) else value))
    return bool(value == FILL_IN)


def _with_placeholders(value: object) -> Any:
    if isinstance(value, list):
        return list(map(_with_placeholders, value))
    return str(value) if isinstance(value, Variable) else value
