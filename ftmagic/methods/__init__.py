"""The training methods. Each is a folder, with its `method` and its `trainer`."""

from ftmagic.methods.dpo.method import Dpo
from ftmagic.methods.grpo.method import Grpo
from ftmagic.methods.kto.method import Kto
from ftmagic.methods.method import Method
from ftmagic.methods.sft.method import Sft
from ftmagic.records.data import RowKind
from ftmagic.records.events import RunState, score_of

METHODS: dict[str, type[Method]] = {each.name: each for each in (Sft, Dpo, Kto, Grpo)}
DEFAULT_METHOD = Sft


def method_for(kind: RowKind) -> type[Method]:
    """The first that takes such rows."""
    return next(each for each in METHODS.values() if each.rows.kind == kind)


def method_of_run(state: RunState) -> type[Method]:
    plan = (state.trained or state.facts).plan
    return METHODS[plan.method] if plan else DEFAULT_METHOD


def evaluation_change(state: RunState) -> tuple[float, float] | None:
    """The evaluation score before the first step and with the saved adapter, if both are known."""
    scores = {point.step: score_of(point, method_of_run(state).score) for point in state.held_out}
    before, after = scores.get(0), scores.get(state.adapter_step)
    return None if before is None or after is None else (before, after)
