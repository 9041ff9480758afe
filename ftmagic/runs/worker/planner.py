"""A worker's plan, and making it again when trying shows something that shapes did not."""

import math
from functools import partial

import torch

from ftmagic.engine.exactness import compare_with_stock
from ftmagic.engine.group import ALONE
from ftmagic.engine.rng import random_streams_kept
from ftmagic.engine.tracing import trace_layer
from ftmagic.engine.trainer import UpdateTrainer
from ftmagic.engine.trial import STEPS, run_trial
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.methods.grpo.sampling import MOST_GROUPS, sample_until_told_apart
from ftmagic.models.description import empty_with_adapters
from ftmagic.models.device import DTYPES
from ftmagic.models.hub import ModelFiles
from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.fit import updates_of
from ftmagic.preflight.planning.resume import as_begun
from ftmagic.recipe.derived import lora_of
from ftmagic.records.costs import Comparison
from ftmagic.records.facts import Model, Observed, Plan
from ftmagic.records.trainer import NoTrial
from ftmagic.records.wording import size
from ftmagic.runs.worker.journal import Journal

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
        if self._trainer.is_sharded:
            reason = "The trial step was not run: what sharding does to a model cannot be undone."
            journal.learn(no_trial=NoTrial(reason=reason))
            return
        if self._plan.method == "grpo":
            self._sample()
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
                    break
            self._trainer.release_memory()
        if observed.loss_scale:
            self._trainer.start_at_loss_scale(observed.loss_scale)
        if len(peaks := self._trainer.setup.group.gathered(observed.peak_bytes)) > 1:
            journal.learn(observed=observed.model_copy(update={"ranks": len(peaks)}))

    def _sample(self) -> None:
        trainer, journal = self._trainer, self._journal
        group, schedule = trainer.setup.group, trainer.setup.schedule
        journal.begin("sampling")
        trainer.model.train()
        trainer.recover = partial(self._shrink, "Memory ran out in sampling")
        with random_streams_kept(trainer.args.device):
            torch.manual_seed(trainer.args.seed)  # so that all ranks come to one verdict
            sampled = sample_until_told_apart(
                trainer,
                (rows[: -(-len(rows) // group.size)] for rows in schedule.updates(MOST_GROUPS)),
                lambda rows: trainer.sample([trainer.train_dataset[row] for row in rows])[1],
                journal.progress("sampling"),
            )
        trainer.recover = lambda: False
        journal.learn(sampled=group.as_the_first_has_it(sampled))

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
        if comparison.refused.keys() & {"fused_lora", "fused_norms"}:
            kept = [each for each in self._plan.techniques if each not in comparison.refused]
            lora, dtype = lora_of(self._journal.recipe), DTYPES[self._plan.precision]
            assert lora
            cost = trace_layer(empty_with_adapters(self._files, lora), dtype, kept)
            model = model.model_copy(update={"layer_cost": cost})
        plan = self._decide(model, comparison) if comparison.refused else self._plan
        self._journal.learn(comparison=comparison, model=model, plan=plan)

    def _observe(self) -> Observed:
        trainer, plan, data = self._trainer, self._plan, self._journal.state.facts.data
        assert data
        trainer.follow(plan)
        shapes = updates_of(self._journal.recipe, data, plan.techniques)
        index, positions = trainer.splitter.heaviest(shapes)
        rows = [trainer.train_dataset[row] for row in self._updates[index]]
        update = trainer.trial_update(rows, positions, shapes[index].prefix)
        observed = run_trial(
            trainer,
            update,
            self._journal.progress("trial"),
            confirms_memory=True,
            evaluate=(lambda it: it.score([update], ALONE)["loss"])
            if plan.method == "dpo"
            else None,
        )
        shape = shapes[index]
        of_pairs = sum(shape.pairs[each][0] for each in positions) if shape.pairs else 0
        shareable = of_pairs or shape.prefix * (len(positions) > 1)
        return observed.model_copy(update={"shareable_prefix": shareable})

    def _shrink(self, cause: str) -> bool:
        facts, failed = self._journal.state.facts, self._plan
        assert facts.model
        parts = failed.memory.by_component
        step = parts["activations"] + parts["logits"] + parts.get("sampling", 0)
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
        plan = decide(
            *(recipe, facts.device, model, facts.data, refused, self._ceiling),
            continues=before.reference == "start",
        )
        reasons = plan.reasons | {"precision": before.reasons["precision"]}
        return plan.model_copy(update={"reasons": reasons, "setbacks": before.setbacks})
