"""A run that is followed from here: shown in a view, and fed to MLflow."""

import threading
from collections.abc import Sequence
from contextlib import suppress

from ftmagic.api.views.live import LiveView
from ftmagic.api.views.panel import panel_view
from ftmagic.host.survey import current_shell
from ftmagic.messages import FtmagicError
from ftmagic.records.events import RunState
from ftmagic.records.folder import RunFolder
from ftmagic.runs.tracking import Tracker, wants_tracking
from ftmagic.runs.watch import Watch, ask_to_stop, follow

# One for each run, or every rerun of a cell would leave a thread that redraws an output long gone.
_background_views: dict[RunFolder, LiveView] = {}


class _Replaced(Exception):
    pass


class Tracked:
    def __init__(self, watch: Watch, tracking: str | Sequence[str]) -> None:
        self.watch, self._tracking = watch, tracking
        self._tracker: Tracker | None = None

    @property
    def state(self) -> RunState:
        return self._with_tracking(self.watch.latest())

    def tracker(self) -> Tracker:
        """The run's tracker, started also where the recipe has tracking off."""
        self._tracker = Tracker.of(self.watch.folder, _as_html)
        return self._tracker

    def track(self) -> Tracker | None:
        return self.tracker() if wants_tracking(self._tracking) else self._tracker

    def leave(self, view: LiveView) -> None:
        """Go on in the background."""
        view.folder = self.watch.folder.path
        if current_shell():  # a script may exit in the middle of a write; `wait` catches up
            self.track()
        self._hand_over(view, self.watch.state)

    def follow(self, view: LiveView, *, interrupt_stops: bool) -> bool:
        """Show the run until it and its MLflow record have ended.

        Returns whether the user interrupted.
        """
        watch, view.folder = self.watch, self.watch.folder.path
        try:
            tracker = self.track()
            interrupted = follow(
                watch,
                lambda state: view.show(self._with_tracking(state)),
                interrupt_stops=interrupt_stops,
            )
            if tracker and watch.state.ended:
                tracker.wait()
        except KeyboardInterrupt:  # while MLflow was being imported, or waited for
            interrupted = True
            if interrupt_stops and not watch.state.ended:
                ask_to_stop(watch)
                follow(watch, view.show, interrupt_stops=True)
        state = self._with_tracking(watch.state)
        if state.ended:
            view.close(state)
        else:
            self._hand_over(view, state)
        return interrupted

    def _hand_over(self, view: LiveView, state: RunState) -> None:
        if next_view := view.hand_over(state):
            _background_views[self.watch.folder] = next_view
            threading.Thread(target=self._go_on_showing, args=(next_view,), daemon=True).start()

    def _go_on_showing(self, view: LiveView) -> None:
        watch = self.watch

        def show(state: RunState) -> None:
            if view.gives_way and _background_views[watch.folder] is not view:
                raise _Replaced
            view.show(self._with_tracking(state))

        # An error would be printed under whichever cell is running.
        with suppress(_Replaced, FtmagicError, OSError):
            watch = watch.twin()  # since the `Run` reads its own, from another thread
            while follow(watch, show, interrupt_stops=True) and not watch.state.ended:
                pass  # a worker on another machine stops in its own time
            if self._tracker:
                self._tracker.wait()
        (view.close if watch.state.ended else view.leave)(self._with_tracking(watch.state))

    def _with_tracking(self, state: RunState) -> RunState:
        state.tracking = self._tracker.finding if self._tracker else None
        return state


def _as_html(state: RunState) -> str:
    return panel_view(state)._repr_html_()
