"""Stored rows as steps, and rows as a padded batch."""

from collections.abc import Iterator, Sequence
from typing import cast

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler

from ftmagic.engine.schedule import Schedule
from ftmagic.records.examples import NO_LOSS, TokenRow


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


def pictures_of(rows: Sequence[TokenRow]) -> dict[str, list[str]]:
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
