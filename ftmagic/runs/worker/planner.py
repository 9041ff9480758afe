"""Planning again, when a speed-up fails or trying shows something that shapes did not."""

import math
import traceback
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host import internals
from ftmagic.host.diagnosis.explain import error_text, headline, is_out_of_memory
from ftmagic.messages import FtmagicError
from ftmagic.models.description import empty_with_adapters
from ftmagic.models.device import DTYPES
from ftmagic.models.hub import ModelFiles
from ftmagic.preflight.planning.decide import as_begun, decide
from ftmagic.recipe.derived import lora_of
from ftmagic.records.costs import IN_THE_LAYERS, TECHNIQUES, TRITON_HEAD, Technique
from ftmagic.records.facts import Plan
from ftmagic.records.model import Model
from ftmagic.runs.worker.job import Job, Refused, StopRequested

LeftOut = Mapping[Technique, str]
T = TypeVar("T")

_NOT_FAILURES = (FtmagicError, Refused, StopRequested)

_MOST_SETBACKS = 3
# After a setback, a step may take this share of what the last plan gave it.
_SHRINKING = 0.5


def try_triton_head(job: Job, plan: Plan) -> None:
    """TRL takes Triton wherever that is installed, also without the C compiler that it needs.

    It is tried by itself, since a sharded run has no trial and cannot repeat a step.
    """
    if not internals.trl_uses_triton(plan.device):
        return
    states = torch.ones(16, 16, device=plan.device, dtype=DTYPES[plan.precision])
    targets = torch.zeros(16, device=plan.device, dtype=torch.long)
    try:
        hidden = states.clone().requires_grad_()
        internals.trl_log_probs(hidden, states, targets).sum().backward()
    except Exception as error:
        internals.let_trl_use_triton(False)
        _record(job, [TRITON_HEAD], error)


def failed_techniques(job: Job) -> LeftOut:
    failures = job.state.facts.failed_speedups
    return {each: _reason(failures[each]) for each in TECHNIQUES if each in failures}


def with_fallback(
    job: Job,
    trainer: BaseTrainer,
    plan_without: Callable[[LeftOut], Plan],
    compute: Callable[[], T],
) -> T:
    """Where `compute` fails, it is tried without each speed-up in turn, and then without any.

    The trainer goes on under the first plan that works. If none does, the first error is raised.
    """
    try:
        return compute()
    except Exception as error:
        if isinstance(error, _NOT_FAILURES) or is_out_of_memory(error):
            raise
        failure = error
    traceback.clear_frames(failure.__traceback__)  # which hold the failed pass's tensors
    before, had_triton = trainer.plan, internals.trl_uses_triton(trainer.plan.device)
    # Later techniques rest on earlier ones, and so are the first to go.
    suspects = [*([TRITON_HEAD] if had_triton else []), *reversed(before.techniques)]
    choices = [[each] for each in suspects]
    for names in [*choices, suspects] if len(suspects) > 1 else choices:
        why = _reason(headline(error_text(failure)))
        try:
            if had_triton:
                internals.let_trl_use_triton(TRITON_HEAD not in names)
            trainer.follow(plan_without({each: why for each in TECHNIQUES if each in names}))
            trainer.release_memory()
            result = compute()
        except _NOT_FAILURES:
            raise
        except Exception:
            continue
        _record(job, names, failure)
        return result
    raise failure


def _reason(error: str) -> str:
    return f"it failed with {error.partition(':')[0]}"


def _record(job: Job, names: list[str], error: Exception) -> None:
    failures = dict.fromkeys(names, headline(error_text(error)))
    job.add_facts(failed_speedups=job.state.facts.failed_speedups | failures)


class Planner:
    def __init__(self, job: Job, files: ModelFiles) -> None:
        self._job, self._files, self._ceiling, self._setbacks = job, files, math.inf, 0

    @property
    def plan(self) -> Plan:
        return self._job.facts.plan

    def leaner(self, cause: str) -> Plan | None:
        """A plan that takes less, after memory has run out. None where no plan takes less."""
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
        """A plan without these techniques, or any that were left out before."""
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
