"""The state that a run's attempts add up to, read as they grow."""

from ftmagic.records.events import RunState
from ftmagic.records.folder import Attempt, EventReader, Request, RunFolder


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.manifest = folder, folder.manifest()
        if not (first := _next_with_a_request(folder.attempt(1))):
            raise folder.damaged("no attempt was started")
        self.attempt, self.request = first
        name, model = self.manifest.name, self.manifest.experiment["model"]
        self.state = RunState(name, self.request.goal, model, self.request.preflight)
        self._begin(*first)
        self.catch_up()

    def catch_up(self) -> None:
        while True:
            # Looked at first: once a later attempt exists, this one has no more to say.
            later = _next_with_a_request(self.attempt.following)
            for event in self._reader.read_new():
                self.state.apply(event)
            if not later:
                return
            self._begin(*later)

    @property
    def next_number(self) -> int:
        attempt = self.attempt.following
        while attempt.path.exists():
            attempt = attempt.following
        return attempt.number

    def _begin(self, attempt: Attempt, request: Request) -> None:
        self.attempt, self.request, self._reader = attempt, request, EventReader(attempt)
        self.state.begin_attempt(request.preflight, request.execution, request.at)


def _next_with_a_request(attempt: Attempt) -> tuple[Attempt, Request] | None:
    while attempt.path.exists():
        if request := attempt.request():
            return attempt, request
        attempt = attempt.following
    return None
