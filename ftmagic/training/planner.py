"""A worker's plan, and making it again when trying shows something that shapes did not."""

import math

from ftmagic.planning.decide import decide
from ftmagic.planning.resume import as_begun
from ftmagic.records.costs import Comparison
from ftmagic.records.facts import Model, Observed, Plan
from ftmagic.records.wording import size
from ftmagic.training import architecture
from ftmagic.training.device import DTYPES
from ftmagic.training.exactness import compare_with_stock
from ftmagic.training.failures import is_out_of_memory
from ftmagic.training.hub import ModelFiles
from ftmagic.training.journal import Journal
from ftmagic.training.sft import UpdateTrainer
from ftmagic.training.tracing import trace_layer
from ftmagic.training.trial import STEPS, run_trial

_MOST_SETBACKS = 3
# After a setback, a step may take this share of what the last plan gave it.
_SHRINKING = 0.5


class Planner:
    def __init__(
        self, journal: Journal, trainer: UpdateTrainer, files: ModelFiles, updates: list[list[int]]
    ) -> None:
        self._journal, self._trainer, self._files, self._updates = journal, trainer, files, updates
        self._ceiling, self._setbacks = math.inf, 0

    def run_trial(self) -> None:
        """Compare, and then observe the heaviest micro-batch, until a plan holds."""
        journal = self._journal
        journal.begin("trial", STEPS)
        while True:
            try:
                if not journal.state.facts.comparison:
                    self._compare()
                observed = self._observe()
            except Exception as error:
                if not is_out_of_memory(error) or not self._shrink("Memory ran out in the trial"):
                    raise
            else:
                over = f"The trial took {size(observed.peak_bytes)}, which is over the limit"
                if observed.peak_bytes <= self._plan.memory.limit_bytes or not self._shrink(over):
                    journal.learn(observed=observed)
                    return
            self._trainer.release_memory()

    def recover(self) -> bool:
        """After memory has run out in training. Whether there is a leaner plan to go on with."""
        return self._shrink(f"Memory ran out after update {self._trainer.state.global_step:,}")

    @property
    def _plan(self) -> Plan:
        assert self._journal.state.facts.plan
        return self._journal.state.facts.plan

    def _compare(self) -> None:
        rows = self._trainer.train_dataset[self._updates[0]]["input_ids"]
        comparison = compare_with_stock(self._trainer, self._plan, max(rows, key=len))
        model = self._journal.state.facts.model
        assert model
        if "fused_lora" in comparison.refused:
            recipe, dtype = self._journal.recipe, DTYPES[self._plan.precision]
            cost = trace_layer(
                architecture.empty_with_adapters(self._files, recipe), dtype, is_fused=False
            )
            model = model.model_copy(update={"layer_cost": cost})
        plan = self._decide(model, comparison) if comparison.refused else self._plan
        self._journal.learn(comparison=comparison, model=model, plan=plan)

    def _observe(self) -> Observed:
        trainer, plan, data = self._trainer, self._plan, self._journal.state.facts.data
        assert data
        trainer.follow(plan)
        shares = "shared_prefix" in plan.techniques
        index, group = trainer.splitter.heaviest(data.heavy_updates, shares)
        rows = [trainer.train_dataset[self._updates[index][position]] for position in group]
        update = trainer.collate(rows) | {"prefix": data.heavy_updates[index].prefix}
        return run_trial(trainer, update, self._journal.progress("trial"), confirms_memory=True)

    def _shrink(self, cause: str) -> bool:
        facts, failed = self._journal.state.facts, self._plan
        assert facts.model
        parts = failed.memory.by_component
        step = parts["activations"] + parts["logits"]
        self._ceiling = failed.memory.predicted_bytes - (1 - _SHRINKING) * step
        plan = self._decide(facts.model, facts.comparison)
        if (
            self._setbacks == _MOST_SETBACKS
            or plan.memory.predicted_bytes >= failed.memory.predicted_bytes
        ):
            return False
        self._setbacks += 1
        plan = plan.model_copy(update={"setbacks": [*failed.setbacks, cause]})
        self._trainer.follow(plan)
        # What was observed was of the plan before.
        self._journal.learn(plan=plan, observed=None)
        return True

    def _decide(self, model: Model, comparison: Comparison | None) -> Plan:
        facts, before = self._journal.state.facts, self._plan
        assert facts.device
        assert facts.data
        recipe = as_begun(self._journal.recipe, facts.device, before)
        refused = before.left_out | (comparison.refused if comparison else {})
        plan = decide(recipe, facts.device, model, facts.data, refused, self._ceiling)
        reasons = plan.reasons | {"precision": before.reasons["precision"]}
        return plan.model_copy(update={"reasons": reasons, "setbacks": before.setbacks})
