"""Tokens that a base model's pretraining never touched: finding them, and their first vectors."""

from collections.abc import Mapping

import torch
from transformers import PreTrainedModel

from ftmagic.models.architecture import architecture_of
from ftmagic.records.model import Embeddings
from ftmagic.records.tokenizer import TrainedToken, vocabulary_for

_NEAR_ZERO = 1e-2
_SAME_DIRECTION = 0.9999
_SLICE_ROWS = 8192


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
