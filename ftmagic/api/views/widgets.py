"""A run in widgets, which a thread can redraw, and what is left of them once they are gone.

A page forgets at a reload which outputs may be redrawn, and Databricks redraws only a running
cell's. The ending is then shown under the next cell that runs, and so is saved with the notebook.
"""

import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython import display as ipython
from ipywidgets import Widget
from markupsafe import Markup

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.live import NOTHING, Bundle, LiveView, Messenger
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_view
from ftmagic.api.views.rendering import Note, render
from ftmagic.host.survey import current_shell, detect_runtime, read_signals
from ftmagic.records.events import RunState

_COPY_SECONDS = 20
# The folder may be a mount, and is looked at for as long as the run goes on.
_POLL_SECONDS = 0.2


class Stage:
    """A widget, and beside it a static copy that shows only once the widget does not.

    A widget is not saved with a notebook. Its stylesheet hides the copy, and goes with it.
    One whose kernel has restarted is hidden too, so that it does not look alive.
    """

    def __init__(self, *children: object) -> None:
        self._mark = f"ftm-copy-{uuid.uuid4().hex[:8]}"
        sheet = widgets.HTML(render("widgets.html", mark=self._mark), layout={"display": "none"})
        self.box = widgets.VBox([sheet, *children]).add_class("ftm-widgets")
        self._copy: Any = None

    def display(self, copy: Bundle) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.box.model_id}
        # Without the text, which is what an export would show in the widget's place.
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}
        ipython.display(bundle, raw=True)
        self._copy = ipython.display(self._marked(copy), raw=True, display_id=True)

    def keep(self, copy: Bundle) -> None:
        """Databricks ignores this once the cell has ended, so there the first copy stays."""
        if self._copy:
            self._copy.update(self._marked(copy), raw=True)

    def _marked(self, copy: Bundle) -> Bundle:
        marked = render("copy.html", mark=self._mark, copy=Markup(copy["text/html"]))
        return copy | {"text/html": marked}


def joined(*bundles: Bundle) -> Bundle:
    return {
        kind: "\n\n".join(each[kind] for each in bundles) for kind in ("text/plain", "text/html")
    }


def show_if(widget: Widget, is_shown: object) -> None:
    widget.layout.display = None if is_shown else "none"


def class_if(widget: Widget, name: str, applies: object) -> None:
    (widget.add_class if applies else widget.remove_class)(name)


class LateOutput:
    """An output that is made in the cell that begins the run, and `offer` may be called from any
    thread."""

    def __init__(self) -> None:
        self._shell = current_shell()
        self._page = self._present_page()
        self._bundle: Bundle = {}

    def offer(self, bundle: Bundle) -> None:
        if self._page:
            self._bundle = bundle
            self._shell.events.register("post_run_cell", self._after_cell)

    def _after_cell(self, result: object = None) -> None:
        self._shell.events.unregister("post_run_cell", self._after_cell)
        on_databricks = detect_runtime(read_signals()).name == "databricks"
        if on_databricks or self._present_page() != self._page:
            ipython.display(self._bundle, raw=True)

    def _present_page(self) -> str | None:
        """Each load of a page speaks to the kernel under a session id of its own."""
        kernel = getattr(self._shell, "kernel", None)
        return kernel and str(kernel.get_parent().get("header", {}).get("session", "unknown"))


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
