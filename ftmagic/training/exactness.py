"""The fast path against the stock one, on the user's own model and two short rows."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from typing import Any

import torch

from ftmagic.data.tokens import NO_LOSS
from ftmagic.records.costs import Comparison, Technique
from ftmagic.records.facts import Plan
from ftmagic.training.failures import is_out_of_memory
from ftmagic.training.streams import random_streams_kept
from ftmagic.training.updating import UpdateTrainer

# Above what rounding gives: in bf16 the stock path's own gradients are 5% off those of fp32.
_TOLERANCES = {"fp32": 1e-4, "fp16": 0.03, "bf16": 0.2}
_SHORTEST, _LONGEST = 12, 36

Outcome = list[torch.Tensor]


def compare_with_stock(trainer: UpdateTrainer, plan: Plan, ids: list[int]) -> Comparison:
    """Where the whole differs, techniques are added one by one, and those that differ refused."""
    if not plan.techniques:
        return Comparison()
    rows, prefix = _two_rows(ids)
    tolerance = _TOLERANCES[plan.precision]
    with random_streams_kept(trainer.args.device), _comparable(trainer.model):
        stock = _outcome(trainer, (), rows, 0)

        def judge(techniques: Collection[Technique]) -> tuple[float, str]:
            try:
                fast = _outcome(trainer, techniques, rows, prefix * ("shared_prefix" in techniques))
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                return 1, f"it fails on this architecture, with a {type(error).__name__}"
            gap = max(_gap(fast[:1], stock[:1]), _gap(fast[1:], stock[1:]))
            return gap, "" if gap <= tolerance else f"its gradients differ here, by {gap:.2g}"

        difference, fault = judge(plan.techniques)
        if not fault:
            return Comparison(difference=difference)
        kept: dict[Technique, float] = {}
        refused: dict[Technique, str] = {}
        for each in plan.techniques:
            if each != "shared_prefix" or "packing" in kept:
                difference, fault = judge([*kept, each])
                if fault:
                    refused[each] = fault
                else:
                    kept[each] = difference
        return Comparison(difference=next(reversed(kept.values()), None), refused=refused)


def _two_rows(ids: list[int]) -> tuple[list[dict[str, list[int]]], int]:
    """Of unequal length, and alike for their first third, so that every technique has work."""
    first = list(islice(cycle(ids), min(max(len(ids) // 2, _SHORTEST), _LONGEST)))
    third = len(first) // 3
    rows = (first, first[:third] + first[: third + 2 : -1])
    labels = ([NO_LOSS] * (third + 2) + row[third + 2 :] for row in rows)
    return [{"input_ids": r, "labels": each} for r, each in zip(rows, labels, strict=True)], third


def _outcome(
    trainer: UpdateTrainer, techniques: Collection[Technique], rows: Any, prefix: int
) -> Outcome:
    """The loss, and then each gradient."""
    trainer.use(techniques)
    trainable = [p for p in trainer.model.parameters() if p.requires_grad]
    loss = trainer.token_losses(trainer.laid_out((rows, prefix))).sum()
    gradients = torch.autograd.grad(loss, trainable, allow_unused=True, materialize_grads=True)
    return [loss.detach(), *gradients]


def _gap(these: Outcome, those: Outcome) -> float:
    norm = torch.nn.utils.get_total_norm
    apart = torch.stack([(a - b).norm() for a, b in zip(these, those, strict=True)]).norm()
    return float((apart / norm(those).clamp(min=1e-30)).nan_to_num(1))


@contextmanager
def _comparable(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and with no `lora_B` at zero, which would leave `lora_A` no gradient."""
    zeros = [p for name, p in model.named_parameters() if "lora_B" in name and not p.any()]
    generator = torch.Generator().manual_seed(0)
    for parameter in zeros:
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 1000)
    for module in model.modules():
        module.training = bool(getattr(module, "gradient_checkpointing", False))
    try:
        yield
    finally:
        model.train()
        for parameter in zeros:
            parameter.data.zero_()
