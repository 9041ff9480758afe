"""A run's rows as examples: what was asked, and what was answered."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from ftmagic.data.snapshot import all_rows, refuse_missing_rows
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.methods.method import Rows
from ftmagic.records.data import Data
from ftmagic.records.facts import Facts, Planned
from ftmagic.records.folder import RunFolder
from ftmagic.serving.predictor import EMPTY_PROMPT, END_OF_REASONING, Example, without_reasoning
from ftmagic.serving.turns import Row

_MOST_TRAINING_ROWS = 20_000

T = TypeVar("T")


def examples_of_run(folder: RunFolder, facts: Planned, limit: int) -> tuple[list[Example], bool]:
    """The evaluation rows, else a spread of training rows; and whether they are held out."""
    data = facts.data
    refuse_missing_rows(folder, facts.sources)
    count = min(data.rows, sum(source.rows for source in facts.sources) or data.rows)
    if wanted := set(data.held_out_numbers[:limit]):
        rows = islice(enumerate(all_rows(folder)), max(wanted) + 1)
        chosen = [row for number, row in rows if number in wanted]
    else:
        spread = islice(used_rows(folder, data), 0, count, max(count // limit, 1))
        chosen = [row for _, row in islice(spread, limit)]
    return examples_in(chosen, METHODS[facts.plan.method].rows), bool(data.held_out_numbers)


def evaluation_examples(folder: RunFolder, facts: Facts, of_method: Rows) -> list[Example]:
    """The evaluation rows that chose nothing: all of `eval_data`'s, or up to 2,000 set aside."""
    assert facts.data
    noted, chose = set(facts.data.held_out_numbers), set(facts.data.validation_numbers)
    rows = _rows_where(
        folder, facts, lambda n, row: ("eval" in row or n in noted) and n not in chose
    )
    return _ready_to_score(rows, of_method)


def validation_examples(folder: RunFolder, facts: Facts, of_method: Rows) -> list[Example]:
    """The evaluation rows that choose the step or the candidate."""
    assert facts.data
    chose = set(facts.data.validation_numbers)
    return _ready_to_score(_rows_where(folder, facts, lambda n, _: n in chose), of_method)


def some_of(items: Sequence[T], most: int) -> list[T]:
    """Up to `most` items, evenly spread, since files are often sorted by their label."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def training_examples(folder: RunFolder, facts: Facts, of_method: Rows) -> Iterator[Example]:
    """Every training row that has a good answer, as it is read."""
    for row in training_rows(folder, facts):
        yield from (
            each for each in _ready_to_score([row], of_method) if each.reference is not None
        )


def training_sample(folder: RunFolder, facts: Facts, of_method: Rows) -> list[Example]:
    """The training rows, or a random share of very many.

    Every n-th row could have the same label.
    """
    rows = sum(each.rows for each in facts.sources if not each.held_out)
    draw, share = random.Random(0), _MOST_TRAINING_ROWS / max(rows, 1)
    sample = [each for each in training_examples(folder, facts, of_method) if draw.random() < share]
    is_fitted = facts.data and facts.data.fits_validation
    return sample + validation_examples(folder, facts, of_method) if is_fitted else sample


def has_reasoning(folder: RunFolder, facts: Facts) -> bool:
    """Whether the run has learnt to reason before it answers."""
    rows = islice(training_rows(folder, facts), _MOST_TRAINING_ROWS)
    last_turns = (turn for row in rows for turn in row.get("chosen", row.get("messages", []))[-1:])
    return any(t.get("reasoning_content") or END_OF_REASONING in t["content"] for t in last_turns)


def _ready_to_score(rows: Iterable[Row], of_method: Rows) -> list[Example]:
    return [
        replace(each, reference=each.reference and without_reasoning(each.reference))
        for each in examples_in(rows, of_method)
    ]


def training_rows(folder: RunFolder, facts: Facts) -> Iterator[Row]:
    assert facts.data
    stored = folder.eval_rows()
    held_out = set(stored.all if stored else facts.data.held_out_numbers)
    return _rows_where(folder, facts, lambda n, row: "eval" not in row and n not in held_out)


def _rows_where(
    folder: RunFolder, facts: Facts, holds: Callable[[int, Row], bool]
) -> Iterator[Row]:
    assert facts.data
    refuse_missing_rows(folder, facts.sources)
    return (row for number, row in used_rows(folder, facts.data) if holds(number, row))


def used_rows(folder: RunFolder, data: Data) -> Iterator[tuple[int, Row]]:
    left_out = set(data.left_out_numbers)
    return (each for each in enumerate(all_rows(folder)) if each[0] not in left_out)


def examples_in(rows: Iterable[Row], of_method: Rows = DEFAULT_METHOD.rows) -> list[Example]:
    return [
        replace(
            example,
            reference=example.reference if of_method.has_good_answer(row) else None,
            id=row.get("at", ""),
            group=row.get("group", ""),
            is_model_labelled=row.get("by") == "teacher",
            teachers_answer=row.get("teacher"),
        )
        for row in rows
        if (example := example_of(row))
    ]


def example_of(row: Row) -> Example | None:
    if "text" in row:
        text = row["text"]
        middle = text.rfind(" ", 1, len(text) // 2 + 1)
        middle = middle if middle > 0 else len(text) // 2
        return Example(text[:middle], text[middle:])
    if "columns" in row:
        return Example(row["messages"], None, row.get("tools"))
    turns = row.get("messages", []) + row.get("chosen", [])
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]
    if not answers:
        return Example(turns, None, row.get("tools")) if turns else None
    answer = turns[answers[-1]]
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    reference = answer["content"] or (json.dumps(calls, ensure_ascii=False) if calls else "")
    asked = turns[: answers[-1]]
    is_empty = not any(turn["content"].strip() for turn in asked if turn["role"] != "system")
    problem = EMPTY_PROMPT if is_empty and asked[-1]["role"] == "user" else None
    return Example(asked, reference, row.get("tools"), tuple(calls), problem=problem)
