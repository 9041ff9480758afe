"""The form as a whole: its layout, and keeping every part in line with the draft."""

import re
from collections import defaultdict
from collections.abc import Iterator

import ipywidgets as widgets

from ftmagic.api.views.live import NOTHING, Bundle
from ftmagic.api.views.rendering import render, snippet
from ftmagic.api.views.widgets import Stage, joined, show_if
from ftmagic.host.subprocesses import child_environment
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, counted, listing
from ftmagic.ui.form.actions import Actions
from ftmagic.ui.form.column_picker import ColumnPicker
from ftmagic.ui.form.draft import NAME, Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import FIRST, Field, Row, schema_fields
from ftmagic.ui.form.folded import Folded
from ftmagic.ui.form.method_picker import MethodPicker
from ftmagic.ui.form.model_picker import ModelPicker
from ftmagic.ui.form.source_picker import SHEET, SOURCE, SourcePicker
from ftmagic.ui.form.token_preview import TokenPreview

_KEYS_BY_ID = {"columns": "columns", "data-unreadable": SOURCE}
_OPTION_AS_YAML = re.compile(r": `data: \{source: FILE, (\w+): .*\}`")


class Form:
    def __init__(self, draft: Draft) -> None:
        child_environment(None)  # Colab gives its secrets to a running cell, and not to a thread
        self.draft = draft
        self.editor = editor = Editor(self._refresh, lambda: self._show_cell(can_insert=False))
        self._result, self._kept_cell = NOTHING, ""
        self._columns = ColumnPicker(draft, editor)
        self._source = SourcePicker(draft, editor, self._columns.look.forget)
        self._model = ModelPicker(draft, editor, survey_host())
        self._method = MethodPicker(draft, editor)
        self._preview = TokenPreview(draft, editor)
        self._fields = {path: Field(path, each, draft, editor) for path, each in schema_fields()}
        self._more = Folded(
            [f for path, f in self._fields.items() if path not in FIRST], draft, editor
        )
        self._actions = Actions(draft, editor, self._keep)
        name = widgets.Text(description="Name", placeholder="run")
        editor.on_text(name, lambda: draft.text(NAME), lambda text: draft.set(NAME, text.strip()))
        self._rows: dict[str, Row] = {
            **self._fields,
            "data": self._source.row,
            "model": self._model.row,
            "method": self._method.row,
            "lora": self._method.extent_row,
            NAME: Row(name, help="The variable that gets the run."),
            "": Row(),
        }
        self._cell, self._drop = widgets.HTML(), widgets.Button().add_class("ftm-alone")
        self._drop.on_click(lambda _: editor.apply(draft.drop_unknown_keys))
        self.stage = Stage(self._layout(), self._actions.results)
        editor.apply()

    def display(self) -> None:
        with self.editor.lock:
            self.stage.display(self._copy())

    def _layout(self) -> widgets.VBox:
        def heading(number: int, title: str) -> widgets.HTML:
            return widgets.HTML(snippet("heading", number, title))

        return widgets.VBox(
            [
                heading(1, "Data"),
                *(row.box for row in self._source.rows),
                self._method.row.box,
                self._columns.box,
                heading(2, "Model"),
                self._model.row.box,
                *(self._fields[path].box for path in FIRST[:1]),
                self._preview.box,
                heading(3, "Training"),
                *(self._rows[path].box for path in (*FIRST[1:], "lora", NAME)),
                self._actions.card_row.box,
                self._more.box,
                self._rows[""].box,
                self._drop,
                self._cell,
                self._actions.box,
            ]
        ).add_class("ftm-form")

    def _refresh(self) -> None:
        self._source.refresh()
        self._columns.refresh()
        self._method.refresh()
        show_if(
            self._fields["rewards"].box, self.draft.takes("rewards") or self.draft.body("rewards")
        )
        self._model.refresh(self._columns.has_images)
        for field in self._fields.values():
            field.refresh()
        self._preview.refresh(self._columns.look.answer)
        has_source = self.draft.get(SOURCE) is not None
        mistakes = [each for each in self.draft.mistakes() if has_source or each.key != "data"]
        mistakes += self._columns.mistakes()
        remarks = list(self._remarks())
        self._place([*mistakes, *remarks, *self.draft.remarks()])
        if mistakes:
            obstacle = f"{counted(len(mistakes), 'mistake')} to mend first."
        elif not has_source:
            obstacle = "Choose the data first."
        elif any(each.key == SHEET for each in remarks):
            obstacle = "Choose the sheet first."
        else:
            obstacle = "Reading the first rows…" if self._columns.look.is_busy else ""
        self._actions.refresh(obstacle)
        self._show_cell(can_insert=not obstacle)
        self._drop.description = f"Remove {listing(unknown := self.draft.unknown_keys())}"
        show_if(self._drop, unknown)
        if self.draft.cell() != self._kept_cell:
            self.stage.keep(self._copy())

    def _show_cell(self, *, can_insert: bool) -> None:
        """While something is being typed the cell is behind, and must not be inserted."""
        with self.editor.lock:
            self._cell.value = snippet("cell", self.draft.cell(), can_insert)

    def _remarks(self) -> Iterator[Finding]:
        """What trying the recipe has shown. It may be outdated, so it is not a mistake."""
        for usual_key, findings in (
            (SOURCE, self._columns.look.failures),
            ("model", self._preview.look.failures),
            (None, self._actions.findings),
        ):
            for each in findings:
                option = _OPTION_AS_YAML.search(each.fix)
                if option and usual_key == SOURCE:  # whose options have controls here
                    fix = each.fix.replace(option[0], "")
                    yield each.model_copy(update={"key": f"data.{option[1]}", "fix": fix})
                elif key := each.key or _KEYS_BY_ID.get(each.id) or usual_key:
                    yield each.model_copy(update={"key": key})

    def _place(self, findings: list[Finding]) -> None:
        rows = self._rows | ({"columns": self._columns.row} if self._columns.look.answer else {})
        rows |= {SHEET: self._source.sheet_row} if self._source.has_sheets else {}
        placed: dict[Row, dict[str, Finding]] = defaultdict(dict)
        for finding in findings:
            parts = [part for part in (finding.key or "").split(".") if not part.isdigit()]
            paths = (".".join(parts[:end]) for end in range(len(parts), -1, -1))
            placed[next(rows[path] for path in paths if path in rows)][finding.message] = finding
        for row in {*self._rows.values(), self._columns.row, self._source.sheet_row}:
            row.say(list(placed[row].values()))
        show_if(self._rows[""].box, placed[self._rows[""]])
        wrong = [
            row for row, said in placed.items() if any(f.level == "error" for f in said.values())
        ]
        self._more.refresh(wrong)

    def _keep(self, result: Bundle) -> None:
        with self.editor.lock:
            self._result = result
            self.stage.keep(self._copy())

    def _copy(self) -> Bundle:
        self._kept_cell = cell = self.draft.cell()
        earlier = self._actions.cell if self._result is not NOTHING else cell
        text = cell + f"\nWhat follows is of this earlier cell:\n{earlier}" * (earlier != cell)
        html = render("form.html", cell=cell, earlier=earlier)
        return joined({"text/plain": text, "text/html": html}, self._result)
