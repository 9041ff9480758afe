"""What is watched while a run trains: faults that stop it, and signs that are only reported."""

import math
from itertools import pairwise
from statistics import median

from ftmagic.messages import Finding, counted, duration
from ftmagic.records.events import RunState

_MOST_WITHOUT_GRADIENT, _MOST_TIED = 10, 20
# A scaler starts at 2**16 and halves at each skip, so by then it is far below 1.
_MOST_SKIPPED = 24
# Shares of the optimizer steps. A scaler that has found its scale skips about one in 2,000.
MANY_SKIPPED, _TOO_MANY_SKIPPED = 0.1, 0.5
_WITHOUT_FP16 = "Set `precision: fp32`, or use a GPU with bf16."
# Less than this is noise: a share of the best loss, and on top of that an amount.
_RISE_SHARE, _RISE_AMOUNT = 0.05, 0.02
_STALL_FACTOR, _SHORTEST_STALL = 10, 180
_RECENT_STEPS = 50


class Watchdog:
    def __init__(self, *, may_idle: bool = False) -> None:
        """`may_idle` is for GRPO, where completions that tie give no gradient."""
        self._may_idle = may_idle
        self._without_gradient = self._skipped = 0

    def judge(self, step: int, loss: float, gradient_norm: float, scaled: bool) -> Finding | None:
        """The reason to stop after this step, if there is one."""
        is_finite = math.isfinite(loss) and math.isfinite(gradient_norm)
        self._skipped = 0 if is_finite else self._skipped + 1
        self._without_gradient = self._without_gradient + 1 if gradient_norm == 0 else 0
        # A scaler throws such a step away. Without one, the adapters are NaN from here on.
        if not is_finite and not scaled:
            what = "gradient" if math.isfinite(loss) else "loss"
            message = f"The {what} was not finite at step {step:,}."
            fix = "Lower `learning_rate`, or set `precision: fp32`."
            return Finding(id="loss-not-finite", level="error", message=message, fix=fix)
        if self._skipped >= _MOST_SKIPPED:
            return Finding(
                id="scaler-keeps-skipping",
                level="error",
                message=f"The loss scaler threw away {self._skipped} steps in a row, up to "
                f"{step:,}. No scale keeps this model within fp16.",
                fix=_WITHOUT_FP16,
            )
        if self._without_gradient >= _MOST_WITHOUT_GRADIENT and not self._may_idle:
            return Finding(
                id="gradients-zero",
                level="error",
                message=f"Every gradient was zero for {self._without_gradient} steps, up to "
                f"{step:,}, so nothing is being learnt.",
                fix="If the loss is 0, the rows are learnt by heart: lower `epochs`. Else lower "
                "`learning_rate`, which may have saturated the model.",
            )
        return None


def too_few_applied(state: RunState) -> Finding | None:
    """The reason why a run that has taken its last step is not finished."""
    if _skipped(state) <= _TOO_MANY_SKIPPED * len(state.steps):
        return None
    message = f"{_skipped_words(state)}, so the model has learnt little or nothing."
    return Finding(id="scaler-keeps-skipping", level="error", message=message, fix=_WITHOUT_FP16)


def notices(state: RunState, now: float) -> list[Finding]:
    signs = _rising(state), _tied(state), _skipping(state), _stalled(state, now)
    return [each for each in signs if each]


def _skipped(state: RunState) -> int:
    return sum(step.metrics.get("skipped") == 1 for step in state.steps)


def _skipped_words(state: RunState) -> str:
    steps = counted(len(state.steps), "optimizer step")
    return f"Gradients overflowed fp16, and the loss scaler skipped {_skipped(state):,} of {steps}"


def _skipping(state: RunState) -> Finding | None:
    # A skip or two among the first steps says nothing yet of the run.
    steps = len(state.steps) if state.ended else max(len(state.steps), _RECENT_STEPS)
    has_failed = any(each.id == "scaler-keeps-skipping" for each in state.errors)
    if has_failed or _skipped(state) <= MANY_SKIPPED * steps:
        return None
    message = f"{_skipped_words(state)}. Nothing was learnt from their rows."
    return Finding(id="scaler-skips-steps", level="warning", message=message, fix=_WITHOUT_FP16)


def _rising(state: RunState) -> Finding | None:
    scores = [(point.loss, point.step) for point in state.held_out if point.loss is not None]
    if not scores or state.facts.is_classifier:  # whose loss rises as it grows sure, also if right
        return None
    (best, best_step), (last, last_step) = min(scores), scores[-1]
    if last <= best * (1 + _RISE_SHARE) + _RISE_AMOUNT:
        return None
    return Finding(
        id="held-out-loss-rising",
        level="warning",
        message=f"The evaluation loss has risen from {best:.3f} at step {best_step:,} to "
        f"{last:.3f} at {last_step:,}.",
        fix=f"The model is learning its rows by heart. Add rows, or try `max_steps: {best_step}`."
        if best_step
        else "Lower `learning_rate`, and check that `eval_data` is like `data`.",
    )


def _tied(state: RunState) -> Finding | None:
    recent = state.steps[-_MOST_TIED:]
    if sum(step.metrics.get("tied") == 1 for step in recent) < _MOST_TIED:
        return None
    return Finding(
        id="reward-constant",
        level="warning",
        message=f"For {_MOST_TIED} steps or more, the completions of each prompt have all got "
        "the same reward, so nothing more is being learnt.",
        fix="If the reward is at its best, stop. Else raise `temperature` under `trainer`.",
    )


def _stalled(state: RunState, now: float) -> Finding | None:
    recent = state.steps[-_RECENT_STEPS:]
    if state.ended or state.stage.name != "training" or len(recent) < 3:
        return None
    usual = median(after.seconds - before.seconds for before, after in pairwise(recent))
    waited = now - max(recent[-1].at, state.stage_began)
    if waited < max(_STALL_FACTOR * usual, _SHORTEST_STALL):
        return None
    return Finding(
        id="step-stalled",
        level="warning",
        # In whole minutes, since each change redraws the panel.
        message=f"Step {recent[-1].step + 1:,} has taken over "
        f"{counted(int(waited // 60), 'minute')}, and one usually takes {duration(usual)}.",
        fix="Look for swapping, or another job on the device. Interrupt twice and run the cell "
        "again to resume from the last checkpoint.",
    )
