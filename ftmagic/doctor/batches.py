"""A Trainer's rows as its own collator hands them to the model."""

import copy
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from transformers import Trainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.records.examples import NO_LOSS

# Each is collated alone and in a batch, at a millisecond or so.
_MOST_ROWS, _MOST_STREAMED_ROWS = 2000, 200
# The columns by which a row says what is trained, each with the value for a token that is not.
_MARKS = {"labels": NO_LOSS, "completion_mask": 0, "assistant_masks": 0}


class NoBatches(Exception):
    """The trainer's rows cannot be looked at. The message says why."""


@dataclass(frozen=True)
class Row:
    ids: list[int]
    """Empty where the model reads no tokens."""
    mask: list[bool]
    labels: list[int] | None
    """None unless there is one for each token."""
    is_like_its_rejected: bool | None = None
    """For the chosen side of a pair."""


@dataclass(frozen=True)
class Sample:
    rows: dict[int, Row]
    """By index, each collated alone."""
    batched: list[Row]
    """The same in real batches, where a collator may pad, join or reorder them."""
    total: int | None
    heaviest: Inputs
    """A batch of the longest rows."""
    uneven: Inputs
    """A small batch that has padding if any has."""
    marked: dict[int, int | None]
    """How many tokens each row itself marks for training, where it leaves some out."""

    @property
    def has_labels(self) -> bool:
        return all(row.labels is not None for row in self.rows.values())


def sample_rows(trainer_copy: Trainer, progress: Callable[[int, int], None]) -> Sample:
    loader = trainer_copy.get_train_dataloader()
    collate = getattr(loader, "collate_fn", None)
    if collate is None or not hasattr(loader, "dataset"):
        raise NoBatches("The trainer has a data loader of its own kind.")
    batch_size = trainer_copy.args.train_batch_size
    dataset, total = loader.dataset, None
    if isinstance(trainer_copy.train_dataset, torch.utils.data.IterableDataset):
        items = dict(
            enumerate(islice(_restartable(trainer_copy.train_dataset), _MOST_STREAMED_ROWS))
        )
        fetch: Callable[[int], Any] = items.__getitem__
        indices = list(items)
    else:
        fetch, total = dataset.__getitem__, len(dataset)
        indices = _chosen(dataset, batch_size)

    def collated(items: list[object]) -> Any:
        try:
            return collate([copy.copy(item) for item in items])
        except (ValueError, IndexError):  # a collator that mixes rows needs several
            return collate([copy.copy(item) for item in islice(cycle(items), batch_size)])

    random.Random(0).shuffle(indices)  # as a sampler does, so that padding is as in a run
    rows: dict[int, Row] = {}
    batched: list[Row] = []
    marked: dict[int, int | None] = {}
    for start in range(0, len(indices), batch_size):
        group = {index: fetch(index) for index in indices[start : start + batch_size]}
        marked |= {index: _marked(trainer_copy, index, item) for index, item in group.items()}
        alone = {index: _first_row(collated([item])) for index, item in group.items()}
        are_pairs = any(row.is_like_its_rejected is not None for row in alone.values())
        batched += alone.values() if are_pairs else rows_of(collated([*group.values()]))
        rows |= alone
        progress(len(rows), len(indices))
    if not rows:
        raise NoBatches("It has no rows.")
    rows = dict(sorted(rows.items()))
    by_length = sorted(rows, key=lambda index: (_has_loss(rows[index]), sum(rows[index].mask)))
    usable = [index for index in by_length if _has_loss(rows[index])] or by_length
    few = [usable[0], usable[-1]] if batch_size > 1 else [usable[len(usable) // 2]]
    heaviest, uneven = (collated([*map(fetch, each)]) for each in (by_length[-batch_size:], few))
    return Sample(rows, batched, total, heaviest, uneven, marked)


def rows_of(batch: Inputs) -> list[Row]:
    """Empty unless the batch has rows of tokens, with a label for each."""
    ids, labels = batch.get("input_ids"), batch.get("shift_labels", batch.get("labels"))
    if not (torch.is_tensor(ids) and torch.is_tensor(labels)):
        return []
    if ids.dim() != 2 or labels.shape != ids.shape:
        return []
    first = [NO_LOSS] * ("shift_labels" in batch)
    parts = zip(ids.tolist(), _mask_of(batch), labels.tolist(), strict=True)
    return [Row(tokens, mask, first + targets) for tokens, mask, targets in parts]


def _marked(trainer: Trainer, index: int, item: Any) -> int | None:
    stored = trainer.train_dataset
    if isinstance(stored, datasets.Dataset) and stored.format["type"] != "custom":
        item = stored[index]  # with the columns that the trainer takes away
    if not isinstance(item, Mapping) or "input_ids" not in item:
        return None
    is_declined = getattr(trainer.args, "completion_only_loss", None) is False
    for name in (name for name in _MARKS if name in item):
        marks = np.asarray(item[name].cpu() if torch.is_tensor(item[name]) else item[name])
        if marks.shape == (len(item["input_ids"]),) and not (is_declined and "completion" in name):
            count = int((marks != _MARKS[name]).sum())
            if count < len(marks):
                return count
    return None


def _has_tensors(batch: object) -> bool:
    values = batch.values() if isinstance(batch, Mapping) else ()
    return any(torch.is_tensor(each) or _has_tensors(each) for each in values)


def _restartable(stream: object) -> Any:
    if isinstance(stream, datasets.IterableDataset):
        return stream
    try:
        return copy.deepcopy(stream)
    except Exception:  # whatever a generator, a socket or a lock raises
        raise NoBatches("The rows are a stream, and looking at it would use some up.") from None


def _chosen(dataset: Any, batch_size: int) -> list[int]:
    """All, or an even spread and the longest."""
    if len(dataset) <= _MOST_ROWS:
        return list(range(len(dataset)))
    chosen = set(np.linspace(0, len(dataset) - 1, _MOST_ROWS, dtype=int).tolist())
    if isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        tables = dataset.select_columns("input_ids").with_format("arrow").iter(10_000)
        lengths = np.concatenate([pc.list_value_length(table["input_ids"]) for table in tables])
        chosen |= set(np.argsort(lengths)[-batch_size:].tolist())
    return sorted(chosen)


def _first_row(batch: Inputs) -> Row:
    if not _has_tensors(batch):
        raise NoBatches("Its batches are no mapping of tensors, as where a trainer generates.")
    if (ids := batch.get("input_ids")) is None or ids.dim() != 2:
        return Row([], [], None)
    if "completion_mask" in batch and len(ids) == 2:
        labels = ids.masked_fill(batch["completion_mask"] == 0, NO_LOSS)[0].tolist()
        return Row(ids[0].tolist(), _mask_of(batch)[0], labels, torch.equal(*ids))
    return next(iter(rows_of(batch)), None) or Row(ids[0].tolist(), _mask_of(batch)[0], None)


def _mask_of(batch: Any) -> list[list[bool]]:
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    has_one = mask is not None and mask.shape == ids.shape
    rows: list[list[bool]] = (mask if has_one else torch.ones_like(ids)).bool().tolist()
    return rows


def _has_loss(row: Row) -> bool:
    return row.labels is None or any(label != NO_LOSS for label in row.labels[1:])
