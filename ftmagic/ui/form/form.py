"""The form as a whole: its layout, and keeping every part in line with the draft."""

import re
from collections import defaultdict
from collections.abc import Iterator

import ipywidgets as widgets

from ftmagic.api.views.live import NOTHING, Bundle
from ftmagic.api.views.rendering import render, snippet
from ftmagic.api.views.widgets import (
    LateOutput,
    Stage,
    joined,
    show_if,
)
from ftmagic.host.helper import child_environment
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, counted, listing
from ftmagic.methods import METHODS
from ftmagic.ui.form.actions import Actions
from ftmagic.ui.form.column_picker import ColumnPicker
from ftmagic.ui.form.draft import NAME, Draft
from ftmagic.ui.form.editor import Editor
from ftmagic.ui.form.fields import FIRST, Field, Folded, Row, schema_fields
from ftmagic.ui.form.pickers import (
    SHEET,
    SOURCE,
    MethodPicker,
    ModelPicker,
    SourcePicker,
    SplitPicker,
)
from ftmagic.ui.form.row_preview import RowPreview

_KEYS_BY_ID = {"columns": "columns", "data-unreadable": SOURCE}
_OPTION_AS_YAML = re.compile(r": `data: \{source: FILE, (\w+): .*\}`")


class Form:
    def __init__(self, draft: Draft) -> None:
        child_environment(None)  # Colab gives its secrets to a running cell, and not to a thread
        self.draft = draft
        self.editor = editor = Editor(self._refresh, lambda: self._show_cell(can_insert=False))
        self._result, self._kept_cell = NOTHING, ""
        self._columns = ColumnPicker(draft, editor)
        self._source = SourcePicker(draft, editor, self._read_again)
        self._model = ModelPicker(draft, editor, host := survey_host())
        self._split = SplitPicker(draft, editor)
        self._method = MethodPicker(draft, editor)
        self._preview = RowPreview(draft, editor, host)
        self._fields = {path: Field(path, each, draft, editor) for path, each in schema_fields()}
        self._more = Folded(
            [f for path, f in self._fields.items() if path not in FIRST], draft, editor
        )
        self._actions = Actions(draft, editor, self._keep, self._offer_the_copy)
        self._late: LateOutput | None = None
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
            self._late = LateOutput()

    def look_again(self) -> None:
        """A cell has run, and may have changed the table."""
        self.editor.apply(self.draft.look_again)

    def _read_again(self) -> None:
        self._columns.look.forget()
        self._actions.forget_findings()

    def _offer_the_copy(self) -> None:
        """After a reload the saved copy can no longer be changed, so a later cell shows it."""
        if self._late:
            self._late.offer(self._copy())

    def _layout(self) -> widgets.VBox:
        def heading(number: int, title: str) -> widgets.HTML:
            return widgets.HTML(snippet("heading", number, title))

        return widgets.VBox(
            [
                heading(1, "Table"),
                *(row.box for row in self._source.rows),
                self._columns.box,
                self._preview.box,
                heading(2, "Task"),
                self._method.row.box,
                self._columns.shape_row.box,
                *(self._rows[path].box for path in FIRST[:-1]),
                self._split.row.box,
                heading(3, "Model"),
                *(self._rows[path].box for path in ("model", "lora", FIRST[-1], NAME)),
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
        self._split.refresh(self._columns.look.answer, self._columns.unused)
        self._model.refresh(self._columns.has_images)
        self._show_what_applies()
        for field in self._fields.values():
            field.refresh()
        self._preview.refresh(self._columns.look.answer, self._columns.has_images)
        has_source = self.draft.get(SOURCE) is not None
        mistakes = [each for each in self.draft.mistakes() if has_source or each.key != "data"]
        mistakes += self._columns.mistakes()
        remarks = list(self._remarks())
        self._place([*mistakes, *remarks, *self.draft.remarks()])
        found = {each.message for each in remarks if each.level == "error" and each.key != SHEET}
        if mistakes or found:
            obstacle = f"{counted(len(mistakes or found), 'mistake')} to mend first."
        elif not has_source:
            obstacle = "Choose the data first."
        elif any(each.key == SHEET for each in remarks):
            obstacle = "Choose the sheet first."
        else:
            obstacle = "Reading the first rows…" if self._columns.look.is_busy else ""
        self._actions.refresh(obstacle, can_try_again=bool(found and not mistakes))
        self._show_cell(can_insert=not obstacle)
        self._drop.description = f"Remove {listing(unknown := self.draft.unknown_keys())}"
        show_if(self._drop, unknown)
        if self.draft.cell() != self._kept_cell:
            self.stage.keep(self._copy())

    def _show_what_applies(self) -> None:
        """A field that holds a value stays in sight."""
        draft, takes_answers = self.draft, METHODS[self.draft.method].is_supervised
        applies = {
            "teacher": takes_answers,
            "labels": draft.body("teacher") or draft.text("answers") in ("label", "tags"),
            "rewards": draft.takes("rewards"),
            "lora": self._model.names_one_to_tune,
        }
        for key, is_due in applies.items():
            show_if(self._rows[key].box, is_due or draft.body(key))

    def _show_cell(self, *, can_insert: bool) -> None:
        """While something is being typed the cell is behind, and must not be inserted."""
        with self.editor.lock:
            self._cell.value = snippet("cell", self.draft.cell(), can_insert)

    def _remarks(self) -> Iterator[Finding]:
        """What trying the recipe has shown, each with the key that is at fault."""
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
                elif key := each.key or self._key_at_fault(each) or usual_key:
                    yield each.model_copy(update={"key": key})

    def _key_at_fault(self, finding: Finding) -> str | None:
        """A key that has a value, and that the finding's id or its message names."""
        if finding.id in _KEYS_BY_ID:
            return _KEYS_BY_ID[finding.id]
        named = ["chat_template"] if finding.id.startswith("chat-template") else []
        named += re.findall(r"`(\w+)[:`]", finding.message)
        return next((key for key in named if key in self._fields and self.draft.body(key)), None)

    def _place(self, findings: list[Finding]) -> None:
        rows = self._rows | ({"columns": self._columns.row} if self._columns.look.answer else {})
        rows |= {"eval_data": self._split.row} if self.draft.is_overridden("eval_data") else {}
        rows |= {SHEET: self._source.sheet_row} if self._source.has_sheets else {}
        placed: dict[Row, dict[str, Finding]] = defaultdict(dict)
        for finding in findings:
            parts = [part for part in (finding.key or "").split(".") if not part.isdigit()]
            paths = (".".join(parts[:end]) for end in range(len(parts), -1, -1))
            placed[next(rows[path] for path in paths if path in rows)][finding.message] = finding
        for row in {
            *self._rows.values(),
            self._columns.row,
            self._source.sheet_row,
            self._split.row,
        }:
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
        text = cell + (
            f"\nWhat follows is of this earlier cell:\n{earlier}" if earlier != cell else ""
        )
        html = render("form.html", cell=cell, earlier=earlier)
        return joined({"text/plain": text, "text/html": html}, self._result)
