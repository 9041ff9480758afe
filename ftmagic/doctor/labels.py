"""The facts about a Trainer's collated rows: what carries loss, and how each row ends."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np

from ftmagic.data.chat import added_tokens
from ftmagic.data.preview import histogram, preview
from ftmagic.data.tokens import Tokenized
from ftmagic.doctor.batches import Row, Sample
from ftmagic.doctor.columns import column_faults, turns_of
from ftmagic.doctor.targets import TargetReader
from ftmagic.doctor.trainer import is_trl
from ftmagic.messages import Occurrences, occurrences
from ftmagic.records.data import Data, Fault
from ftmagic.records.examples import NO_LOSS
from ftmagic.records.trainer import ObservedLoss
from ftmagic.serving.chat import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer


# A template may put a line break or two after its stop token.
_TAIL = 4
_SHORTEST_BLOCK = 16
_FIRST_PREVIEWS = 2


def tokenizer_of(trainer: "Trainer") -> "PreTrainedTokenizerBase | None":
    owners = (trainer.processing_class, trainer.data_collator)
    candidates = (getattr(each, "tokenizer", each) for each in owners)
    return next((each for each in candidates if hasattr(each, "added_tokens_decoder")), None)


def describe_rows(
    trainer: "Trainer", sample: Sample, reader: TargetReader, loss: ObservedLoss
) -> Data:
    tokenizer = tokenizer_of(trainer)
    indexed = {index: reader.unpadded(row, loss) for index, row in sample.rows.items()}
    rows, targets = list(indexed.values()), reader.summarize(sample.batched, loss)
    stops = reader.stops if tokenizer else []
    is_packed = getattr(trainer.args, "packing", False)
    limit = None if is_packed else getattr(trainer.args, "max_length", None)
    # Blocks of running text end wherever the count ran out.
    (length, *others) = {len(row.ids) for row in rows}
    is_even = not others and length >= _SHORTEST_BLOCK and length != limit and len(rows) > 1
    are_blocks = is_packed or (is_even and all(len(_trained(row)) == length - 1 for row in rows))
    places: dict[Fault, list[str]] = defaultdict(list)
    conversations, are_pairs = 0, rows[0].is_like_its_rejected is not None
    for index, row in indexed.items():
        faults = _token_faults(row, tokenizer, stops, limit, are_blocks)
        if row.is_like_its_rejected:
            faults = {"pair_equal_cut" if len(row.ids) == limit else "pair_equal": ""}
        if tokenizer and not are_pairs and isinstance(trainer.train_dataset, datasets.Dataset):
            columns = _raw_columns(trainer.train_dataset, index)
            conversations += bool(turns_of(columns))
            faults |= column_faults(columns, row.ids, tokenizer, is_whole=len(row.ids) != limit)
        marked, trained = None if are_pairs else sample.marked[index], len(_trained(row))
        if marked is not None and trained > marked + 1:  # a collator may add a stop token
            faults["labels_replaced"] = f"{marked:,} marked, {trained:,} trained"
        for fault, detail in faults.items():
            places[fault].append(f"row {index}" + (f" ({detail})" if detail else ""))
    dropped = _rows_dropped(trainer)
    lengths = np.array([len(row.ids) for row in rows], np.int32)
    used = {token for row in rows for token in row.ids}
    controls = added_tokens(tokenizer) if tokenizer else {}
    first, later = [*indexed][:_FIRST_PREVIEWS], [*indexed][_FIRST_PREVIEWS:]
    shown = [*first, *sorted(later, key=lambda index: len(indexed[index].ids))[-1:]]
    evaluated = trainer.eval_dataset
    return Data(
        rows=sample.total or len(rows),
        kind="pairs" if are_pairs else "answers",
        examined=None if sample.total == len(rows) else len(rows),
        conversations=conversations,
        eval_rows=len(evaluated) if isinstance(evaluated, datasets.Dataset | list) else 0,
        eval_reason="as the trainer has them",
        tokens=targets.real_tokens + targets.trained_padding,
        trained_tokens=targets.trained,
        targets=None if are_pairs else targets,
        longest=int(lengths.max()),
        median=int(np.median(lengths)),
        max_length=limit or int(lengths.max()),
        largest_token_id=max(max(row.ids, default=0) for row in (*sample.batched, *rows)),
        special_tokens={index: text for index, text in controls.items() if index in used},
        template=Template(stop_ids=stops, stop_token=(tokenizer and tokenizer.eos_token) or ""),
        rows_dropped=dropped,
        faults={fault: occurrences(listed) for fault, listed in places.items()}
        | ({"cut_away": Occurrences(count=dropped)} if dropped else {}),
        histogram=histogram(lengths),
        previews=[
            preview(_example(indexed[index]), f"row {index}", tokenizer, controls)
            for index in (shown if tokenizer else ())
        ],
    )


def _token_faults(
    row: Row,
    tokenizer: "PreTrainedTokenizerBase",
    stops: list[int],
    limit: int | None,
    are_blocks: bool,
) -> dict[Fault, str]:
    faults: list[Fault] = []
    trained = _trained(row)
    if tokenizer and row.ids[:2] == [tokenizer.bos_token_id] * 2:
        faults.append("double_bos")
    if not trained:
        faults.append("no_answer")
    elif tokenizer and _stop_is_masked(row, tokenizer.pad_token_id, stops):
        faults.append("stop_masked")
    elif stops and not are_blocks and not set(stops) & set(trained[-_TAIL:]):
        faults += ["cut", "no_stop"] if len(row.ids) == limit else ["no_stop"]
    return dict.fromkeys(faults, "")


def _stop_is_masked(row: Row, pad: int | None, stops: list[int]) -> bool:
    """The pad token follows a trained one as real text, and never has a label."""
    assert row.labels
    follows = zip(row.labels[:-1], row.ids[1:], row.labels[1:], strict=True)
    is_due = any(token == pad and own == NO_LOSS != before for before, token, own in follows)
    return pad in stops and is_due and not set(stops) & set(_trained(row))


def _trained(row: Row) -> list[int]:
    """Nothing predicts the first token."""
    return [label for label in (row.labels or [])[1:] if label != NO_LOSS]


def _raw_columns(dataset: Any, index: int) -> dict[str, Any]:
    return {} if dataset.format["type"] else dict(dataset[index])


def _rows_dropped(trainer: "Trainer") -> int:
    """TRL's filter hides rows behind an index, so the table below still has them."""
    args, dataset = trainer.args, trainer.train_dataset
    was_filtered = is_trl(trainer, "SFTTrainer") and args.max_length and not args.packing
    if not was_filtered or (args.dataset_kwargs or {}).get("skip_prepare_dataset"):
        return 0
    return int(dataset.data.num_rows - len(dataset)) if hasattr(dataset, "data") else 0


def _example(row: Row) -> Tokenized:
    return Tokenized(row.ids, row.labels or [], len(row.ids), 0, False, {})
