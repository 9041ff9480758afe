"""A Trainer's rows as its own collator hands them to the model, and as its loss reads them."""

import copy
import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, takewhile
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from transformers import Trainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.records.data import NO_LOSS
from ftmagic.records.trainer import ObservedLoss, Targets

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


# Each is collated alone and in a batch, at a millisecond or so.
_MOST_ROWS, _MOST_STREAMED_ROWS = 2000, 200
# The columns by which a row says what is trained, each with the value for a token that is not.
_MARKS = {"labels": NO_LOSS, "completion_mask": 0, "assistant_masks": 0}

# Where no mask tells, a token pads if it stands this often at an end of this share of the rows.
_SHORTEST_RUN, _PADDED_SHARE = 3, 0.1
_OFFSETS = sorted(range(-8, 9), key=abs)


class NoBatches(Exception):
    """The trainer's rows cannot be looked at. The message says why."""


@dataclass(frozen=True)
class Row:
    ids: list[int]
    """The row's tokens, which are none where the model reads no tokens."""
    mask: list[bool]
    labels: list[int] | None
    """None unless there is one for each token."""
    is_like_its_rejected: bool | None = None
    """Whether this is the chosen side of a pair, and equals the rejected one."""


@dataclass(frozen=True)
class Sample:
    rows: dict[int, Row]
    """The rows by index, each collated alone."""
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
    """The batch's rows, or none unless the batch has rows of tokens, with a label for each."""
    ids, labels = batch.get("input_ids"), batch.get("shift_labels", batch.get("labels"))
    if not (torch.is_tensor(ids) and torch.is_tensor(labels)):
        return []
    if ids.dim() != 2 or labels.shape != ids.shape:
        return []
    first = [NO_LOSS] if "shift_labels" in batch else []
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
    """The indices of all rows, or of an even spread and the longest."""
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


class TargetReader:
    def __init__(
        self, rows: Sequence[Row], model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase"
    ) -> None:
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        listed = configured if isinstance(configured, list) else [configured]
        pad, self._bos, eos = (
            getattr(tokenizer, name, None)
            for name in ("pad_token_id", "bos_token_id", "eos_token_id")
        )
        self.stops = [each for each in dict.fromkeys([eos, *listed]) if each is not None]
        usual = {0, pad, getattr(model.config, "pad_token_id", None), *self.stops}
        runs = Counter(token for row in rows for token in _repeated_ends(row) & usual)
        self._pads = {token for token, count in runs.items() if count > _PADDED_SHARE * len(rows)}
        if pad is not None and pad not in (self._bos, *self.stops):
            self._pads.add(pad)

    def read(self, row: Row, loss: ObservedLoss) -> tuple[Row, list[bool]]:
        """The row with each label beside the token that it should be, and which tokens pad it."""
        shift, given = 1 if loss.shift is None else loss.shift, row.labels or []
        labels = [NO_LOSS] + [
            given[at] if 0 <= at < len(given) and given[at] != loss.ignored_label else NO_LOSS
            for at in range(shift, shift + len(row.ids))
        ]
        # The last position may be trained to predict a token that is not among the inputs.
        beyond = labels[-1] != NO_LOSS
        ids, mask = row.ids + labels[-1:] * beyond, row.mask + row.mask[-1:] * beyond
        labels = labels[: len(ids)]
        padding = self._padding(ids, mask)
        for at in [at for at in range(1, len(ids)) if padding[at] and not padding[at - 1]]:
            if shift == 0 and labels[at] not in (NO_LOSS, ids[at]):  # shifted, and then padded
                ids[at], padding[at] = labels[at], False
            elif ids[at] in self.stops and not set(self.stops) & set(ids[max(at - 2, 0) : at]):
                # The stop token is also the pad token. Masked, it is real if it alone has a label.
                has_labels = [each != NO_LOSS for each in labels[at : at + 2]]
                padding[at] = not (mask[at] or has_labels in ([True], [True, False]))
        if loss.skips_padding:
            labels = [NO_LOSS if pads else each for each, pads in zip(labels, padding, strict=True)]
        return replace(row, ids=ids, labels=labels, mask=mask), padding

    def unpadded(self, row: Row, loss: ObservedLoss) -> Row:
        row, padding = self.read(row, loss)
        real = [at for at, pads in enumerate(padding) if not pads]
        ids, labels = ([each[at] for at in real] for each in (row.ids, row.labels or []))
        return replace(row, ids=ids, labels=labels, mask=[True] * len(real))

    def summarize(self, rows: Sequence[Row], loss: ObservedLoss) -> Targets:
        real = trained = trained_padding = 0
        offsets: list[int | None] = []
        for row, padding in (self.read(each, loss) for each in rows):
            labelled = {at: label for at, label in enumerate(row.labels or []) if label != NO_LOSS}
            own = {at: label for at, label in labelled.items() if not padding[at]}
            real, trained = real + padding.count(False), trained + len(labelled)
            trained_padding += len(labelled) - len(own)
            offsets.append(_offset(own, row.ids))
        wrong = Counter(each for each in offsets if each != 0)
        offset, count = wrong.most_common(1)[0] if wrong else (None, 0)
        return Targets(
            rows=len(rows),
            real_tokens=real,
            trained=trained,
            trained_padding=trained_padding,
            misaligned_rows=wrong.total(),
            offset=offset if 2 * count > wrong.total() else None,
        )

    def _padding(self, ids: list[int], mask: list[bool]) -> list[bool]:
        """What is masked, and pad tokens at either end that are not."""
        seen = [at for at, is_seen in enumerate(mask) if is_seen]
        leading, trailing = (_run(ids, order, self._pads) for order in (seen, seen[::-1]))
        if leading and ids[leading[-1]] == self._bos:
            leading.pop()
        real = set(seen).difference(leading, trailing)
        return [at not in real for at in range(len(ids))]


def _run(ids: list[int], order: list[int], tokens: Collection[int]) -> list[int]:
    return list(takewhile(lambda at: ids[at] in tokens, order))


def _repeated_ends(row: Row) -> set[int]:
    seen = [token for token, is_seen in zip(row.ids, row.mask, strict=True) if is_seen]
    ends = seen[:_SHORTEST_RUN], seen[-_SHORTEST_RUN:]
    return {end[0] for end in ends if end and end.count(end[0]) == _SHORTEST_RUN}


def _offset(labels: dict[int, int], ids: list[int]) -> int | None:
    """How many places after its own token each label's token stands. None if there is no rule."""
    for offset in _OFFSETS:
        matches = [ids[at + offset] == t for at, t in labels.items() if 0 <= at + offset < len(ids)]
        if 2 * sum(matches) >= len(matches) and (matches or not offset):
            return offset
    return None
