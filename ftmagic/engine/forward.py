"""A micro-batch through the model, by TRL's head or by the one that takes only labelled tokens."""

from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ftmagic.engine.fastpath.head import token_losses
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.models.architecture import Architecture
from ftmagic.records.examples import NO_LOSS


class Outputs(NamedTuple):
    log_probs: torch.Tensor
    """Of each labelled token."""
    balance: torch.Tensor | None
    """A mixture's load-balancing loss, where `output_router_logits` asks for it."""


def stock_pass(model: PreTrainedModel, inputs: Inputs) -> Outputs:
    targets = inputs["shift_labels"] if "shift_labels" in inputs else inputs["labels"][:, 1:]
    outputs = model(**inputs, fused_lm_head=True)
    return Outputs(outputs.log_probs[targets != NO_LOSS], outputs.aux_loss)


def labelled_pass(model: Architecture, inputs: Inputs, temperature: float = 1) -> Outputs:
    inputs = dict(inputs)
    if (targets := inputs.pop("shift_labels", None)) is None:
        targets = torch.nn.functional.pad(inputs.pop("labels")[:, 1:], (0, 1), value=NO_LOSS)
    outputs = model.body(**inputs, use_cache=False)
    log_probs = -token_losses(model, outputs.last_hidden_state, targets, temperature)
    if not inputs.get("output_router_logits"):
        return Outputs(log_probs, None)
    if not (routed := outputs.router_logits):
        return Outputs(log_probs, log_probs.new_zeros(()))
    # The loss weighs tokens by the mask, so a shared prefix can count once for each of its rows.
    layout, chosen = inputs.get("row_layout"), model.text_config.num_experts_per_tok
    weights = layout.copies().to(targets.device) if layout else inputs.get("attention_mask")
    return Outputs(
        log_probs, load_balancing_loss_func(routed, routed[0].shape[-1], chosen, weights)
    )
