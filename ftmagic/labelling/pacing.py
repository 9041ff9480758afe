"""When the next call to an endpoint may begin."""

import math
import threading
import time
from collections import deque

MOST_IN_FLIGHT = 32

_MARGIN, _SLOWEST_PACE = 0.05, 5
_SECONDS_TO_DOUBLE, _SOON_SECONDS, _MOST_RELAPSES = 30, 10, 3


class Pace:
    """The calls a second that keep clear of a rate limit.

    `Retry-After` is mostly rounded up, so a limit that is met every second wastes much of each.
    The pace is then just under what the last second took, and creeps up. It is dropped where the
    throttling goes on regardless, as it does when others share the endpoint.
    """

    def __init__(self) -> None:
        self._starts = deque[float]()
        self._rate, self._since, self._relapses = math.inf, -math.inf, 0
        self._most_taken, self._was_throttled = 0, False

    def begin(self, now: float) -> float:
        """Note a call, and return the seconds until the next."""
        if self._was_throttled:
            self._adapt(now)
        self._starts.append(now)
        while self._starts[0] < now - 2:
            self._starts.popleft()
        return 1 / (self._rate * (1 + ((now - self._since) / _SECONDS_TO_DOUBLE) ** 5))

    def throttled(self, began: float) -> None:
        self._was_throttled = True
        if began in self._starts:
            self._starts.remove(began)

    def _adapt(self, now: float) -> None:
        last = max(self._starts, default=now)
        taken = sum(each > last - 1 for each in self._starts)
        self._relapses = self._relapses + 1 if now - self._since < _SOON_SECONDS else 0
        is_needed = self._relapses or self._rate < math.inf
        helps = self._relapses <= _MOST_RELAPSES and taken >= _SLOWEST_PACE
        self._most_taken = max(self._most_taken, taken)
        # A second can reach into two of the endpoint's windows, and no more.
        rate = max(taken * (1 - _MARGIN * max(self._relapses, 1)), self._most_taken / 2)
        self._rate = rate if is_needed and helps else math.inf
        self._since, self._was_throttled = now, False


class Limiter:
    """Limits the calls in flight.

    The first call goes alone, so that a wrong key costs one. Each reply then lets one more run side
    by side, and each call that is throttled or timed out one fewer.
    """

    def __init__(self, calls_left: int) -> None:
        self.calls_left, self.is_closed = calls_left, False
        self.paused_until = self._next_at = 0.0
        self._allowed, self._in_flight = 1, 0
        self._pace, self._changed = Pace(), threading.Condition()

    def enter(self) -> float | None:
        """Wait for a call's turn, and return its time. None where no more may be made."""
        with self._changed:
            while not self.is_closed and self.calls_left > 0:
                now = time.monotonic()
                wait = max(self.paused_until, self._next_at) - now
                if wait <= 0 and self._in_flight < self._allowed:
                    self._in_flight += 1
                    self.calls_left -= 1
                    gap = self._pace.begin(now)
                    self._next_at = max(self._next_at, now - gap) + gap  # a late start is made up
                    return now
                self._changed.wait(wait if wait > 0 else None)
            self._changed.notify_all()
            return None

    def leave(self) -> None:
        with self._changed:
            self._in_flight -= 1
            self._changed.notify_all()

    def allow(self, more: int) -> None:
        with self._changed:
            self._allowed = min(max(self._allowed + more, 1), MOST_IN_FLIGHT)

    def pause(self, seconds: float, began: float) -> None:
        """All calls wait, since a rate limit is the key's and not a row's."""
        with self._changed:
            self.paused_until = max(self.paused_until, time.monotonic() + seconds)
            self._pace.throttled(began)
            self.allow(-1)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
