"""Which techniques are the fastest on this device, found by taking the trial step without them."""

import math
import time
from collections.abc import Callable

from ftmagic.records.costs import Technique, Timing
from ftmagic.records.facts import Facts
from ftmagic.records.report import expected_seconds
from ftmagic.runs.worker.fallback import LeftOut

_SHORTEST_RUN_SECONDS, _SHARE_OF_THE_RUN = 60, 0.1
# A candidate's trial is taken to last this many of the fast path's.
_SLOWER = 2
# Less than this is within the noise of one step.
_LEAST_GAIN = 0.05
# Each has a rival on a GPU, such as TRL's Triton head. The others only spare work.
_CONTESTED: tuple[Technique, ...] = (
    "labelled_head",
    "varlen_attention",
    "fused_swiglu",
    "fused_lora",
    "fused_norms",
)


def find_fastest(facts: Facts, seconds_without: Callable[[LeftOut], float]) -> Timing | None:
    """None where the run is too short to repay it. What fails takes infinite seconds."""
    plan, seen, device, run = facts.plan, facts.observed, facts.device, expected_seconds(facts)
    assert plan and seen and device  # noqa: PT018
    if not plan.techniques or plan.timing or not run or run < _SHORTEST_RUN_SECONDS:
        return None
    last_start = time.monotonic() + _SHARE_OF_THE_RUN * run - _SLOWER * seen.seconds
    if time.monotonic() > last_start:
        return None
    everything = dict.fromkeys(plan.techniques, "stock TRL is faster on this device")
    stock, best, slower = seconds_without(everything), seen.step_seconds, dict[Technique, str]()

    def beats_the_best(seconds: float) -> bool:
        nonlocal best
        if seconds < best * (1 - _LEAST_GAIN):  # which may have met a busy moment
            best = min(best, seconds_without(slower))
        return seconds < best * (1 - _LEAST_GAIN)

    for each in _CONTESTED if device.kind != "cpu" else ():
        if each in plan.techniques and time.monotonic() < last_start:
            seconds = seconds_without(slower | {each: ""})
            if beats_the_best(seconds):
                slower[each] = f"it is {best / seconds - 1:.0%} slower on this device"
                best = seconds
    if beats_the_best(stock):
        slower, best = everything, stock
    gain = stock / best if math.isfinite(stock) else None
    return Timing(device=device.name, gain=gain, slower=slower)
