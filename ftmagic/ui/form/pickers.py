"""Choosing the rows' source, what the model learns from, and the model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ftmagic.api.views.widgets import show_if
from ftmagic.data.files import file_kind, is_markdown
from ftmagic.data.guessing import sheets_of
from ftmagic.data.readers.objects import describe_table, tables_in
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.preflight.planning.cards import suggest_models
from ftmagic.recipe.sources import TABLE_PREFIX, matching_paths, source_kind
from ftmagic.recipe.values import rewards_among
from ftmagic.recipe.writing import Variable
from ftmagic.records.host import Host
from ftmagic.records.ladder import AUTO
from ftmagic.ui.form.draft import Draft, likeliest_table
from ftmagic.ui.form.editor import BackgroundTask, Editor
from ftmagic.ui.form.fields import Row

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
        if tuple(options.items()) != self._variable.options:
            self._variable.options = tuple(options.items())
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
            self._extent, help="Tuning all weights takes about 16 bytes for each."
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


class ModelPicker:
    def __init__(self, draft: Draft, editor: Editor, host: Host) -> None:
        self._host, self._has_images = host, False
        options = self._options()
        chosen = draft.text("model") or next(iter(options.values()))
        if chosen in options.values():
            draft.set("model", None)
        else:
            chosen = _OTHER

        def choose(model: str) -> None:
            draft.override("model", model, model != _OTHER)

        choose(chosen)
        self._choose = choose
        self._list = widgets.Dropdown(
            description="Model", options=list(options.items()), value=chosen
        )
        self._text = widgets.Text(
            description="Id or folder", placeholder="owner/name, a folder, or $run"
        )

        self.row = Row(widgets.VBox([self._list, self._text]))
        editor.on_choice(self._list, choose)
        editor.on_text(self._text, partial(draft.text, "model"), partial(draft.type_in, "model"))

    def _options(self) -> dict[str, str]:
        host, suggested = self._host, suggest_models(self._host, sees=self._has_images)
        where = host.gpus[0] if host.gpus else "a machine without a CUDA GPU"
        self._help = {
            each.model: f"Suggested for {where}. {_TRIED[each.was_run]}" for each in suggested
        }
        named = {
            f"{each.model.partition('/')[2]} · {each.remark}": each.model for each in suggested
        }
        self._help[AUTO] = "Tries TF-IDF, embedders and more in turn, and keeps the best."
        return named | {
            "Find the best for the table": AUTO,
            "Another Hub id, folder or run…": _OTHER,
        }

    def refresh(self, has_images: bool) -> None:
        is_other = self._list.value == _OTHER
        if has_images != self._has_images:
            self._has_images = has_images
            self._list.options = list((options := self._options()).items())
            self._list.value = _OTHER if is_other else next(iter(options.values()))
            self._choose(self._list.value)
        show_if(self._text, is_other)
        self.row.help = self._help.get(
            self._list.value, "Any causal language model, or an encoder."
        )
