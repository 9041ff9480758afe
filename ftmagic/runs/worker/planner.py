"""Making a worker's plan again, when trying shows something that shapes did not."""

import math
from collections.abc import Mapping

from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.resume import as_begun
from ftmagic.records.costs import Technique
from ftmagic.records.facts import Plan
from ftmagic.records.model import Model
from ftmagic.runs.worker.job import Job

_MOST_SETBACKS = 3
# After a setback, a step may take this share of what the last plan gave it.
_SHRINKING = 0.5


class Planner:
    def __init__(self, job: Job) -> None:
        self._job, self._ceiling, self._setbacks = job, math.inf, 0

    @property
    def plan(self) -> Plan:
        assert self._job.state.facts.plan
        return self._job.state.facts.plan

    def leaner(self, cause: str) -> Plan | None:
        """After memory has run out. None where no plan takes less."""
        facts, failed = self._job.state.facts, self.plan
        assert facts.model
        parts = failed.memory.by_component
        step = parts["activations"] + parts["logits"] + parts.get("sampling", 0)
        self._ceiling = failed.memory.predicted_bytes - (1 - _SHRINKING) * step
        plan = self.decide(facts.model, {})
        is_leaner = plan.memory.predicted_bytes < failed.memory.predicted_bytes
        if self._setbacks == _MOST_SETBACKS or not is_leaner:
            return None
        self._setbacks += 1
        plan = plan.model_copy(update={"setbacks": [*failed.setbacks, cause]})
        self._job.add_facts(plan=plan, observed=None)  # which was of the plan before
        return plan

    def decide(self, model: Model, left_out: Mapping[Technique, str]) -> Plan:
        """Without these techniques, or any that were left out before."""
        facts, before = self._job.state.facts, self.plan
        assert facts.device
        assert facts.data
        recipe = as_begun(self._job.recipe, facts.device, before)
        refused = {**before.left_out, **left_out}
        plan = decide(
            *(recipe, facts.device, model, facts.data, refused, self._ceiling),
            continues=before.reference == "start",
        )
        reasons = plan.reasons | {"precision": before.reasons["precision"]}
        kept = {"reasons": reasons, "setbacks": before.setbacks, "timing": before.timing}
        return plan.model_copy(update=kept)
