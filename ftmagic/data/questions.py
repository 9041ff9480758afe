"""Rows turned back into what was asked and what was answered, for trying a model on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from ftmagic.data.snapshot import all_rows, refuse_missing_rows
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.methods.rows import Rows
from ftmagic.records.data import Data
from ftmagic.records.examples import Function, Message, Row, Tool, pictures_in
from ftmagic.records.facts import Facts
from ftmagic.records.folder import RunFolder
from ftmagic.records.pictures import PLACE, Picture

END_OF_REASONING = "</think>"
_MOST_TRAINING_ROWS = 20_000

T = TypeVar("T")


@dataclass(frozen=True)
class Question:
    prompt: str | list[Message]
    """A text, or the turns before the answer."""
    reference: str | None = None
    tools: list[Tool] | None = None
    calls: tuple[Function, ...] = ()
    """Those that the reference makes."""

    @property
    def key(self) -> str:
        """The same for prompts that differ only in case and spacing."""
        turns = [] if isinstance(self.prompt, str) else self.prompt
        texts = [turn["content"] for turn in turns] or [self.shown]
        return " ".join(" ".join([*texts, *self.pictures]).casefold().split())

    @property
    def pictures(self) -> list[Picture]:
        return [] if isinstance(self.prompt, str) else pictures_in(self.prompt)

    @property
    def shown(self) -> str:
        if isinstance(self.prompt, str):
            return self.prompt
        text = str(self.prompt[-1]["content"])
        for picture in self.prompt[-1].get("images", ()):
            text = text.replace(PLACE, f"[{picture}] ", 1).rstrip()
        return text


def questions_of_run(folder: RunFolder, facts: Facts, limit: int) -> tuple[list[Question], bool]:
    """The evaluation rows, else a spread of training rows; and whether they are held out."""
    data = facts.data
    assert data
    refuse_missing_rows(folder, facts.sources)
    count = min(data.rows, sum(source.rows for source in facts.sources) or data.rows)
    if wanted := set(data.held_out_numbers[:limit]):
        rows = islice(enumerate(all_rows(folder)), max(wanted) + 1)
        chosen = [row for number, row in rows if number in wanted]
    else:
        spread = islice(_used_rows(folder, data), 0, count, max(count // limit, 1))
        chosen = [row for _, row in islice(spread, limit)]
    assert facts.plan
    return questions_in(chosen, METHODS[facts.plan.method].rows), bool(data.held_out_numbers)


def evaluation_questions(folder: RunFolder, facts: Facts, of_method: Rows) -> list[Question]:
    """All of `eval_data`, or of the rows that were set aside those that the run has noted."""
    return _ready_to_score(_of_the_run(folder, facts, held_out=True), of_method)


def some_of(items: Sequence[T], most: int) -> list[T]:
    """Evenly spread, since files are often sorted by their label."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def training_questions(folder: RunFolder, facts: Facts, of_method: Rows) -> list[Question]:
    """Those with a good answer, and of very many a spread."""
    every = -(-sum(each.rows for each in facts.sources) // _MOST_TRAINING_ROWS) or 1
    rows = islice(_of_the_run(folder, facts, held_out=False), 0, None, every)
    return [each for each in _ready_to_score(rows, of_method) if each.reference is not None]


def has_reasoning(folder: RunFolder, facts: Facts) -> bool:
    """Whether the run has learnt to reason before it answers."""
    rows = islice(_of_the_run(folder, facts, held_out=False), _MOST_TRAINING_ROWS)
    last_turns = (turn for row in rows for turn in row.get("chosen", row.get("messages", []))[-1:])
    return any(t.get("reasoning_content") or END_OF_REASONING in t["content"] for t in last_turns)


def without_reasoning(answer: str, opening: str = "") -> str:
    """`opening` is what the template writes before an answer's own text."""
    answer = answer.rpartition(END_OF_REASONING)[2]
    return (answer.rpartition(opening)[2] if opening else answer).strip()


def as_scored(question: Question) -> Question:
    reference = question.reference
    return replace(question, reference=reference and without_reasoning(reference))


def _ready_to_score(rows: Iterable[Row], of_method: Rows) -> list[Question]:
    return list(map(as_scored, questions_in(rows, of_method)))


def _of_the_run(folder: RunFolder, facts: Facts, *, held_out: bool) -> Iterator[Row]:
    assert facts.data
    refuse_missing_rows(folder, facts.sources)
    noted = set(facts.data.held_out_numbers)
    rows = _used_rows(folder, facts.data)
    return (row for number, row in rows if ("eval" in row or number in noted) == held_out)


def _used_rows(folder: RunFolder, data: Data) -> Iterator[tuple[int, Row]]:
    left_out = set(data.left_out_numbers)
    return (each for each in enumerate(all_rows(folder)) if each[0] not in left_out)


def questions_in(rows: Iterable[Row], of_method: Rows = DEFAULT_METHOD.rows) -> list[Question]:
    return [
        question if of_method.has_good_answer(row) else replace(question, reference=None)
        for row in rows
        if (question := question_of(row))
    ]


def question_of(row: Row) -> Question | None:
    if "text" in row:
        text = row["text"]
        middle = text.rfind(" ", 1, len(text) // 2 + 1)
        middle = middle if middle > 0 else len(text) // 2
        return Question(text[:middle], text[middle:])
    if "columns" in row:
        return Question(row["messages"], None, row.get("tools"))
    turns = row.get("messages", []) + row.get("chosen", [])
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant" and index]
    if not answers:
        return Question(turns, None, row.get("tools")) if turns else None
    answer = turns[answers[-1]]
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    reference = answer["content"] or (json.dumps(calls, ensure_ascii=False) if calls else "")
    return Question(turns[: answers[-1]], reference, row.get("tools"), tuple(calls))
