"""The form's buttons, and the job that one of them has started."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import ipywidgets as widgets

from ftmagic.api.finetune import carry_out
from ftmagic.api.run import RunError
from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.live import NOTHING, Bundle, LiveView
from ftmagic.api.views.rendering import Note, snippet
from ftmagic.api.views.widgets import Monitor, StopButton, class_if
from ftmagic.messages import Finding
from ftmagic.preflight.planning.cards import CARDS
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.events import Goal, RunState
from ftmagic.ui.form.draft import Draft
from ftmagic.ui.form.editor import Editor, attempt
from ftmagic.ui.form.fields import Row

_GOALS: dict[Goal, str] = {
    "plan": "Decide everything that needs no weights",
    "check": "Load the model and run two trial steps",
    "train": "Check, then train in the background",
}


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
    def __init__(
        self,
        draft: Draft,
        editor: Editor,
        keep: Callable[[Bundle], None],
        on_trained: Callable[[], None],
    ) -> None:
        self._draft, self._editor, self._keep, self._on_trained = draft, editor, keep, on_trained
        self._stamp: object = None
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
            self._card, help="Plan can also tell whether the run fits a GPU that is not here."
        )
        controls = [*self._buttons.values(), self._stop.widget, self._status]
        self.box = widgets.HBox(controls).add_class("ftm-row").add_class("ftm-actions")
        self.results = widgets.VBox().add_class("ftm-results")

    @property
    def why_outdated(self) -> str:
        """Empty while the last job's results hold."""
        if not self.cell:
            return ""
        if self.cell != self._draft.cell() or self._planned_for not in (None, self._card.value):
            return "The result below is from earlier settings."
        is_same = self._stamp == self._draft.data_stamp()
        return "" if is_same else "The table has changed since the result below."

    @property
    def findings(self) -> list[Finding]:
        """The findings of the last job, for as long as the form says what it said then."""
        return [] if self.why_outdated else self._findings

    def forget_findings(self) -> None:
        self._findings = []

    def refresh(self, obstacle: str, can_try_again: bool) -> None:
        """A fault that only trying has shown may have gone, so Plan and Check can look again."""
        for goal, button in self._buttons.items():
            is_held = obstacle and (goal == "train" or not can_try_again)
            button.disabled = bool(self._job or is_held)
        self._stop.widget.disabled = not self._job
        if not self._job:
            self._stop.reset()
        below = self.why_outdated or self._outcome
        self._status.value = snippet("quiet", f"{obstacle} {below}".strip())
        class_if(self.results, "ftm-outdated", self.why_outdated and not self._job)

    def _start(self, goal: Goal) -> None:
        if self._job or self._draft.mistakes():  # the notebook's variables may have changed
            return
        self._draft.look_again()
        self._stamp = self._draft.data_stamp()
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
            if state.goal == "train":
                self._on_trained()

    def _fail(self, job: _Job, failures: list[Finding]) -> None:
        if self._job in (job, None):
            self._job, self._findings, self._outcome = None, failures, ""


def _outcome(state: RunState) -> str:
    if state.status == "finished":
        return f"The result is in `{state.name}`." if state.goal == "train" else ""
    if state.status == "failed":
        return "It failed. The cause is shown below."
    return "Stopped. Train resumes it." if state.ended and state.ended.adapter else "Stopped."
