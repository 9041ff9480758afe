"""The fast path against the stock one, on the user's own model and three short rows."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import cycle, islice

import torch

from ftmagic.engine.fastpath.varlen import NoKernel
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.records.costs import ON_PACKED_ROWS, Comparison, Technique
from ftmagic.records.data import NO_LOSS, TokenRow
from ftmagic.records.facts import Plan
from ftmagic.serving.images import RowImage

# How far apart two gradients may be, and how much they may differ in size. Rounding mostly turns
# a gradient and hardly stretches it, so the second bound can be the tighter.
_TOLERANCES = {"fp32": (5e-4, 5e-4), "fp16": (0.03, 0.02), "bf16": (0.2, 0.08)}
# In tokens. With or without the prefix, one row exceeds a block and the other two share one.
_BLOCK, _PREFIX, _OWN = 28, 7, (32, 7, 7)
_LORA_B_SPREAD = 0.003

Outcome = Mapping[str, torch.Tensor]
"""The loss, and each trained tensor's gradient."""


class _WindowUnseen(Exception):
    pass


def compare_with_stock(
    trainer: BaseTrainer,
    plan: Plan,
    ids: list[int],
    *,
    is_windowed: bool = False,
    image: RowImage | None = None,
) -> Comparison:
    """Where the whole differs, techniques are added one by one, and those that differ refused.

    `is_windowed` says that the run's rows outgrow a window, which these short ones would not show.
    """
    if not plan.techniques:
        return Comparison()
    own = (
        trainer.setup.image_features.vision.expansion(image).ids
        if trainer.setup.image_features and image
        else []
    )
    most_apart, most_resized = _TOLERANCES[plan.precision]

    @cache
    def rows_and_stock(direction: int) -> tuple[list[TokenRow], Outcome]:
        rows = _rows_from([each for each in ids[::direction] if each not in own])
        rows[1:] = [_with_image(row, image, own) if image else row for row in rows[1:]]
        return rows, _outcome(trainer, (), rows)

    def judge(techniques: Collection[Technique], direction: int = 1) -> tuple[float, str]:
        rows, stock = rows_and_stock(direction)
        try:
            gaps = _gaps(_outcome(trainer, techniques, rows, is_windowed), stock)
        except _WindowUnseen:
            return 1, "rows are longer than a window that only this model's own mask knows"
        except NoKernel:
            return 1, "torch has no kernel for this model's heads on this device"
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return 1, f"it fails on this architecture, with a {type(error).__name__}"
        for kind, (apart, resized) in gaps.items():
            if apart > most_apart or resized > most_resized:
                # Some rows magnify the rounding of 16 bits tenfold. A fault shows on others too.
                if direction == 1 and plan.precision != "fp32":
                    return judge(techniques, -1)
                return apart, f"its gradients differ here, by {apart:.2g} in `{kind}`"
        return max(apart for apart, _ in gaps.values()), ""

    with rng_state_kept(trainer.args.device), _comparable(trainer.model):
        difference, fault = judge(plan.techniques)
        if not fault:
            return Comparison(difference=difference)
        kept: dict[Technique, float] = {}
        refused: dict[Technique, str] = {}
        for each in plan.techniques:
            if each not in ON_PACKED_ROWS or "packing" in kept:
                difference, fault = judge([*kept, each])
                if fault:
                    refused[each] = fault
                else:
                    kept[each] = difference
        return Comparison(difference=next(reversed(kept.values()), None), refused=refused)


def _rows_from(ids: list[int]) -> list[TokenRow]:
    """Short rows that start alike, and go on with stretches from the end of `ids`.

    Labels are random: a token that the model expects has a gradient that is mostly rounding.
    """
    prefix, rest = list(islice(cycle(ids), _PREFIX)), cycle(ids[-sum(_OWN) :])
    draw = partial(random.Random(0).choices, range(max(ids) + 1))
    return [
        {
            "input_ids": prefix + list(islice(rest, length)),
            "labels": [NO_LOSS] * (_PREFIX + 1) + draw(k=length - 1),
        }
        for length in _OWN
    ]


def _with_image(row: TokenRow, image: RowImage, own: list[int]) -> TokenRow:
    ids, labels = row["input_ids"], row["labels"]
    return {
        "input_ids": [*ids[: _PREFIX + 1], *own, *ids[_PREFIX + 1 :]],
        "labels": [*labels[: _PREFIX + 1], *[NO_LOSS] * len(own), *labels[_PREFIX + 1 :]],
        "pictures": [image],
    }


def _outcome(
    trainer: BaseTrainer,
    techniques: Collection[Technique],
    rows: list[TokenRow],
    is_windowed: bool = False,
) -> Outcome:
    trainer.use(techniques)
    inputs = trainer.collate((rows, _PREFIX * ("shared_prefix" in techniques)))
    if layout := inputs.get("row_layout"):
        layout.block_tokens = _BLOCK
    trainable = {name: p for name, p in trainer.model.named_parameters() if p.requires_grad}
    log_probs, balance = trainer.forward_pass(inputs)
    if layout and is_windowed and not layout.has_window:
        raise _WindowUnseen
    loss = -log_probs.sum()
    if balance is not None:
        loss += trainer.router_aux_loss_coef * balance * len(log_probs)
    gradients = torch.autograd.grad(loss, [*trainable.values()], materialize_grads=True)
    return dict(zip(trainable, gradients, strict=True)) | {"loss": loss.detach()}


def _gaps(fast: Outcome, stock: Outcome) -> dict[str, tuple[float, float]]:
    """For each kind of tensor: the relative distance, and the relative difference in size.

    In one norm over all, the kinds with small gradients would not count.
    """
    norms: dict[str, list[torch.Tensor]] = defaultdict(list)
    for name, expected in stock.items():
        parts = (fast[name] - expected, fast[name], expected)
        norms[_kind(name)].append(torch.stack([each.norm() for each in parts]).cpu().double())
    gaps = {}
    for kind, listed in norms.items():
        apart, size, expected = torch.stack(listed).norm(dim=0)
        relative = torch.stack([apart, (size - expected).abs()]) / expected.clamp(min=1e-30)
        distance, resized = relative.nan_to_num(1, 1).tolist()
        gaps[kind] = distance, resized
    return gaps


def _kind(name: str) -> str:
    """Such as `self_attn.q_proj.lora_A`, whatever the layer."""
    if name.endswith(".bias"):  # together, since that of the keys has no gradient but rounding
        return "bias"
    return re.sub(r"^.*\.\d+\.|(\.default)?\.weight$", "", name)


@contextmanager
def _comparable(model: torch.nn.Module) -> Iterator[None]:
    """The model without dropout, and with no `lora_B` at zero, which would leave `lora_A` no
    gradient."""
    zeros = [p for name, p in model.named_parameters() if "lora_B" in name and not p.any()]
    modes = {module: module.training for module in model.modules()}
    generator = torch.Generator().manual_seed(0)
    try:
        for parameter in zeros:
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * _LORA_B_SPREAD)
        for module in modes:
            module.training = bool(getattr(module, "gradient_checkpointing", False))
        yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training
        for parameter in zeros:
            parameter.data.zero_()
