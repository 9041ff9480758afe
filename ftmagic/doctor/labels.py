"""The facts about a Trainer's rows: what carries loss, how each ends, and faults in its columns."""

import json
import math
import re
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import datasets
import numpy as np
from jinja2 import TemplateError

from ftmagic.data.chat import added_tokens
from ftmagic.data.preview import histogram, preview
from ftmagic.data.tokens import Tokenized
from ftmagic.doctor.batches import Row, Sample, TargetReader
from ftmagic.doctor.trainer import is_trl
from ftmagic.messages import Occurrences, occurrences, shortened
from ftmagic.records.data import NO_LOSS, Data, Fault
from ftmagic.records.trainer import ObservedLoss
from ftmagic.serving.chat import Template

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, Trainer


_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "model"}
# Enough of a turn to find it by.
_PROBE_CHARACTERS = 24
_MISSING_AS_TEXT = re.compile(r"\b(None|nan)\b")

# A template may put a line break or two after its stop token.
_TAIL = 4
_SHORTEST_BLOCK = 16
_FIRST_PREVIEWS = 2


def turns_of(columns: dict[str, object]) -> list[dict[str, Any]]:
    lists = (columns.get(name) for name in ("messages", "prompt", "completion"))
    turns = [turn for each in lists if isinstance(each, list) for turn in each]
    return [turn for turn in turns if isinstance(turn, dict) and "role" in turn]


def column_faults(
    columns: dict[str, object], ids: list[int], tokenizer: "PreTrainedTokenizerBase", is_whole: bool
) -> dict[Fault, str]:
    turns, text = turns_of(columns), tokenizer.decode(ids)
    calls = [call.get("function", call) for turn in turns for call in turn.get("tool_calls") or ()]
    arguments = [call.get("arguments") for call in calls]
    missing = [name for name, value in columns.items() if _is_missing(value)]
    faults: dict[Fault, str] = {}
    if unknown := [turn["role"] for turn in turns if turn["role"] not in _ROLES]:
        faults["unknown_role"] = shortened(str(unknown[0]))
    elif is_whole and (lost := _lost_turn(turns, calls, text)):
        faults["turn_lost"] = lost
    elif is_whole and turns and _prompt_differs(columns, text, tokenizer):
        faults["prompt_differs"] = ""
    if any(isinstance(each, str) and json.dumps(each)[1:-1] in text for each in arguments):
        faults["string_arguments"] = ""
    if _has_null([columns.get("tools") or [], arguments]) and re.search(r"\b(null|None)\b", text):
        faults["null_keys"] = ""
    if missing and not turns and _MISSING_AS_TEXT.search(text):
        faults["missing_cell"] = shortened(missing[0])
    return faults


def _lost_turn(
    turns: list[dict[str, object]], calls: list[dict[str, object]], text: str
) -> str | None:
    written = _letters(text)
    for turn in turns:
        content = turn.get("content")
        # Templates drop the reasoning of earlier turns on purpose, and escape a tool's result.
        if isinstance(content, str) and turn["role"] in ("system", "user", "assistant"):
            said = _letters(content.rpartition("</think>")[2])
            if said[:_PROBE_CHARACTERS] not in written:
                return f"a turn of the {turn['role']}"
    is_lost = any(_letters(str(call.get("name"))) not in written for call in calls)
    return "a tool call" if is_lost else None


def _prompt_differs(
    columns: dict[str, Any], text: str, tokenizer: "PreTrainedTokenizerBase"
) -> bool:
    if not isinstance(columns.get("prompt"), list) or columns.get("tools"):
        return False
    options = columns.get("chat_template_kwargs") or {}
    try:
        asked = tokenizer.apply_chat_template(
            columns["prompt"], add_generation_prompt=True, tokenize=False, **options
        )
    except (TemplateError, ValueError):  # the trainer was given a template of its own
        return False
    return not _letters(text).startswith(_letters(asked))


def _letters(text: str) -> str:
    """Decoding changes spaces, and a normalizer may change whatever is not ASCII."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _has_null(value: object) -> bool:
    if isinstance(value, dict):
        return any(
            (each is None and k != "default") or _has_null(each) for k, each in value.items()
        )
    return isinstance(value, list) and any(map(_has_null, value))


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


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
