"""Making a worker's plan again, when trying shows something that shapes did not."""

import math
from collections.abc import Callable
from typing import TypeVar

from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.models.description import empty_with_adapters
from ftmagic.models.hub import ModelFiles
from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.resume import as_begun
from ftmagic.recipe.derived import lora_of
from ftmagic.records.costs import IN_THE_LAYERS
from ftmagic.records.facts import Plan
from ftmagic.records.model import Model
from ftmagic.runs.worker.fallback import LeftOut, failed_techniques, with_fallback
from ftmagic.runs.worker.job import Job

T = TypeVar("T")

_MOST_SETBACKS = 3
# After a setback, a step may take this share of what the last plan gave it.
_SHRINKING = 0.5


class Planner:
    def __init__(self, job: Job, files: ModelFiles) -> None:
        self._job, self._files, self._ceiling, self._setbacks = job, files, math.inf, 0

    @property
    def plan(self) -> Plan:
        return self._job.facts.plan

    def leaner(self, cause: str) -> Plan | None:
        """After memory has run out. None where no plan takes less."""
        facts, failed = self._job.facts, self.plan
        parts = failed.memory.by_component
        step = parts["activations"] + parts["logits"] + parts.get("sampling", 0)
        self._ceiling = failed.memory.predicted_bytes - (1 - _SHRINKING) * step
        plan = self._decide(facts.model, {})
        is_leaner = plan.memory.predicted_bytes < failed.memory.predicted_bytes
        if self._setbacks == _MOST_SETBACKS or not is_leaner:
            return None
        self._setbacks += 1
        plan = plan.model_copy(update={"setbacks": [*failed.setbacks, cause]})
        self._job.add_facts(plan=plan, observed=None)  # which was of the plan before
        return plan

    def without(self, left_out: LeftOut) -> tuple[Model, Plan]:
        """The plan without these techniques, and the model with what its layers then keep."""
        plan, model, lora = self.plan, self._job.facts.model, lora_of(self._job.recipe)
        if lora and left_out.keys() & IN_THE_LAYERS:
            kept = [each for each in plan.techniques if each not in left_out]
            empty = empty_with_adapters(self._files, lora)
            model = with_layer_costs(model, empty, plan.precision, plan.quantization, kept)
        return model, self._decide(model, left_out) if left_out else plan

    def with_fallback(self, trainer: BaseTrainer, compute: Callable[[], T]) -> T:
        """A technique that fails meanwhile leaves the run's plan."""
        result = with_fallback(self._job, trainer, lambda these: self.without(these)[1], compute)
        if (failed := failed_techniques(self._job)).keys() & self.plan.techniques:
            model, plan = self.without(failed)
            self._job.add_facts(model=model, plan=plan, observed=None)
        return result

    def _decide(self, model: Model, left_out: LeftOut) -> Plan:
        """Without these techniques, or any that were left out before."""
        facts, before = self._job.facts, self.plan
        recipe = as_begun(self._job.recipe, facts.device, before)
        refused = {**before.left_out, **left_out}
        plan = decide(
            *(recipe, facts.device, model, facts.data, refused, self._ceiling),
            continues=before.reference == "start",
        )
        reasons = plan.reasons | {"precision": before.reasons["precision"]}
        kept = {"reasons": reasons, "setbacks": before.setbacks, "timing": before.timing}
        return plan.model_copy(update=kept)
