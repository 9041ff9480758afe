"""A run in widgets, which a thread can redraw after the cell has ended, with a Stop button."""

import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ipywidgets as widgets

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.late import LateOutput
from ftmagic.api.views.live import NOTHING, Bundle, LiveView, Messenger
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_view
from ftmagic.api.views.rendering import Note
from ftmagic.api.views.widgets import Stage, joined, show_if
from ftmagic.records.events import RunState

_COPY_SECONDS = 20
# The folder may be a mount, and is looked at for as long as the run goes on.
_POLL_SECONDS = 0.2


class Monitor(LiveView):
    """Stop reaches whoever follows the run as an interrupt, and so does what one would do.

    `keep` is given a static copy of what is shown, now and then and at the end.
    """

    def __init__(self, keep: Callable[[Bundle], None]) -> None:
        super().__init__(keeps_panel=True)
        self.progress, self.panel = widgets.HTML(), widgets.HTML()
        self._keep, self._kept_at, self._kept_a_chart = keep, time.monotonic(), False
        self._messenger, self._stop = Messenger(), threading.Event()

    def stop(self) -> None:
        self._stop.set()

    def show(self, state: RunState) -> None:
        super().show(state)
        if self._stop.wait(0 if state.stage.name == "reading" else _POLL_SECONDS):
            self._stop.clear()
            raise KeyboardInterrupt

    def draw(self, state: RunState) -> None:
        is_last = bool(state.ended)
        self.put(self.panel, panel_view(state).bundle, surely=is_last)
        if state.training_began:
            progress = progress_view(state, self.folder, "button").bundle
            self.put(self.progress, progress, surely=is_last)
        has_a_first_chart = len(state.steps) > 1 and not self._kept_a_chart
        if is_last or has_a_first_chart or time.monotonic() - self._kept_at > _COPY_SECONDS:
            self._keep_copy(state)

    def close(self, state: RunState) -> None:
        if state.ended:
            self.draw(state)
        else:
            self.put(self.panel, NOTHING)

    def leave(self, state: RunState) -> None:
        self.put(self.progress, progress_view(state, self.folder).bundle)
        self._keep_copy(state)

    def _keep_copy(self, state: RunState) -> None:
        self._kept_at, self._kept_a_chart = time.monotonic(), len(state.steps) > 1
        self._messenger.send("copy", self.copy_of(state), self._keep, surely=True)

    def copy_of(self, state: RunState) -> Bundle:
        has_panel = state.ended or state.training_began
        has_progress = state.training_began or (state.goal == "train" and not state.ended)
        return joined(
            progress_view(state, self.folder).bundle if has_progress else NOTHING,
            panel_view(state).bundle if has_panel else NOTHING,
        )

    def put(self, widget: widgets.HTML, bundle: Bundle, *, surely: bool = True) -> None:
        deliver = partial(setattr, widget, "value")
        self._messenger.send(widget.model_id, bundle["text/html"], deliver, surely=surely)


class _CellMonitor(Monitor):
    def __init__(self) -> None:
        super().__init__(lambda copy: self.stage.keep(copy))
        self._button = StopButton(self.stop).widget
        self.stage = Stage(self._button, self.progress, self.panel)
        self._late = LateOutput()

    def close(self, state: RunState) -> None:
        super().close(state)
        self._hide_button()
        if state.ended:
            label = f"`{state.name}/{self.folder.name}`, which ran in the background, has ended."
            heading = Note(Verdict("quiet", "Meanwhile", label)).bundle
            self._late.offer(joined(heading, progress_view(state, self.folder).bundle))

    def leave(self, state: RunState) -> None:
        super().leave(state)
        self._hide_button()

    def _hide_button(self) -> None:
        self._messenger.send("button", False, partial(show_if, self._button), surely=True)


def open_monitor(state: RunState, folder: Path) -> Monitor:
    monitor = _CellMonitor()
    monitor.folder = folder
    monitor.stage.display(monitor.copy_of(state))
    return monitor


class StopButton:
    """A press is an interrupt to whoever follows the run, who passes over a double click."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop, self.widget = stop, widgets.Button().add_class("ftm-stop")
        self.widget.on_click(self._press)
        self.reset()

    def reset(self) -> None:
        self.widget.description = "Stop"
        self.widget.tooltip = "Finish this step, save a checkpoint and stop"

    def _press(self, button: object) -> None:
        self.widget.description = "Stop without saving"
        self.widget.tooltip = "End the worker at once"
        self._stop()
