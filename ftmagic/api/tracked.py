"""A run that is followed from here: shown in a view, and fed to MLflow."""

from ftmagic.host.runtime import current_shell
from ftmagic.records.events import RunState
from ftmagic.runs.follow import ask_to_stop, follow
from ftmagic.runs.tracking import Tracker, wants_tracking
from ftmagic.runs.watch import Watch
from ftmagic.views.html import panel_html
from ftmagic.views.live import LiveView
from ftmagic.views.panel import build_panel


class Tracked:
    def __init__(self, watch: Watch, tracking: str) -> None:
        self.watch, self._tracking = watch, tracking
        self._tracker: Tracker | None = None

    @property
    def state(self) -> RunState:
        self.watch.refresh()
        return self._with_tracking(self.watch.state)

    def track(self, *, even_if_off: bool = False) -> Tracker | None:
        if even_if_off or wants_tracking(self._tracking):
            self._tracker = Tracker.of(self.watch.folder, _as_html)
        return self._tracker

    def leave(self, view: LiveView) -> None:
        """Go on in the background."""
        view.folder = self.watch.folder.path
        if current_shell():  # a script may exit in the middle of a write; `wait` catches up
            self.track()
        view.leave(self.watch.state)

    def follow(self, view: LiveView, *, interrupt_stops: bool) -> bool:
        """To the run's end and its record's. Returns whether the user interrupted."""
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
        (view.close if state.ended else view.leave)(state)
        return interrupted

    def _with_tracking(self, state: RunState) -> RunState:
        state.tracking = self._tracker.finding if self._tracker else None
        return state


def _as_html(state: RunState) -> str:
    return panel_html(build_panel(state))
