"""The loss from the last hidden states: logits only where there is a label, a slice at a time."""

from typing import Any, NamedTuple

import torch

from ftmagic.engine.fastpath.packing import RAN
from ftmagic.models.architecture import Architecture
from ftmagic.models.embeddings import frozen_and_trained
from ftmagic.models.libraries import linear
from ftmagic.records.costs import head_slice_tokens
from ftmagic.records.data import NO_LOSS

_FP16_ERROR = 256


class _Shaping(NamedTuple):
    """Logits are scaled, and then capped."""

    scale: float
    cap: float | None


def token_losses(
    model: Architecture, hidden: torch.Tensor, targets: torch.Tensor, temperature: float = 1
) -> torch.Tensor:
    """One loss for each label. The model's head is frozen, but for the rows of added tokens."""
    RAN.add("labelled_head")
    (head, trained), is_labelled = frozen_and_trained(model.head), targets != NO_LOSS
    cap = getattr(model.text_config, "final_logit_softcapping", None)
    labelled = hidden[is_labelled].to(head.weight.dtype)
    added = (trained.logits(labelled, head), trained.ids) if trained else (None, None)
    shaping = _Shaping(model.logit_scale / temperature, cap and cap / temperature)
    loss: torch.Tensor = _CrossEntropy.apply(labelled, *added, targets[is_labelled], head, shaping)
    return loss


class _CrossEntropy(torch.autograd.Function):
    """The gradient is taken while a slice's logits are at hand, so none is kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        added: torch.Tensor | None,
        ids: torch.Tensor,
        targets: torch.Tensor,
        head: torch.nn.Linear,
        shaping: _Shaping,
    ) -> torch.Tensor:
        """The logits in `added` take the place of the head's own at `ids`."""
        gradient = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        of_added = None if added is None else added.clone()
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        sizes = torch.ones_like(losses)[:, None]
        step = head_slice_tokens(len(head.weight), hidden.device.type)
        for start in range(0, len(hidden), step):
            part = slice(start, start + step)
            out = None if gradient is None else (gradient[part], sizes[part])
            own = None if of_added is None else (ids, of_added[part])
            losses[part] = _slice_losses(hidden[part], targets[part, None], head, shaping, own, out)
        ctx.save_for_backward(sizes.mul_(shaping.scale), gradient, of_added)
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # In fp32, since a loss scaler's factor may be beyond fp16.
        sizes, *gradients = ctx.saved_tensors
        factors = upstream[:, None] * sizes
        scaled = (each if each is None else (each * factors).to(each.dtype) for each in gradients)
        return *scaled, None, None, None, None


def _slice_losses(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    head: torch.nn.Linear,
    shaping: _Shaping,
    added: tuple[torch.Tensor, torch.Tensor] | None,
    out: tuple[torch.Tensor, torch.Tensor] | None,
) -> torch.Tensor:
    """`out` takes each token's gradient, and the factor that gives it its true size.

    `added` has the ids and the logits of added tokens, and those logits give way to their gradient.
    """
    logits = linear(hidden, head.weight, head.bias).float()
    if added:
        logits.index_copy_(1, added[0], added[1].float())
    if shaping.scale != 1:
        logits.mul_(shaping.scale)
    slope = None
    if cap := shaping.cap:
        slope = logits.div_(cap).tanh_().square().neg_().add_(1)
        logits.mul_(cap)
    chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets)
    odds = logits.exp_()
    total = odds.sum(1, keepdim=True)
    if out:
        gradient, sizes = out
        if hidden.dtype == torch.float16:
            # A token that is nearly learnt has errors below what fp16 holds, so all get one size.
            unit = odds.scatter_(1, targets, 0).sum(1, keepdim=True).clamp_(1e-30) / _FP16_ERROR
            errors = odds.div_(unit).scatter_(1, targets, -_FP16_ERROR)
            torch.div(unit, total, out=sizes)
        else:
            errors = odds.div_(total).scatter_add_(1, targets, torch.full_like(total, -1))
        errors = errors if slope is None else errors.mul_(slope)
        if added:
            added[1].copy_(errors[:, added[0]])
            errors.index_fill_(1, added[0], 0)
        gradient.copy_(linear(errors.to(hidden.dtype), head.weight.t()))
    return (total.log() - chosen)[:, 0]
