"""A run as plain lines, for a terminal or a log."""

import time
from typing import TextIO

from ftmagic.api.views.live import LiveView
from ftmagic.api.views.panel import panel_view
from ftmagic.api.views.progress import progress_line, progress_view
from ftmagic.api.views.rendering import verdict_text
from ftmagic.records.events import RunState

# Lines thin out as a run goes on, since Databricks keeps only 50,000 characters of a cell's text.
_SHORTEST_GAP, _GAP_SHARE, _LONGEST_GAP = 10, 0.05, 1800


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
