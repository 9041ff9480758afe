"""A run's rows for a classifier: their sides and their facts, and how an encoder reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ftmagic.data.examples import example_of, examples_in
from ftmagic.data.prepare import split_facts
from ftmagic.data.preview import histogram, preview
from ftmagic.data.snapshot import all_rows, refuse_missing_rows
from ftmagic.data.sources import times_in_an_epoch
from ftmagic.data.splitting import StoredSplit, split_rows
from ftmagic.data.statistics import RowStatistics
from ftmagic.data.tokens import Tokenized
from ftmagic.messages import code, occurrences
from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe, faults_left_out
from ftmagic.records.data import NO_LOSS, Data, Fault, Piece, Preview
from ftmagic.records.facts import Facts
from ftmagic.records.folder import EvalRows, RunFolder
from ftmagic.serving.predictor import Example, without_reasoning
from ftmagic.serving.prompts import text_of
from ftmagic.serving.turns import Row

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ftmagic.serving.reading import Reading, Tokens

_BYTES_A_TOKEN, _LONGEST_COUNTED = 4, 10**6
_TAGGING = "The head tags each token, and a long row is read in windows."


@dataclass(frozen=True)
class Labelled:
    facts: Data
    """Its tokens are estimated from the texts' sizes."""
    eval_rows: EvalRows


def prepare_labelled(recipe: Recipe, folder: RunFolder, split: StoredSplit | None) -> Labelled:
    statistics = RowStatistics(None, method_of(recipe).rows, faults_left_out(recipe))
    for row in all_rows(folder):
        statistics.add(row, _sized(row))
    sides, lengths = split_rows(recipe, folder, statistics, split), np.array(statistics.lengths)
    longest = int(lengths.max(initial=0))
    facts = Data(
        **split_facts(statistics, sides, faults_left_out(recipe)),
        for_a_classifier=True,
        rows=int(sides.trains.sum()),
        tokens=int(lengths[sides.trains].sum()),
        trained_tokens=0,
        longest=longest,
        max_length=longest,
        faults=statistics.faults(),
    )
    numbers = np.array(statistics.row_numbers, np.intp)[sides.evaluates].tolist()
    return Labelled(facts, EvalRows(all=numbers, validation=facts.validation_numbers))


def epoch_of(folder: RunFolder, facts: Facts, rows: Labelled, seed: int) -> list[Example]:
    """The training rows, each as often as its source's `weight` says."""
    held_out, examples, weights = {*rows.eval_rows.all, *rows.facts.left_out_numbers}, [], []
    refuse_missing_rows(folder, facts.sources)
    for number, row in enumerate(all_rows(folder)):
        for each in () if number in held_out else examples_in([row]):
            examples.append(replace(each, reference=without_reasoning(each.reference or "")))
            weights.append(row.get("weight", 1))
    times = times_in_an_epoch(np.array(weights, float), seed)
    return [each for each, count in zip(examples, times, strict=True) for _ in range(count)]


def as_encoded(
    facts: Data,
    examples: Sequence[Example],
    rows: "Sequence[list[Tokens]]",
    tokenizer: "PreTrainedTokenizerBase",
    reading: "Reading",
) -> Data:
    """The facts with the tokens that an encoder makes of the training rows."""
    cut = [it for it, row in zip(examples, rows, strict=True) if any(each.is_cut for each in row)]
    lengths = np.array([max(len(each.ids) for each in row) for row in rows], np.int32)
    whole = tokenizer(
        [text_of(each)[:_LONGEST_COUNTED] for each in cut[:1000]] or [""], verbose=False
    )
    longest = max(int(lengths.max()) + bool(cut), *map(len, whole["input_ids"]))
    shown = dict.fromkeys([*range(min(2, len(rows))), int(lengths.argmax())])
    faults = {"cut": occurrences([each.id for each in cut])} if cut else {}
    return facts.model_copy(
        update={
            "rows": len(rows),
            "tokens": sum(len(each.ids) for row in rows for each in row),
            "longest": longest,
            "median": int(np.median(lengths)),
            "max_length": reading.max_length,
            "histogram": histogram(lengths),
            "faults": facts.faults | faults,
            "previews": [encoder_preview(examples[n], rows[n], tokenizer) for n in shown],
            "reading": _TAGGING if facts.for_extraction else _reading_words(reading),
        }
    )


def encoder_preview(
    example: Example, row: "list[Tokens]", tokenizer: "PreTrainedTokenizerBase"
) -> Preview:
    """What the encoder reads, and the answer that its head learns."""
    ids = [token for each in row for token in each.ids]
    read = Tokenized(ids, [NO_LOSS] * len(ids), len(ids), 0, False, {})
    shown = preview(read, example.id, tokenizer, dict.fromkeys(tokenizer.all_special_ids, ""))
    arrow = Piece(text=" → ", trained=False, special=False)
    answer = Piece(text=example.reference or "", trained=True, special=False)
    return shown.model_copy(update={"pieces": [*shown.pieces, arrow, answer]})


def _reading_words(reading: "Reading") -> str:
    pooling = "its first token's state" if reading.pooling == "cls" else "the mean of its states"
    words = f"The head reads {pooling}"
    words += f", and each text starts with `{reading.prompt}`" if reading.prompt else ""
    how = "are each embedded by itself" if reading.is_apart else "are read as a pair"
    return f"{words}. {code(reading.pair)} {how}." if reading.pair else f"{words}."


def _sized(row: Row) -> Tokenized:
    """A stand-in of about the row's length, whose last token is the answer."""
    example, faults = example_of(row), dict[Fault, str]()
    length = 2 + len(text_of(example).encode()) // _BYTES_A_TOKEN if example else 1
    if not example or example.reference is None:
        faults["no_answer"] = ""
    elif not example.reference.strip():
        faults["empty_answer"] = ""
    if example and example.problem:
        faults["empty_prompt"] = ""
    labels = [NO_LOSS] * (length - 1) + [0]
    return Tokenized([0] * length, labels, length, 1, "text" not in row, faults)
