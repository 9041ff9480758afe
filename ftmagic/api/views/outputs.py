"""A run in a cell's own outputs, which need no widget and are saved with the notebook."""

from typing import Any

from IPython import display as ipython  # on Databricks the notebook's `display` is another

from ftmagic.api.views.lines import LineView
from ftmagic.api.views.live import NOTHING, Bundle, LiveView, Messenger
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_view
from ftmagic.records.events import RunState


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
        from ftmagic.api.views.monitor import open_monitor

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
    """For a notebook that no one watches: plain lines, and the panel and the result once each."""

    def put_panel(self, state: RunState) -> None:
        ipython.display(panel_view(state).bundle, raw=True)

    def leave(self, state: RunState) -> None:
        ipython.display(progress_view(state, self.folder).bundle, raw=True)
