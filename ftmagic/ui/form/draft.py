"""What the form holds: a recipe's values as they would be written, right or wrong.

The form validates and trains by reading its own cell, so the two cannot differ.
"""

import keyword
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ftmagic.api.report import Report
from ftmagic.api.run import Run
from ftmagic.messages import Finding, RecipeError, listing, mistake
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.recipe.parser import FREE_FORM, VARIABLE
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.rewards import CODE_KEYS
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Section, Source
from ftmagic.recipe.values import OFF_WORDS
from ftmagic.recipe.writing import Variable, read_values, write_value, write_values

NAME = "name"
"""Stands with the recipe's keys in the form, and on the first line in the cell."""


@dataclass(frozen=True)
class _Unreadable:
    """What was typed and is not even YAML, so that the cell cannot hold it."""

    text: str
    mistake: Finding


class Draft:
    def __init__(
        self, values: Mapping[str, object], name: str, variables: dict[str, object]
    ) -> None:
        self.variables = variables
        self._values = {**values, NAME: name}
        self._overrides: dict[str, Any] = {}
        self.is_method_chosen = self.get("method") is not None
        self._remark: tuple[Any, Finding] | None = None
        data = self._values.get("data")
        if isinstance(data, list) and len(data) == 1 and not _is_row(data[0]):
            data = data[0]
        self._values["data"] = dict(data) if isinstance(data, dict) else {"source": data}
        self.columns_path = "data.columns" if self.get("data.columns") else "columns"
        """A source's own stay its own, or they would also apply to `eval_data`."""
        if self.text("lora").lower() in ("none", *OFF_WORDS):
            self._overrides["lora"] = self._values.pop("lora")

    @property
    def name(self) -> str:
        return str(self.get(NAME) or "run")

    @property
    def method(self) -> str:
        return METHODS.get(self.text("method").lower(), DEFAULT_METHOD).name

    def takes(self, key: str) -> bool:
        """For a key that only some methods take."""
        return key in METHODS[self.method].own_keys

    def get(self, path: str) -> Any:
        value: Any = self._values
        for part in path.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def resolved(self, value: object) -> Any:
        return self.variables.get(value.name) if isinstance(value, Variable) else value

    def set(self, path: str, value: object) -> None:
        """None takes the key out."""
        section, _, key = path.rpartition(".")
        if section:
            before = self.resolved(self._values.get(section))
            value = {**(before if isinstance(before, dict) else {}), key: value}
        self._values[section or key] = value

    def override(self, key: str, value: object, applies: bool) -> None:
        """While it applies the cell says this, and the key's fields keep their values for later."""
        if applies:
            self._overrides[key] = value
        else:
            self._overrides.pop(key, None)

    def is_overridden(self, path: str) -> bool:
        return path.partition(".")[0] in self._overrides

    def text(self, path: str) -> str:
        value = self.get(path)
        if isinstance(value, _Unreadable):
            return value.text
        return (
            value if isinstance(value, str) else "" if value is None else write_value(value, path)
        )

    def type_in(self, path: str, text: str, *, is_prose: bool = False) -> None:
        """Take what was typed as the cell would, except that prose needs no quotes."""
        bare = text.strip()
        if path in CODE_KEYS and bare not in ("", "auto", "none") and not bare.startswith("["):
            bare = f"[{bare}]"
        if variable := VARIABLE.fullmatch(bare):
            self.set(path, Variable(variable[1]))
        elif bare and not is_prose and (bare[0] in "[{" or path in FREE_FORM):
            try:
                self.set(path, read_values(f"{path}:\n{textwrap.indent(bare, '  ')}\n")[path])
            except RecipeError as error:
                self.set(path, _Unreadable(text, error.findings[0]))
        else:
            self.set(path, (text if is_prose else bare) if bare else None)

    def body(self, *keys: str) -> str:
        """Of these keys, or of all."""
        order = dict.fromkeys([*Recipe.model_fields, *self._values])
        values = {key: _without_gaps(key, self._in_use().get(key)) for key in keys or order}
        return write_values({k: v for k, v in values.items() if v is not None and k != NAME})

    def cell(self) -> str:
        name = f" {self.name}" if self.name != "run" and self.name.isidentifier() else ""
        left_out = [each.key for each in self._unreadable()] + [NAME] * (
            not self.name.isidentifier()
        )
        remark = f"# Left out because of a mistake: {listing(left_out)}\n" * bool(left_out)
        return f"%%finetune{name}\n{self.body()}{remark}"

    def read(self, *keys: str, **others: str) -> Recipe:
        return Recipe.from_yaml(f"{write_values(others)}{self.body(*keys)}\n", self.variables)

    def mistakes(self) -> list[Finding]:
        found = [*self._unreadable(), *self._name_mistakes()]
        try:
            self.read()
        except RecipeError as error:
            # A key that is left out is not also missing.
            told = {(each.key or "").removesuffix(".source") for each in self._unreadable()}
            found += [each for each in error.findings if each.key not in told]
        return found

    def unknown_keys(self) -> list[str]:
        """Those that came with an opened recipe, and that no field could mend."""
        sections: dict[str, type[Section]] = {"": Recipe, "lora.": Lora, "data.": Source}
        in_use = self._in_use()
        held = {start: in_use.get(start[:-1]) if start else in_use for start in sections}
        paths = [
            start + key
            for start, values in held.items()
            for key in (values if isinstance(values, dict) else ())
            if key not in sections[start].model_fields and start + key != NAME
        ]
        paths += ["method"] * any(each.key == "method" for each in self.mistakes())
        return [path for path in paths if self.get(path) is not None]

    def drop_unknown_keys(self) -> None:
        for path in self.unknown_keys():
            self.set(path, None)

    def remarks(self) -> list[Finding]:
        """What opening had to say of the source, for as long as that is the source."""
        return (
            [self._remark[1]] if self._remark and self._remark[0] == self.get("data.source") else []
        )

    def remark_on_source(self, message: str) -> None:
        self._remark = (
            self.get("data.source"),
            Finding(id="form", level="warning", message=message, key="data"),
        )

    def _in_use(self) -> dict[str, Any]:
        return self._values | self._overrides

    def _unreadable(self) -> Iterator[Finding]:
        for key, value in self._in_use().items():
            inner = value.items() if isinstance(value, dict) else ()
            for path, each in ((key, value), *((f"{key}.{name}", v) for name, v in inner)):
                if isinstance(each, _Unreadable):
                    yield each.mistake.model_copy(update={"key": path})

    def _name_mistakes(self) -> list[Finding]:
        name = self.name
        if not name.isidentifier() or keyword.iskeyword(name):
            return [
                mistake(NAME, f"`{name}` cannot name a variable.", "Use letters, digits and `_`.")
            ]
        if name in self.variables and not isinstance(self.variables[name], Run | Report):
            return [mistake(NAME, f"The run would replace your `{name}`.", "Give it another name.")]
        return []


def _is_row(value: object) -> bool:
    return isinstance(value, dict) and "source" not in value


def _without_gaps(key: str, value: object) -> object:
    if isinstance(value, _Unreadable):
        return None
    if key in FREE_FORM or not isinstance(value, dict):
        return value
    kept = {name: item for name, item in value.items() if not isinstance(item, _Unreadable | None)}
    if key == "data" and kept.keys() <= {"source"}:
        return kept.get("source")
    return kept or None
