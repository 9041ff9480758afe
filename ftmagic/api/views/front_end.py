"""Who is looking, and how a run is shown to each: as lines in a log, or in a cell's outputs."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from IPython import display as ipython  # on Databricks the notebook's `display` is another

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.live import NOTHING, Bundle, LiveView, Messenger
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_line, progress_view
from ftmagic.api.views.rendering import Note, View, verdict_text
from ftmagic.host.survey import current_shell, detect_runtime, read_signals
from ftmagic.messages import roughly
from ftmagic.recipe.values import OFF_WORDS
from ftmagic.records.events import RunState

# Lines thin out as a run goes on, since Databricks keeps only 50,000 characters of a cell's text.
_SHORTEST_GAP, _GAP_SHARE, _LONGEST_GAP = 10, 0.05, 1800

_REDRAW_SECONDS, _LINE_SECONDS = 0.5, 30


class LineView(LiveView):
    def __init__(self, keeps_panel: bool, results: TextIO, lines: TextIO) -> None:
        super().__init__(keeps_panel)
        self._results, self._lines = results, lines
        self._began, self._last_line = time.monotonic(), ""
        self._panel_is_out = not keeps_panel

    def draw(self, state: RunState) -> None:
        gap = _GAP_SHARE * (time.monotonic() - self._began)
        self.gap_seconds = min(max(gap, _SHORTEST_GAP), _LONGEST_GAP)
        if state.training_began:
            if not state.is_choosing:  # the panel is the winner's
                self._put_panel_once(state)
            line = progress_line(state)
        else:
            line = verdict_text(panel_view(state).verdict)
        if line != self._last_line:
            self._last_line = line
            print(line, file=self._lines, flush=True)

    def close(self, state: RunState) -> None:
        if state.ended:
            self._put_panel_once(state)
        if state.training_began:
            self.leave(state)

    def leave(self, state: RunState) -> None:
        summary = repr(progress_view(state, self.folder))
        print(f"\n{summary}", file=self._results, flush=True)

    def put_panel(self, state: RunState) -> None:
        print(f"\n{panel_view(state)!r}\n", file=self._results, flush=True)

    def _put_panel_once(self, state: RunState) -> None:
        if not self._panel_is_out:
            self._panel_is_out = True
            self.put_panel(state)


class NotebookView(LiveView):
    """Redrawn in place, for as long as the cell runs."""

    def __init__(self, keeps_panel: bool) -> None:
        super().__init__(keeps_panel)
        self._handles: dict[str, Any] = {}
        self._messenger = Messenger()

    def draw(self, state: RunState) -> None:
        self._put("panel", panel_view(state).bundle, surely=bool(state.ended))
        if state.training_began and "panel" in self._handles:
            progress = progress_view(state, self.folder, "interrupt").bundle
            self._put("progress", progress, surely=bool(state.ended))

    def close(self, state: RunState) -> None:
        if state.ended and self.keeps_panel:
            self.draw(state)
        else:
            self._clear()

    def leave(self, state: RunState) -> None:
        if "panel" in self._handles:
            self._put("panel", panel_view(state).bundle if state.training_began else NOTHING)
        self._put("progress", progress_view(state, self.folder).bundle)

    def hand_over(self, state: RunState) -> LiveView:
        from ftmagic.api.views.widgets import open_monitor

        self._clear()
        return open_monitor(state, self.folder)

    def _clear(self) -> None:
        for slot in self._handles:
            self._put(slot, NOTHING)

    def _put(self, slot: str, bundle: Bundle, *, surely: bool = True) -> None:
        def deliver(bundle: Bundle) -> None:
            if slot in self._handles:
                self._handles[slot].update(bundle, raw=True)
            else:
                self._handles[slot] = ipython.display(bundle, raw=True, display_id=True)

        self._messenger.send(slot, bundle, deliver, surely=surely)


class JobView(LineView):
    """The view for a notebook that no one watches: plain lines, and the panel and the result once
    each."""

    def put_panel(self, state: RunState) -> None:
        ipython.display(panel_view(state).bundle, raw=True)

    def leave(self, state: RunState) -> None:
        ipython.display(progress_view(state, self.folder).bundle, raw=True)


def has_front_end() -> bool:
    # Not by the class's name, which is another on Databricks and on Colab.
    return getattr(current_shell(), "kernel", None) is not None


def is_watched() -> bool:
    """Whether a person is at the notebook, who could see a redraw or press a button."""
    if not has_front_end():
        return False
    if stated := os.environ.get("FTMAGIC_HEADLESS"):
        return stated.lower() in ("0", *OFF_WORDS)
    runtime = detect_runtime(read_signals())
    if runtime.name != "local":
        return not runtime.job
    # papermill and nbconvert give no sign but this: they will not answer `input()`.
    request = current_shell().kernel.get_parent().get("content", {})
    return bool(request.get("allow_stdin", True))


def view_for_here(keeps_panel: bool) -> LiveView:
    if not has_front_end():
        return LineView(keeps_panel, sys.stdout, sys.stderr)

    if is_watched():
        return NotebookView(keeps_panel)
    return JobView(keeps_panel, sys.stdout, sys.stdout)


def announce(note: View) -> None:
    """Show a note beside a result, and not in its place."""
    if has_front_end():
        from IPython.display import display

        display(note)
    else:
        print(note, file=sys.stderr, flush=True)


@contextmanager
def interruptible(consequence: str = "") -> Iterator[None]:
    """An interrupt stays one, and shows as a line in place of a traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        line = f"KeyboardInterrupt: The call was interrupted. {consequence}".strip()
        if not hasattr(interrupt, "_render_traceback_"):
            vars(interrupt)["_render_traceback_"] = lambda: [line]
        raise


@contextmanager
def working(word: str, sentence: str) -> Iterator[Callable[[int, int, str], None]]:
    """Show a slow task of this process. The task may tell how many of how many things are done."""
    note, handle, told_at = Note(Verdict("busy", word, sentence)), None, time.monotonic()
    stream, first = sys.stdout if has_front_end() else sys.stderr, None

    def count(done: int, total: int, things: str) -> None:
        nonlocal told_at, first
        now = time.monotonic()
        since, before = first = first or (now, done)
        if (
            now - told_at < (_REDRAW_SECONDS if handle else _LINE_SECONDS)
            or not before < done < total
        ):
            return
        left, told_at = roughly((total - done) * (now - since) / (done - before)), now
        told = Note(
            Verdict("busy", word, f"{done:,} of {total:,} {things}, {left} left.", done / total)
        )
        handle.update(told) if handle else print(told, file=stream, flush=True)

    if is_watched():
        from IPython.display import display

        handle = display(note, display_id=True)
    else:
        print(note, file=stream, flush=True)
    try:
        yield count
    finally:
        if handle:
            handle.update(NOTHING, raw=True)
