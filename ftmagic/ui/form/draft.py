"""What the form holds, a recipe's values as they would be written, and what it starts from.

The form validates and trains by reading its own cell, so the two cannot differ.
"""

import keyword
import re
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ftmagic.api.reports import Report
from ftmagic.api.run import Run, variable_for
from ftmagic.data.files import file_kind, list_files, looks_held_out
from ftmagic.data.readers.objects import is_table, tables_in
from ftmagic.data.snapshot import read_snapshot, write_snapshot
from ftmagic.messages import Finding, FtmagicError, RecipeError, listing, mistake, numbered
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.recipe.derived import code_under, eval_sources
from ftmagic.recipe.parser import FREE_FORM, VARIABLE, read_recipe_file
from ftmagic.recipe.recipe import Recipe, join_keys
from ftmagic.recipe.schema import Lora
from ftmagic.recipe.sources import Section, Source, matching_paths, source_kind
from ftmagic.recipe.values import CODE_KEYS, OFF_WORDS
from ftmagic.recipe.writing import Variable, read_values, write_value, write_values
from ftmagic.records.folder import RunFolder
from ftmagic.runs.base import model_as_asked
from ftmagic.runs.identity import is_run_of
from ftmagic.runs.user_code import Contents, PackedCode, digest_of_template, pack_code
from ftmagic.runs.watch import Watch
from ftmagic.ui.run_arguments import one_run

NAME = "name"
"""Stands with the recipe's keys in the form, and on the first line in the cell."""

# A run's own copy of its rows has a column `at`, beside which `text` would be unclear.
_SNAPSHOT_OF_TEXT = {"text": "text"}
_ROWS_STAMPED = 2000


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
        self._stamps: dict[object, object] = {}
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
        """Whether the draft's method takes a key that only some methods take."""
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
        is_a_list = path in CODE_KEYS or (path == "labels" and not bare.startswith(("{", "$")))
        if is_a_list and bare not in ("", "auto", "none") and not bare.startswith("["):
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
        """The YAML of these keys, or of all."""
        order = dict.fromkeys([*Recipe.model_fields, *self._values])
        values = {key: _without_gaps(key, self._in_use().get(key)) for key in keys or order}
        return write_values({k: v for k, v in values.items() if v is not None and k != NAME})

    def cell(self) -> str:
        name = f" {self.name}" if self.name != "run" and self.name.isidentifier() else ""
        left_out = [each.key for each in self._unreadable()] + (
            [NAME] if not self.name.isidentifier() else []
        )
        remark = f"# Left out because of a mistake: {listing(left_out)}\n" if left_out else ""
        return f"%%finetune{name}\n{self.body()}{remark}"

    def read(self, *keys: str, **others: str) -> Recipe:
        return Recipe.from_yaml(f"{write_values(others)}{self.body(*keys)}\n", self.variables)

    def data_stamp(self, *keys: str) -> tuple[object, ...]:
        """What changes with the rows of the sources. `look_again` notices an edit in place."""
        stamps = []
        for value in map(self._in_use().get, keys or ("data", "eval_data", "corrections")):
            for each in value if isinstance(value, list) else [value]:
                source = self.resolved(each.get("source") if isinstance(each, dict) else each)
                name = source if isinstance(source, str) else id(source)
                if name not in self._stamps:
                    self._stamps[name] = _stamp_of(source)
                stamps.append((name, self._stamps[name]))
        return tuple(stamps)

    def look_again(self) -> None:
        self._stamps.clear()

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
        """The keys that came with an opened recipe, and that no field could mend."""
        sections: dict[str, type[Section]] = {"": Recipe, "lora.": Lora, "data.": Source}
        in_use = self._in_use()
        held = {start: in_use.get(start[:-1]) if start else in_use for start in sections}
        paths = [
            start + key
            for start, values in held.items()
            for key in (values if isinstance(values, dict) else ())
            if key not in sections[start].model_fields and start + key != NAME
        ]
        if any(each.key == "method" for each in self.mistakes()):
            paths.append("method")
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


def _stamp_of(source: Any) -> object:
    """The sizes and times of files, or a hash of evenly spread rows of a table in memory."""
    if isinstance(source, str):
        with suppress(OSError, FtmagicError):
            files = list_files(source)[0] if matching_paths(source) else []
            return hash(tuple((it.stat().st_size, it.stat().st_mtime_ns) for it in files))
    if isinstance(source, pd.DataFrame | list):
        rows = source[:: len(source) // _ROWS_STAMPED + 1]
        cells = rows if isinstance(rows, list) else [[*rows.columns], *rows.to_numpy().tolist()]
        return len(source), hash(str(cells))
    return None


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


def likeliest_table(variables: dict[str, object]) -> Variable | None:
    """The newest, unless its name says that it is held out."""
    return next(map(Variable, sorted(tables_in(variables), key=looks_held_out)), None)


def open_draft(
    subject: str | None,
    variables: dict[str, object],
    taken: Collection[str] = (),
    usual_name: str | None = None,
) -> Draft:
    """`taken` are the names of other forms, and `usual_name` that of the form that it replaces."""

    def free_name(wanted: str, may_replace_a_run: bool) -> str:
        replaceable = Run | Report if may_replace_a_run else Report
        for name in (each.replace("-", "_") for each in numbered(wanted)):
            is_free = name not in variables or isinstance(variables[name], replaceable)
            if is_free and name not in taken:
                return name
            replaceable = Report
        raise AssertionError("the names have no end")

    name = free_name(usual_name or "run", may_replace_a_run=bool(usual_name))
    if not subject:
        return Draft({"data": likeliest_table(variables)}, name, variables)
    held = variables.get(subject.removeprefix("$"))
    if is_table(held):
        return Draft({"data": Variable(subject.removeprefix("$"))}, name, variables)
    if isinstance(held, Recipe):
        return Draft(_values_of(held, variables), name, variables)
    if file_kind(Path(subject)):
        return Draft({"data": subject}, name, variables)
    if re.search(r"\.ya?ml$", subject, re.IGNORECASE):
        text = read_recipe_file(Path(subject))
        if magic := re.match(r"%%finetune *(\w*).*", text):
            name, text = free_name(magic[1], True) if magic[1] else name, text[magic.end() :]
        return Draft(read_values(text), name, variables)
    try:
        watch = one_run(subject, variables)._watch
    except FtmagicError as error:
        fix = (
            "The form opens on a table or a `Recipe` in a variable, a data or YAML file, or a run."
        )
        raise FtmagicError(str(error), fix) from None
    # Under any other name its cell would not find the run.
    name = variable_for(watch.manifest.name)
    is_free = name not in variables or isinstance(variables[name], Run | Report)
    return _draft_of_run(watch, name if is_free else free_name(name, False), variables)


def _values_of(recipe: Recipe, variables: dict[str, object]) -> dict[str, Any]:
    values = recipe.model_dump(mode="json", exclude_defaults=True)
    names = {id(variables[name]): name for name in tables_in(variables)}
    for key, sources in (("data", recipe.data), ("eval_data", eval_sources(recipe))):
        for source, written in zip(sources, _listed(values.get(key)), strict=False):
            if not isinstance(source.source, str):
                name = names.get(id(source.source))
                written["source"] = Variable(name) if name else None  # which the form asks for
    for key in (key for key in CODE_KEYS if isinstance(values.get(key), list)):
        values[key] = [Variable(each[1:]) if each[0] == "$" else each for each in values[key]]
    return values


def _draft_of_run(watch: Watch, name: str, variables: dict[str, object]) -> Draft:
    """Where its sources are gone or have changed, the run's own copy of them stands in."""
    manifest = watch.manifest
    recipe = join_keys(manifest.experiment, watch.request.execution)
    with suppress(FtmagicError):  # the form then shows that its base is gone
        recipe = recipe.model_copy(update={"model": model_as_asked(watch)})
    values = _values_of(recipe, variables)
    if manifest.start:
        values["model"] = str(watch.folder.path.parent.parent / manifest.start.run)
    for each in (each for key in ("data", "eval_data") for each in _listed(values.get(key))):
        if each["source"].startswith("$"):
            each["source"] = Variable(each["source"][1:])
    if _has_the_runs_rows(draft := Draft(values, name, variables), watch):
        return draft
    values.pop("columns", None)
    for key, part in (("data", "train"), ("eval_data", "eval")):
        if _listed(values.get(key)):
            values[key] = _snapshot(watch.folder.rows(part))  # type: ignore[arg-type]
    draft = Draft(values, name, variables)
    draft.remark_on_source(
        "This is the run's own copy of its rows. Their source is gone, has changed, or is remote."
    )
    return draft


def _has_the_runs_rows(draft: Draft, watch: Watch) -> bool:
    """Tables and Hub data sets are not fetched to find out."""
    with suppress(FtmagicError), tempfile.TemporaryDirectory() as local:
        recipe = draft.read()
        sources = (each.source for each in (*recipe.data, *eval_sources(recipe)))
        if all(not isinstance(each, str) or source_kind(each) == "files" for each in sources):
            digest = write_snapshot(recipe, RunFolder(Path(local)), lambda rows: None)[1]
            is_at_hand = all(each.function for k in CODE_KEYS for each in code_under(recipe, k))
            template = digest_of_template(recipe, watch.folder)
            contents = Contents(digest, pack_code(recipe) if is_at_hand else PackedCode(), template)
            asked = join_keys(watch.manifest.experiment, watch.request.execution)
            asked = asked.model_copy(update={"model": model_as_asked(watch)})
            return is_run_of(watch.folder, asked, contents, watch.manifest.start)
    return False


def _listed(value: object) -> list[dict[str, Any]]:
    return value if isinstance(value, list) else []


def _snapshot(path: Path) -> dict[str, Any]:
    is_text = "text" in next(read_snapshot(path))
    return {"source": str(path), **({"columns": _SNAPSHOT_OF_TEXT} if is_text else {})}
