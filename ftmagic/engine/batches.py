"""Stored rows as steps and as padded batches, and a micro-batch's way through the model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler
from transformers import PreTrainedModel
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from ftmagic.engine.fastpath.head import token_losses
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.schedule import Schedule
from ftmagic.models.architecture import Architecture
from ftmagic.records.data import NO_LOSS, TokenRow


def padded(rows: Sequence[TokenRow], pad_id: int, multiple: int | None) -> dict[str, torch.Tensor]:
    step = multiple or 1
    width = -(-max(len(row["input_ids"]) for row in rows) // step) * step

    def filled(lists: Iterator[list[int]], value: int) -> torch.Tensor:
        return torch.tensor([each + [value] * (width - len(each)) for each in lists])

    return {
        "input_ids": filled((row["input_ids"] for row in rows), pad_id),
        "attention_mask": filled(([1] * len(row["input_ids"]) for row in rows), 0),
        "labels": filled((row["labels"] for row in rows), NO_LOSS),
    }


def images_of(rows: Sequence[TokenRow]) -> dict[str, list[str]]:
    names = [name for row in rows for name in row.get("pictures", ())]
    return {"pictures": names} if names else {}


def steps_in(dataset: Dataset, size: int) -> Iterator[dict[str, list[TokenRow]]]:
    for columns in dataset.iter(size):
        rows = zip(*columns.values(), strict=True)
        yield {"rows": [cast(TokenRow, dict(zip(columns, row, strict=True))) for row in rows]}


def epoch_loader(dataset: Dataset, schedule: Schedule) -> DataLoader[TokenRow]:
    return _EpochLoader(
        dataset,
        batch_sampler=_EpochSampler(schedule),
        collate_fn=lambda rows: {"rows": rows},
        generator=torch.Generator(),  # or each epoch would draw from dropout's stream
    )


class _EpochSampler(Sampler[list[int]]):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._epoch = schedule, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._schedule.updates_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return self._schedule.epoch(self._epoch)


class _EpochLoader(DataLoader[TokenRow]):
    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, _EpochSampler)
        self.batch_sampler.set_epoch(epoch)


class Outputs(NamedTuple):
    log_probs: torch.Tensor
    """The log-probability of each labelled token."""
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
