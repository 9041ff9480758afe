"""Showing a run as it goes. Each front end has a view, and all of them keep the same pace."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftmagic.records.events import RunState

Bundle = dict[str, str]

NOTHING = {"text/plain": "", "text/html": ""}
# Databricks redraws with a flicker, and every front end queues what it cannot draw in time.
_MESSAGES, _WITHIN_SECONDS = 2, 1.05


class LiveView:
    """`show` may be called at any rate. `keeps_panel` is off where the caller returns a report."""

    gap_seconds = _WITHIN_SECONDS / _MESSAGES
    gives_way = True
    """Whether, in the background, it ends once a newer view shows the same run."""

    def __init__(self, keeps_panel: bool) -> None:
        self.keeps_panel = keeps_panel
        self.folder = Path()
        self._drawn_at = 0.0
        self._drawn_stage: object = ""

    def show(self, state: RunState) -> None:
        now = time.monotonic()
        scored = sum(each.score is not None for each in state.rungs.values())
        stage = (scored, state.is_stopping) if state.training_began else state.stage.name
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

    def hand_over(self, state: RunState) -> "LiveView | None":
        """As `leave`, but it may give a view in which a thread is to go on showing the run."""
        self.leave(state)
        return None


class SilentView(LiveView):
    def draw(self, state: RunState) -> None:
        pass

    close = leave = draw


class Messenger:
    """Sends the front end what has changed, and never more than two messages a second."""

    def __init__(self) -> None:
        self._sent_at: deque[float] = deque(maxlen=_MESSAGES)
        self._shown: dict[str, object] = {}

    def send(
        self, slot: str, value: object, deliver: Callable[[Any], None], *, surely: bool
    ) -> None:
        """A message that comes too early is dropped, or with `surely` waits for its turn."""
        if self._shown.get(slot) == value:  # a redraw folds whatever the reader has opened
            return
        if len(self._sent_at) == _MESSAGES:
            early = self._sent_at[0] + _WITHIN_SECONDS - time.monotonic()
            if early > 0 and not surely:
                return
            time.sleep(max(early, 0))
        deliver(value)
        self._shown[slot] = value
        self._sent_at.append(time.monotonic())
