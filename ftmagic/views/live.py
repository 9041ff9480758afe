"""Showing a run as it goes: redrawn in place in a notebook, line by line elsewhere."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ftmagic.host.runtime import current_shell
from ftmagic.records.events import RunState
from ftmagic.views.html import panel_html, progress_html
from ftmagic.views.note import Note
from ftmagic.views.panel import Verdict, build_panel
from ftmagic.views.progress import build_progress
from ftmagic.views.text import panel_text, progress_line, progress_text, verdict_text

Bundle = dict[str, str]

_NOTHING = {"text/plain": "", "text/html": ""}


def panel_bundle(state: RunState) -> Bundle:
    panel = build_panel(state)
    return {"text/plain": panel_text(panel), "text/html": panel_html(panel)}


def progress_bundle(
    state: RunState, folder: Path, variable: str | None, *, is_live: bool = True
) -> Bundle:
    progress = build_progress(state, folder, variable, is_live=is_live)
    return {"text/plain": progress_text(progress), "text/html": progress_html(progress)}


class LiveView:
    """`show` may be called at any rate. `keeps_panel` is off where the caller returns a report."""

    gap_seconds = 0.5

    def __init__(self, variable: str | None, keeps_panel: bool) -> None:
        self.variable, self.keeps_panel = variable, keeps_panel
        self.folder = Path()
        self._drawn_at = 0.0
        self._drawn_stage: object = ""

    def show(self, state: RunState) -> None:
        now = time.monotonic()
        stage = ("training", state.is_stopping) if state.training_began else state.stage.name
        is_due = stage != self._drawn_stage or now - self._drawn_at >= self.gap_seconds
        if is_due and not state.ended:
            self._drawn_at, self._drawn_stage = now, stage
            self.draw(state)

    def draw(self, state: RunState) -> None:
        raise NotImplementedError

    def close(self, state: RunState) -> None:
        """The last drawing. Without `state.ended`, the run never started and an error follows."""
        raise NotImplementedError

    def leave(self, state: RunState) -> None:
        """The last drawing of a run that goes on."""
        raise NotImplementedError


class SilentView(LiveView):
    def draw(self, state: RunState) -> None:
        pass

    close = leave = draw


class NotebookView(LiveView):
    def __init__(self, variable: str | None, keeps_panel: bool) -> None:
        super().__init__(variable, keeps_panel)
        self._outputs: dict[str, tuple[Any, Bundle]] = {}

    def draw(self, state: RunState) -> None:
        self._put("panel", panel_bundle(state))
        if state.training_began:
            self._put("progress", progress_bundle(state, self.folder, self.variable))

    def close(self, state: RunState) -> None:
        if state.ended and self.keeps_panel:
            self.draw(state)
        else:
            for slot in self._outputs:
                self._put(slot, _NOTHING)

    def leave(self, state: RunState) -> None:
        if not state.training_began and "panel" in self._outputs:
            self._put("panel", _NOTHING)
        self._put("progress", progress_bundle(state, self.folder, self.variable, is_live=False))

    def _put(self, slot: str, bundle: Bundle) -> None:
        # IPython's own `display`: on Databricks the notebook's is another function.
        from IPython.display import display

        handle, shown = self._outputs.get(slot, (None, None))
        if handle is None:
            handle = display(bundle, raw=True, display_id=True)
        elif bundle != shown:  # a redraw folds whatever the reader has opened
            handle.update(bundle, raw=True)
        self._outputs[slot] = handle, bundle


class TerminalView(LiveView):
    gap_seconds = 10

    def __init__(self, variable: str | None, keeps_panel: bool, results: TextIO) -> None:
        super().__init__(variable, keeps_panel)
        self._results = results
        self._last_line = ""
        self._panel_is_out = not keeps_panel

    def draw(self, state: RunState) -> None:
        if state.training_began:
            self._print_panel(state)
            line = progress_line(build_progress(state, self.folder, self.variable, is_live=True))
        else:
            line = verdict_text(build_panel(state).verdict)
        if line != self._last_line:
            self._last_line = line
            print(line, file=sys.stderr, flush=True)

    def close(self, state: RunState) -> None:
        if state.ended:
            self._print_panel(state)
        if state.training_began:
            self.leave(state)

    def leave(self, state: RunState) -> None:
        summary = progress_text(build_progress(state, self.folder, self.variable))
        print(f"\n{summary}", file=self._results, flush=True)

    def _print_panel(self, state: RunState) -> None:
        if not self._panel_is_out:
            self._panel_is_out = True
            print(f"\n{panel_text(build_panel(state))}\n", file=self._results, flush=True)


@contextmanager
def working(word: str, sentence: str) -> Iterator[None]:
    """For what takes a while in this process, and has no steps to count."""
    note = Note(Verdict("busy", word, sentence))
    if not has_front_end():
        print(note, file=sys.stderr, flush=True)
        yield
        return
    from IPython.display import display

    handle = display(note, display_id=True)
    try:
        yield
    finally:
        handle.update(_NOTHING, raw=True)


def has_front_end() -> bool:
    # Not by the class's name, which is another on Databricks and on Colab.
    return getattr(current_shell(), "kernel", None) is not None


def view_for_here(variable: str | None, keeps_panel: bool) -> LiveView:
    if has_front_end():
        return NotebookView(variable, keeps_panel)
    return TerminalView(variable if current_shell() else None, keeps_panel, sys.stdout)
