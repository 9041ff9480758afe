"""A Trainer's rows as its own collator hands them to the model."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch

from ftmagic.data.tokens import NO_LOSS

# Each is collated alone, at a millisecond or so.
_MOST_ROWS, _MOST_STREAMED_ROWS = 2000, 200


class NoBatches(Exception):
    """The trainer's rows cannot be looked at. The message says why."""


@dataclass(frozen=True)
class Row:
    index: int
    ids: list[int]
    """Without padding. Empty where the model reads no tokens."""
    labels: list[int] | None
    """None unless there is one for each token."""
    is_like_its_rejected: bool | None = None
    """For the chosen side of a pair."""


@dataclass(frozen=True)
class Sample:
    rows: list[Row]
    total: int | None
    heaviest: Any
    """A batch of the longest rows."""


def sample_rows(stand_in: Any, progress: Callable[[int, int], None]) -> Sample:
    loader = stand_in.get_train_dataloader()
    collate = getattr(loader, "collate_fn", None)
    if collate is None or not hasattr(loader, "dataset"):
        raise NoBatches("The trainer has a data loader of its own kind.")
    batch_size = stand_in.args.train_batch_size
    dataset, total = loader.dataset, None
    if isinstance(stand_in.train_dataset, torch.utils.data.IterableDataset):
        items = dict(enumerate(islice(_restartable(stand_in.train_dataset), _MOST_STREAMED_ROWS)))
        fetch: Callable[[int], Any] = items.__getitem__
        indices = list(items)
    else:
        fetch, total = dataset.__getitem__, len(dataset)
        indices = _chosen(dataset, batch_size)
    rows = []
    for index in indices:
        rows.append(_row(index, _alone(fetch(index), collate, batch_size)))
        progress(len(rows), len(indices))
    longest = sorted(rows, key=lambda row: (_has_loss(row), len(row.ids)))[-batch_size:]
    return Sample(rows, total, collate([fetch(row.index) for row in longest]) if rows else None)


def _alone(item: Any, collate: Callable[[list[Any]], Any], batch_size: int) -> Any:
    try:
        return collate([copy.copy(item)])
    except (ValueError, IndexError):  # a collator that mixes rows needs several
        return collate([copy.copy(item) for _ in range(batch_size)])


def _has_tensors(batch: Any) -> bool:
    values = batch.values() if isinstance(batch, Mapping) else ()
    return any(torch.is_tensor(each) or _has_tensors(each) for each in values)


def _restartable(stream: Any) -> Any:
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


def _row(index: int, batch: Any) -> Row:
    if not _has_tensors(batch):
        raise NoBatches("Its batches are no mapping of tensors, as where a trainer generates.")
    ids, labels, mask = map(batch.get, ("input_ids", "labels", "attention_mask"))
    if ids is None or ids.dim() != 2:
        return Row(index, [], None)
    is_real = mask[0].bool() if mask is not None and mask.shape == ids.shape else slice(None)
    if "completion_mask" in batch and len(ids) == 2:
        labels = ids.masked_fill(batch["completion_mask"] == 0, NO_LOSS)[0][is_real].tolist()
        return Row(index, ids[0][is_real].tolist(), labels, torch.equal(*ids))
    if labels is None or labels.shape != ids.shape:
        return Row(index, ids[0][is_real].tolist(), None)
    return Row(index, ids[0][is_real].tolist(), labels[0][is_real].tolist())


def _has_loss(row: Row) -> bool:
    return row.labels is None or any(label != NO_LOSS for label in row.labels[1:])
