"""From a run's snapshot to an Arrow file of ids and labels, and the facts about it.

Rows stream through. What stays in memory is a few numbers for each.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import JsonValue

from ftmagic.data.chat import study_template, template_source
from ftmagic.data.examples import some_of
from ftmagic.data.holding_out import Digests
from ftmagic.data.preview import boxes_on_shrunk_images, histogram, study_images
from ftmagic.data.snapshot import all_rows, shared_by_all
from ftmagic.data.sources import times_in_an_epoch
from ftmagic.data.splitting import Split, StoredSplit, split_rows
from ftmagic.data.statistics import Indices, RowStatistics, digest_of
from ftmagic.data.tokens import Labeller, Tokenized
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe, faults_left_out
from ftmagic.records.data import Data, Fault, TokenRow
from ftmagic.records.folder import EvalRows, RunFolder
from ftmagic.serving.chat import ChatFormat
from ftmagic.serving.turns import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ftmagic.serving.vision import Vision


_BATCH_ROWS = 500
_HELD_OUT_NOTED = 2000
_BATCH_CHARACTERS = 1_000_000
_TOKENS = pa.list_(pa.int32())
_ANSWERS = {"input_ids": _TOKENS, "labels": _TOKENS}
_OF_IMAGES = {"pictures": pa.list_(pa.string()), "text_before": pa.int32()}
_COLUMNS = {
    "answers": _ANSWERS,
    "pairs": _ANSWERS | {"rejected_ids": _TOKENS, "rejected_labels": _TOKENS},
    "prompts": _ANSWERS | {"row": pa.large_string()},
}


@dataclass(frozen=True)
class Prepared:
    path: Path
    lengths: NDArray[np.int32]
    """The length of every sequence in the file, after any cut."""
    train: Indices
    """A sequence stands here as often as its source's `weight` says."""
    held_out: Indices
    """The sequences that are evaluated as training goes."""
    test: Indices
    """The sequences that are kept for the closing score alone."""
    row_numbers: Indices
    """For each sequence, its row's number in the snapshot."""
    answers: Digests
    trained: NDArray[np.int32]
    """For each sequence, the digest of its row's answer, and its tokens that carry loss."""
    facts: Data

    def decided(self) -> EvalRows:
        numbers = np.unique(self.row_numbers[np.concatenate([self.held_out, self.test])])
        return EvalRows(all=numbers.tolist(), validation=self.facts.validation_numbers)

    def oversampled(self, weights: Mapping[str, float], seed: int) -> "Prepared":
        """The rows, with those of each label repeated as its weight says."""
        each = np.ones(len(self.train))
        for label, weight in weights.items():
            each[self.answers[self.train] == np.uint64(digest_of(label))] = weight
        train = np.repeat(self.train, times_in_an_epoch(each, seed))
        sizes = {
            "rows": len(train),
            "tokens": int(self.lengths[train].sum(dtype=np.int64)),
            "trained_tokens": int(self.trained[train].sum(dtype=np.int64)),
        }
        return replace(self, train=train, facts=self.facts.model_copy(update=sizes))


def prepare(
    recipe: Recipe,
    folder: RunFolder,
    tokenizer: "PreTrainedTokenizerBase",
    *,
    context: int | None,
    model_stop_ids: Sequence[int],
    path: Path,
    progress: Callable[[int], None],
    vision: "Vision | None" = None,
    split: StoredSplit | None = None,
) -> Prepared:
    images = study_images(recipe, folder, vision) if vision else None
    options = _template_options(recipe, tokenizer, folder.rows("train"))
    template = study_template(tokenizer, options, model_stop_ids, folder.images.exists())
    system, tools = shared_by_all(folder, recipe.system)
    chat = ChatFormat(tokenizer, template, recipe.system or system, vision)
    left_out = faults_left_out(recipe)
    limit = context if recipe.max_length == "auto" else recipe.max_length
    method = method_of(recipe)
    train_on = method.rows.train_on if recipe.train_on == "auto" else recipe.train_on
    labeller = Labeller(chat, train_on, limit, recipe.long_rows, "no_stop" not in left_out)
    statistics = RowStatistics(tokenizer, method.rows, left_out)
    extras = [(each.role, pa.float64()) for each in method.rows.extras]
    more = ({"extras": pa.struct(extras)} if extras else {}) | (_OF_IMAGES if vision else {})
    schema = pa.schema(_COLUMNS[method.rows.kind] | more)
    with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
        for batch in _batches(all_rows(folder)):
            examples = labeller.label(batch)
            entered = zip(batch, examples, strict=True)
            kept = [(row, each) for row, each in entered if statistics.add(row, each)]
            stored = [_stored(row, sequence) for row, each in kept for sequence in each.sequences]
            writer.write_batch(pa.RecordBatch.from_pylist(stored, schema))
            progress(len(statistics.full_lengths))
    sides = split_rows(recipe, folder, statistics, split)
    owners = np.frombuffer(statistics.owners, np.int32)
    row_numbers, trained = np.array(statistics.row_numbers, np.intp), np.array(statistics.trained)
    times = times_in_an_epoch(np.frombuffer(statistics.weights) * sides.trains, recipe.seed)
    train, sizes = np.repeat(np.arange(len(owners)), times[owners]), np.bincount(owners)
    digests = statistics.prompts_and_answers
    faults = statistics.faults()
    if vision and (boxes := boxes_on_shrunk_images(folder, vision)):
        faults["pixel_boxes"] = boxes
    earlier = folder.earlier_runs() if folder.earlier_rows.exists() else []
    are_known = bool(earlier) and all(each.rows_are_known for each in earlier)
    lengths = np.frombuffer(statistics.lengths, np.int32)
    full_lengths = np.frombuffer(statistics.full_lengths, np.int32)
    full_lengths = full_lengths[full_lengths > 0] if full_lengths.any() else full_lengths
    longest = int(full_lengths.max())
    facts = Data(
        **split_facts(statistics, sides, left_out),
        rows=len(train),
        kind=method.rows.kind,
        earlier_rows_unknown=folder.starting_adapter.exists() and not are_known,
        tokens=int(lengths[train].sum(dtype=np.int64)),
        trained_tokens=int(trained[train].sum(dtype=np.int64)),
        longest=longest,
        median=int(np.median(full_lengths)),
        longest_answer=statistics.longest_answer or method.option("max_completion_length") or 0,
        max_length=min(longest, limit or longest)
        if recipe.max_length == "auto"
        else recipe.max_length,
        largest_token_id=max(statistics.token_ids, default=0),
        special_tokens={
            i: text for i, text in statistics.controls.items() if i in statistics.token_ids
        },
        template=chat.template,
        system=system,
        tools=tools,
        rows_split=int((sizes > 1).sum()),
        split_into=int(sizes[sizes > 1].sum()),
        extra_totals={
            role: float(np.array(each)[train].sum()) for role, each in statistics.extras.items()
        },
        faults=faults,
        histogram=histogram(full_lengths),
        previews=statistics.previews(),
        images=images,
    )
    watched = sides.validates if sides.validates.any() else sides.evaluates
    held_out, test = (np.flatnonzero(it[owners]) for it in (watched, sides.evaluates & ~watched))
    about = row_numbers[owners], digests[owners, 1], trained
    return Prepared(path, lengths, train, held_out, test, *about, facts)


def split_facts(statistics: RowStatistics, sides: Split, left_out: set[Fault]) -> dict[str, Any]:
    """The fields of `Data` that say which rows are on which side."""
    numbers = np.array(statistics.row_numbers, np.intp)
    validation = numbers[sides.validates].tolist()
    noted = some_of(numbers[sides.evaluates & ~sides.validates].tolist(), _HELD_OUT_NOTED)
    used = numbers[sides.trains | sides.evaluates]
    dropped = np.setdiff1d(np.arange(len(statistics.full_lengths)), used)
    digests = statistics.prompts_and_answers
    return {
        "conversations": statistics.conversations,
        "eval_rows": int(sides.evaluates.sum()),
        "eval_reason": sides.reason,
        "held_out_numbers": sorted(noted + validation),
        "validation_numbers": validation,
        "distinct_prompts": len(np.unique(digests[sides.trains, 0])),
        "distinct_answers": len(np.unique(digests[sides.trains, 1])),
        "rows_dropped": len(dropped),
        "left_out_for": sorted(left_out),
        "left_out_numbers": dropped.tolist(),
    }


def _stored(row: Row, tokens: Tokenized) -> TokenRow:
    stored: TokenRow = {"input_ids": tokens.ids, "labels": tokens.labels}
    stored["pictures"] = [str(name) for name, _ in tokens.images]
    stored["text_before"] = tokens.images[0][1].start if tokens.images else len(tokens.ids)
    if worse := tokens.rejected:
        stored["rejected_ids"], stored["rejected_labels"] = worse.ids, worse.labels
    if "columns" in row:
        stored["row"] = json.dumps(row)
    if "extras" in row:
        stored["extras"] = row["extras"]
    return stored


def _template_options(
    recipe: Recipe, tokenizer: "PreTrainedTokenizerBase", rows: Path
) -> dict[str, JsonValue]:
    """Thinking mode follows the data, unless the recipe sets it."""
    options = dict(recipe.template_options)
    if "enable_thinking" in template_source(tokenizer) and "enable_thinking" not in options:
        with rows.open("rb") as file:
            thinks = any(b"</think>" in line or b'"reasoning_content":' in line for line in file)
        options["enable_thinking"] = thinks
    return options


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += len(row.get("text", ""))
        characters += sum(len(turn["content"]) for turn in row.get("messages", ()))
        if len(batch) == _BATCH_ROWS or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
