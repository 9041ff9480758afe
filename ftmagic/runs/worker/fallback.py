"""Going on without a speed-up that fails: a technique of the fast path, or TRL's Triton head."""

import traceback
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host import internals
from ftmagic.host.diagnosis.explain import error_text, headline, is_out_of_memory
from ftmagic.messages import FtmagicError
from ftmagic.models.device import DTYPES
from ftmagic.records.costs import TECHNIQUES, TRITON_HEAD, Technique
from ftmagic.records.facts import Plan
from ftmagic.runs.worker.job import Job, Refused, StopRequested

LeftOut = Mapping[Technique, str]
T = TypeVar("T")

_NOT_FAILURES = (FtmagicError, Refused, StopRequested)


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
