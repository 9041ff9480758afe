"""The pace against endpoints of several kinds, on a simulated clock."""

import random

import pytest

from ftmagic.labelling.pacing import Pace

ROWS, UNPACED_GAP = 5000, 0.01


def seconds_for(accepts, pace):
    """Every refusal asks for a pause of one second."""
    now, done = 0.0, 0
    while done < ROWS:
        gap = pace.begin(now) if pace else 0
        if accepts(now):
            now, done = now + max(gap, UNPACED_GAP), done + 1
        else:
            if pace:
                pace.throttled(now)
            now += 1
    return now


def limit_of(calls, seconds, slides):
    taken = []

    def accepts(now):
        since = now - seconds if slides else now // seconds * seconds
        if is_free := len(taken) < calls or taken[-calls] < since:
            taken.append(now)
        return is_free

    return accepts


@pytest.mark.parametrize("slides", [True, False])
@pytest.mark.parametrize(("calls", "seconds"), [(10, 1), (25, 1), (50, 1), (80, 1), (1000, 60)])
def test_little_of_a_rate_limit_is_wasted(calls, seconds, slides):
    assert seconds_for(limit_of(calls, seconds, slides), Pace()) < 1.15 * ROWS / calls * seconds


@pytest.mark.parametrize("share", [0.002, 0.02, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_throttling_at_random_does_not_slow_the_pace_for_good(share, seed):
    def at_random():
        rng = random.Random(seed)
        return lambda now: rng.random() > share

    assert seconds_for(at_random(), Pace()) < 1.5 * seconds_for(at_random(), None)
