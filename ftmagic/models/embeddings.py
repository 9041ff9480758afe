"""The embeddings of added or untrained tokens: finding, starting and training them.

At each call PEFT copies the whole table to put those rows in, and makes a gradient of that size.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from transformers import PreTrainedModel

from ftmagic.models.architecture import architecture_of
from ftmagic.records.model import Embeddings, TrainedToken, vocabulary_for

_NEAR_ZERO = 1e-2
_SAME_DIRECTION = 0.9999
_SLICE_ROWS = 8192

TOKEN_ROWS = "trainable_tokens_delta"
"""What marks the parameters of added tokens.

They replace the base's rows, and are not added to them.
"""
_SAMPLED_ROWS, _RATE_PER_SIZE, _MOST_PER_STEP = 8192, 350, 0.1


@torch.no_grad()
def inspect_embeddings(model: PreTrainedModel, special_tokens: Mapping[int, str]) -> Embeddings:
    """An untrained row is still zero, or is one of many that were all pushed the same way."""
    ids = list(special_tokens)
    untrained = torch.zeros(len(ids), dtype=torch.bool)
    if ids:
        parts = architecture_of(model)
        untrained = _near_zero(parts.embeddings.weight, ids) | _have_twins(parts.head.weight, ids)
        # `padding_idx` zeroes one row on purpose, and that token is often also the stop token.
        padding = parts.embeddings.padding_idx
        untrained &= torch.tensor([index != padding for index in ids])
    flagged = zip(special_tokens.values(), untrained.tolist(), strict=True)
    return Embeddings(untrained=[text for text, is_untrained in flagged if is_untrained])


@torch.no_grad()
def start_embeddings(model: PreTrainedModel, tokens: list[TrainedToken]) -> list[int]:
    """Give each token a row, and first vectors unless it has learnt some. Returns those ids.

    Nothing is drawn at random, so a base is the same whenever it is loaded.
    """
    if not tokens:
        return []
    before = len(architecture_of(model).embeddings.weight)
    known = {token.id: token.text for token in tokens if not token.is_new and token.id < before}
    learnt = {*known.values()} - {*inspect_embeddings(model, known).untrained}
    if (vocabulary := vocabulary_for(tokens, before)) > before:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    started = [token for token in tokens if token.text not in learnt]
    parts = architecture_of(model)
    for table in dict.fromkeys([parts.embeddings.weight, *parts.head.parameters()]):
        table[before:] = (
            sum(rows.float().sum(0) for rows in table[:before].split(_SLICE_ROWS)) / before
        )
        for token in started:
            table[token.id] = table[token.starts_from].float().mean(0)
    return [token.id for token in started]


def _near_zero(weight: torch.Tensor, ids: list[int]) -> torch.Tensor:
    norms = torch.cat([rows.float().norm(dim=1) for rows in torch.split(weight, _SLICE_ROWS)])
    return torch.lt(norms[ids], _NEAR_ZERO * norms.median()).cpu()


def _have_twins(weight: torch.Tensor, ids: list[int]) -> torch.Tensor:
    unit = torch.nn.functional.normalize
    used = unit(weight[ids].float(), dim=1)
    alike = torch.stack(
        [
            (used @ unit(rows.float(), dim=1).T > _SAME_DIRECTION).sum(dim=1)
            for rows in torch.split(weight, _SLICE_ROWS)
        ]
    )
    # Itself and one more is a copy made on purpose, as when a new token starts from an old one.
    return (alike.sum(dim=0) > 2).cpu()


@dataclass(frozen=True)
class TokenRows:
    ids: torch.Tensor
    rows: torch.Tensor

    def logits(self, hidden: torch.Tensor, head: torch.nn.Linear) -> torch.Tensor:
        bias = None if head.bias is None else head.bias[self.ids]
        return torch.nn.functional.linear(hidden, self.rows.to(head.weight.dtype), bias)


def frozen_and_trained(module: Any) -> tuple[Any, TokenRows | None]:
    """The base's own layer, and the rows that the active adapter has for it."""
    layer = module.token_adapter if isinstance(module, TrainableTokensWrapper) else module
    if not isinstance(layer, TrainableTokensLayer):
        return module, None
    trained = layer.trainable_tokens_delta
    name = next((each for each in layer.active_adapters if each in trained), None)
    if layer.disable_adapters or name is None:
        return layer.base_layer, None
    ids = torch.tensor(layer.token_indices[name], device=trained[name].device)
    return layer.base_layer, TokenRows(ids, trained[name])


def avoid_table_copies(model: torch.nn.Module, *, on: bool = True) -> None:
    for wrapper in _wrappers(model):
        vars(layer := wrapper.token_adapter).pop("forward", None)
        if on:
            layer.forward = partial(_forward, layer)


def show_the_heads_bias(model: torch.nn.Module) -> None:
    """TRL reads it, and PEFT's wrapper passes on only the weight."""
    for wrapper in _wrappers(model):
        vars(wrapper)["bias"] = getattr(wrapper.original_module, "bias", None)


def hasten_token_rows(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
    """Adapters start at zero and these rows far from their goal, so they get a rate of their own.

    At the adapters' rate, a short run would end before a new stop token is ever the likeliest.
    """
    groups, layers = list(optimizer.param_groups), (w.token_adapter for w in _wrappers(model))
    rate = groups[0]["lr"]
    for layer in (each for each in layers if not each.tied_adapter):
        rows = layer.trainable_tokens_delta["default"]
        size = float(layer.base_layer.weight[:_SAMPLED_ROWS].float().square().mean().sqrt())
        for group in groups:
            group["params"] = [each for each in group["params"] if each is not rows]
        own_rate = max(rate, size * min(rate * _RATE_PER_SIZE, _MOST_PER_STEP))
        optimizer.add_param_group({"params": [rows], "lr": own_rate, "weight_decay": 0})


def _wrappers(model: torch.nn.Module) -> Iterator[TrainableTokensWrapper]:
    return (each for each in model.modules() if isinstance(each, TrainableTokensWrapper))


def _forward(layer: TrainableTokensLayer, inputs: torch.Tensor) -> torch.Tensor:
    frozen, trained = frozen_and_trained(layer)
    result: torch.Tensor = frozen(inputs)
    if trained is None:
        return result
    if isinstance(frozen, torch.nn.Linear):
        return result.index_copy(-1, trained.ids, trained.logits(inputs, frozen).to(result.dtype))
    slots = torch.full((len(frozen.weight),), -1, device=inputs.device)
    slots[trained.ids] = torch.arange(len(trained.ids), device=inputs.device)
    own = torch.nn.functional.embedding(slots[inputs].clamp(min=0), trained.rows).to(result.dtype)
    scale = torch.as_tensor(getattr(frozen, "embed_scale", 1)).to(result)  # as Gemma has it
    return torch.where(slots[inputs, None] >= 0, own * scale, result)
