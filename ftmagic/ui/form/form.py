"""The form as a whole: its layout, its buttons, and keeping every part in line with the draft."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from ftmagic.api.finetune import carry_out
from ftmagic.api.run import RunError
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.live import NOTHING, Bundle, LiveView
from ftmagic.api.views.rendering import Note, render, snippet
from ftmagic.api.views.widgets import Monitor, Stage, StopButton, class_if, joined, show_if
from ftmagic.host.helper import child_environment
from ftmagic.host.survey import survey_host
from ftmagic.messages import Finding, counted, listing
from ftmagic.preflight.planning.cards import CARDS
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.events import Goal, RunState
from ftmagic.ui.form.column_picker import ColumnPicker
from ftmagic.ui.form.draft import NAME, Draft
from ftmagic.ui.form.editor import Editor, attempt
from ftmagic.ui.form.fields import FIRST, Field, Folded, Row, schema_fields
from ftmagic.ui.form.pickers import SHEET, SOURCE, MethodPicker, ModelPicker, SourcePicker
from ftmagic.ui.form.token_preview import TokenPreview

_GOALS: dict[Goal, str] = {
    "plan": "Decide everything that needs no weights",
    "check": "Load the model and run two trial steps",
    "train": "Check, then train in the background",
}

_KEYS_BY_ID = {"columns": "columns", "data-unreadable": SOURCE}
_OPTION_AS_YAML = re.compile(r": `data: \{source: FILE, (\w+): .*\}`")


class _Job(Monitor):
    gives_way = False

    def __init__(self, keep: Callable[[Bundle], None], on_end: Callable[[RunState], None]) -> None:
        super().__init__(keep)
        self._on_end = on_end

    def hand_over(self, state: RunState) -> LiveView:
        return self

    def close(self, state: RunState) -> None:
        super().close(state)
        self._on_end(state)

    def leave(self, state: RunState) -> None:
        super().leave(state)
        self._on_end(state)


class Actions:
    def __init__(self, draft: Draft, editor: Editor, keep: Callable[[Bundle], None]) -> None:
        self._draft, self._editor, self._keep = draft, editor, keep
        self._job: _Job | None = None
        self.cell = ""
        """As it stood when the last job began."""
        self._planned_for: str | None = None
        self._outcome = ""
        self._findings: list[Finding] = []
        self._buttons = {
            goal: widgets.Button(description=goal.capitalize(), tooltip=help)
            for goal, help in _GOALS.items()
        }
        self._buttons["train"].button_style = "primary"
        for goal, button in self._buttons.items():
            button.on_click(lambda _, goal=goal: editor.apply(partial(self._start, goal)))
        self._stop = StopButton(lambda: self._job.stop() if self._job else None)
        self._status = widgets.HTML().add_class("ftm-note")
        cards = {"this machine": ""} | {card.name: key for key, card in CARDS.items()}
        self._card = widgets.Dropdown(description="Plan for", options=cards)
        editor.on_choice(self._card, lambda _: None)
        self.card_row = Row(
            self._card, help="Plan can also tell whether it fits a GPU that is not here."
        )
        controls = [*self._buttons.values(), self._stop.widget, self._status]
        self.box = widgets.HBox(controls).add_class("ftm-row").add_class("ftm-actions")
        self.results = widgets.VBox().add_class("ftm-results")

    @property
    def is_outdated(self) -> bool:
        is_same_card = self._planned_for in (None, self._card.value)
        return bool(self.cell) and not (is_same_card and self.cell == self._draft.cell())

    @property
    def findings(self) -> list[Finding]:
        """The findings of the last job, for as long as the form says what it said then."""
        return [] if self.is_outdated else self._findings

    def refresh(self, obstacle: str) -> None:
        for button in self._buttons.values():
            button.disabled = bool(self._job or obstacle)
        self._stop.widget.disabled = not self._job
        if not self._job:
            self._stop.reset()
        below = "What stands below is of earlier settings." if self.is_outdated else self._outcome
        self._status.value = snippet("quiet", f"{obstacle} {below}".strip())
        class_if(self.results, "ftm-outdated", self.is_outdated and not self._job)

    def _start(self, goal: Goal) -> None:
        if self._job or self._draft.mistakes():  # the notebook's variables may have changed
            return
        recipe, name, cell = self._draft.read(), self._draft.name, self._draft.cell()
        job = _Job(self._keep, lambda state: self._editor.apply(partial(self._end, job, state)))
        self._job, self.cell, self._outcome, self._findings = job, cell, "", []
        self._planned_for = self._card.value if goal == "plan" else None
        self.results.children = (job.progress, job.panel)
        self._keep(NOTHING)
        order = job, recipe, goal, name, self._planned_for or None
        threading.Thread(target=self._work, args=order, daemon=True).start()

    def _work(self, job: _Job, recipe: Recipe, goal: Goal, name: str, gpu: str | None) -> None:
        def work() -> None:
            # The results show a failure. Stop arrives as an interrupt.
            with suppress(RunError, KeyboardInterrupt):
                variables = self._draft.variables if goal == "train" else None
                options = {"background": goal == "train"}
                carry_out(recipe, goal, name, job, gpu=gpu, variables=variables, **options)

        if failures := attempt(work)[1]:
            note = Note(Verdict("error", "Will not work", "Nothing was started."), failures)
            job.put(job.panel, NOTHING | {"text/html": note._repr_html_()})
            self._editor.apply(partial(self._fail, job, failures))

    def _end(self, job: _Job, state: RunState) -> None:
        if job is self._job:
            self._job = None
            self._findings = [each for each in state.findings if each.level in ("error", "warning")]
            self._outcome = _outcome(state)

    def _fail(self, job: _Job, failures: list[Finding]) -> None:
        if self._job in (job, None):
            self._job, self._findings, self._outcome = None, failures, ""


def _outcome(state: RunState) -> str:
    if state.status == "finished":
        return f"The result is in `{state.name}`." if state.goal == "train" else ""
    if state.status == "failed":
        return "It failed. The cause stands below."
    return "Stopped. Train resumes it." if state.ended and state.ended.adapter else "Stopped."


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
        text = cell + (
            f"\nWhat follows is of this earlier cell:\n{earlier}" if earlier != cell else ""
        )
        html = render("form.html", cell=cell, earlier=earlier)
        return joined({"text/plain": text, "text/html": html}, self._result)
