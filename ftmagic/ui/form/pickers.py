"""Choosing the rows' source, what the model learns from, the evaluation rows, and the model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ftmagic.api.views.widgets import show_if
from ftmagic.data.files import file_kind, is_markdown
from ftmagic.data.guessing import Peek, dated_columns, sheets_of
from ftmagic.data.readers.objects import describe_table, tables_in
from ftmagic.data.side_columns import named_like_groups
from ftmagic.messages import shortened
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.preflight.planning.cards import suggest_models
from ftmagic.recipe.sources import TABLE_PREFIX, matching_paths, source_kind
from ftmagic.recipe.values import rewards_among
from ftmagic.recipe.writing import Variable
from ftmagic.records.host import Host
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.ui.form.draft import Draft, likeliest_table
from ftmagic.ui.form.editor import BackgroundTask, Editor
from ftmagic.ui.form.fields import Row, set_options

SOURCE, SHEET = "data.source", "data.sheet"
_OPTIONS = ("data.config", "data.split", SHEET, "data.encoding")
_KINDS = {"Notebook": "variable", "File": "files", "Table": "table", "Hub": "hub"}
_ASKING = {
    "files": ("File", "rows.csv", "CSV, JSON, Parquet, Excel or text; also a folder or a pattern."),
    "table": ("Table", "catalog.schema.name", "Read with the notebook's Spark session."),
    "hub": ("Hub id", "owner/name", "Its config and split are under More settings."),
}
_MOST_FILES, _MOST_LOOKED_AT = 50, 2000

_METHODS = {f"{each.learns_from} ({name.upper()})": name for name, each in METHODS.items()}
_EXTENTS = {"adapters (LoRA)": False, "every weight": True}

_SPLITS = {"random rows": "", "new groups, such as customers": "group", "the latest rows": "latest"}

_OTHER = ""
_TRIED = {
    True: "ftmagic has been run on this model.",
    False: "ftmagic is tested on a tiny copy of its family, not on this model.",
}


class SourcePicker:
    def __init__(self, draft: Draft, editor: Editor, reread: Callable[[], None]) -> None:
        self._draft = draft
        self._kind = widgets.ToggleButtons(
            description="From", options=_KINDS, value=self._opening()
        )
        self._variable = widgets.Dropdown(description="Variable")
        self._text = widgets.Combobox()
        again = widgets.Button(description="Refresh", tooltip="Look at the data again")
        self.row = Row(self._variable, self._text, again)
        self._sheet = widgets.Dropdown(description="Sheet")
        self.sheet_row = Row(
            self._sheet, help="If none is chosen, the one whose columns fit is read."
        )
        self.rows = [Row(self._kind.add_class("ftm-kinds")), self.row, self.sheet_row]
        self._files = _files_here()
        self._sheets: BackgroundTask[list[str]] = BackgroundTask(editor)
        self._sources: dict[str, Any] = {self._kind.value: draft.get(SOURCE)}
        """The last of each kind."""
        self._options: dict[str, dict[str, Any]] = {}
        self._owner = self._options_owner()

        def look_again() -> None:
            self._files = _files_here()
            if draft.get(SOURCE) is None:
                self._switch(self._kind.value)
            self._sheets.forget()
            draft.look_again()
            reread()

        again.on_click(lambda _: editor.apply(look_again))
        editor.on_choice(self._kind, self._switch)
        editor.on_choice(self._variable, lambda name: self._choose(name and f"${name}"))
        editor.on_text(self._text, self._typed_source, self._choose)
        editor.on_choice(self._sheet, lambda name: draft.set(SHEET, name))

    @property
    def has_sheets(self) -> bool:
        return len(self._sheets.answer or ()) > 1

    def refresh(self) -> None:
        kind, source = self._kind.value, self._draft.get(SOURCE)
        self._refresh_sheets(source if kind == "files" else None)
        show_if(self._variable, kind == "variable")
        show_if(self._text, kind != "variable")
        if kind != "variable":
            self._text.description, self._text.placeholder, self.row.help = _ASKING[kind]
            self._text.options = self._files if kind == "files" else ()
            return
        variables = dict(self._draft.variables)
        options = {f"{n} · {describe_table(variables[n])}": n for n in tables_in(variables)}
        if isinstance(source, Variable) and source.name not in options.values():
            options[source.name] = source.name
        set_options(self._variable, options)
        self._variable.value = source.name if isinstance(source, Variable) else None
        self.row.help = "" if options else "No DataFrame yet. Make one in a cell, then refresh."

    def _refresh_sheets(self, path: Any) -> None:
        if isinstance(path, str) and source_kind(path) == "files":
            self._sheets.ask(path, lambda: sheets_of(path))
        else:
            self._sheets.forget()
        sheets, chosen = tuple(self._sheets.answer or ()), self._draft.text(SHEET)
        if self._sheet.options != sheets:
            self._sheet.options = sheets
        self._sheet.value = chosen if chosen in sheets else None
        show_if(self.sheet_row.box, self.has_sheets)

    def _typed_source(self) -> str:
        return self._draft.text(SOURCE).removeprefix(TABLE_PREFIX)

    def _opening(self) -> str:
        source = self._draft.get(SOURCE)
        if isinstance(source, str):
            return source_kind(source)
        return "variable" if isinstance(source, Variable) else "files"

    def _switch(self, kind: str) -> None:
        likeliest = likeliest_table(self._draft.variables) if kind == "variable" else None
        self._draft.set(SOURCE, self._sources.get(kind) or likeliest)
        self._swap_options()

    def _choose(self, text: str | None) -> None:
        name = (text or "").strip()
        if name and self._kind.value == "table":
            name = TABLE_PREFIX + name.removeprefix(TABLE_PREFIX)
        self._draft.type_in(SOURCE, name, is_prose=bool(matching_paths(name)))
        self._sources[self._kind.value] = self._draft.get(SOURCE)
        self._swap_options()

    def _swap_options(self) -> None:
        """What was said of one source would be wrong for the next, and comes back with its own."""
        said = {path: self._draft.get(path) for path in _OPTIONS}
        if self._owner != self._kind.value:
            self._options[self._owner], said = said, {}
        self._owner = self._options_owner()
        own = self._options.pop(self._owner, {})
        for path in _OPTIONS:
            self._draft.set(path, said.get(path) or own.get(path))

    def _options_owner(self) -> str:
        """The kind, while no source is named. Always on the Hub, so a mended id keeps its split."""
        kind, source = self._kind.value, self._draft.get(SOURCE)
        return str(kind) if source is None or kind == "hub" else repr(source)


def _files_here() -> tuple[str, ...]:
    found = []
    with suppress(OSError):
        nearby = chain(Path().glob("[!._]*"), Path().glob("[!._]*/[!._]*"))
        readable = filter(file_kind, islice(nearby, _MOST_LOOKED_AT))
        found = [str(path) for path in readable if not is_markdown(path)]
    return tuple(sorted(found[:_MOST_FILES]))


class MethodPicker:
    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft = draft
        self._method = widgets.Dropdown(description="Learn from", options=_METHODS)
        self._extent = widgets.Dropdown(description="Tune", options=_EXTENTS)
        self.row = Row(self._method)
        self.extent_row = Row(
            self._extent, help="Full fine-tuning takes about 16 bytes of memory a parameter."
        )
        editor.on_choice(self._method, self._choose)
        editor.on_choice(self._extent, self._tune)

    def refresh(self) -> None:
        self._method.value = self._draft.method
        self._extent.value = self._draft.is_overridden("lora")

    def _choose(self, method: str) -> None:
        draft = self._draft
        draft.is_method_chosen = True
        draft.set("method", None if method == DEFAULT_METHOD.name else method)
        draft.override("rewards", None, not draft.takes("rewards"))
        if draft.takes("rewards") and not draft.get("rewards"):
            draft.set("rewards", [*map(Variable, rewards_among(draft.variables))] or None)

    def _tune(self, is_all: bool) -> None:
        self._draft.override("lora", "none", is_all)


class SplitPicker:
    """A choice here takes the place of the field `eval_data`, which keeps its own value."""

    def __init__(self, draft: Draft, editor: Editor) -> None:
        self._draft, self._picked = draft, list[tuple[str, str]]()
        self._kind = widgets.Dropdown(description="Score on", options=_SPLITS)
        self._column = widgets.Dropdown(description="By column")
        self.row = Row(widgets.VBox([self._kind, self._column]))
        editor.on_choice(self._kind, lambda _: None)
        editor.on_choice(self._column, lambda it: self._picked.insert(0, (self._kind.value, it)))

    def refresh(self, seen: Peek | None, unused: list[str]) -> None:
        kind, typed = self._kind.value, self._draft.text("eval_data")
        self.row.help = {
            "": f"More settings has the evaluation set as `{shortened(typed)}`." if typed else "",
            "group": "Rows with the same value are kept together, in training or in scoring.",
            "latest": "The rows with the latest dates or numbers give the score.",
        }[kind]
        show_if(self.row.box, seen or kind)
        show_if(self._column, kind)
        if seen:
            picked = [name for its, name in self._picked if its == kind]
            likely = named_like_groups(unused) if kind == "group" else dated_columns(seen)
            names = (it for it in (*picked, *likely, *unused, *seen.names) if it in seen.names)
            set_options(self._column, {name: name for name in seen.names})
            self._column.value = next(names)
        self._draft.override("eval_data", {kind: self._column.value}, bool(kind))


class ModelPicker:
    def __init__(self, draft: Draft, editor: Editor, host: Host) -> None:
        self._draft, self._host, self._has_images = draft, host, False
        named = draft.text("model") or AUTO
        is_listed = named in self._options().values()
        if is_listed:
            draft.set("model", None)
        first = named if is_listed else _OTHER
        self._chosen = {False: first, True: first if first in (AUTO, _OTHER) else AUTO}
        """For a table without images, and for one with."""
        self._list = widgets.Dropdown(description="Model")
        self._text = widgets.Text(
            description="Id or folder", placeholder="owner/name, a folder, or $run"
        )
        self.row = Row(widgets.VBox([self._list, self._text]))
        self._choose(first)
        editor.on_choice(self._list, self._choose)
        editor.on_text(self._text, partial(draft.text, "model"), partial(draft.type_in, "model"))

    @property
    def names_one_to_tune(self) -> bool:
        chosen = self._chosen[self._has_images] or self._draft.text("model")
        return chosen != AUTO and not ModelName.of(chosen).is_cheap

    def refresh(self, has_images: bool) -> None:
        self._has_images = has_images
        self._choose(chosen := self._chosen[has_images])
        set_options(self._list, self._options())
        self._list.value = chosen
        show_if(self._text, chosen == _OTHER)
        self.row.help = self._help.get(chosen, "Any causal language model, or an encoder.")

    def _choose(self, model: str) -> None:
        self._chosen[self._has_images] = model
        self._draft.override("model", None if model == AUTO else model, model != _OTHER)

    def _options(self) -> dict[str, str]:
        host, suggested = self._host, suggest_models(self._host, sees=self._has_images)
        where = host.gpus[0] if host.gpus else "a machine without a CUDA GPU"
        self._help = {
            each.model: f"Suggested for {where}. {_TRIED[each.was_run]}" for each in suggested
        }
        self._help[AUTO] = (
            "Takes a vision-language model that fits this machine."
            if self._has_images
            else "Tries the models that suit these rows, from TF-IDF up, and keeps the best."
        )
        named = {
            f"{each.model.partition('/')[2]} · {each.remark}": each.model for each in suggested
        }
        return {"Find the best for the table": AUTO} | named | {"Another model or run…": _OTHER}
