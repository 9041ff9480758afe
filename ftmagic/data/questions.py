"""Rows turned back into what was asked and what was answered, for trying a model on."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

from ftmagic.data.snapshot import all_rows, refuse_missing_rows
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.methods.rows import Rows
from ftmagic.records.examples import Message, Row, Tool
from ftmagic.records.facts import Facts
from ftmagic.records.folder import RunFolder


@dataclass(frozen=True)
class Question:
    prompt: str | list[Message]
    """A text, or the turns before the answer."""
    reference: str | None = None
    tools: list[Tool] | None = None

    @property
    def shown(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else str(self.prompt[-1]["content"])


def questions_of_run(folder: RunFolder, facts: Facts, limit: int) -> tuple[list[Question], bool]:
    """The evaluation rows, else a spread of training rows; and whether they are held out."""
    data = facts.data
    assert data
    refuse_missing_rows(folder, facts.sources)
    count = min(data.rows, sum(source.rows for source in facts.sources) or data.rows)
    spread = range(0, count, max(count // limit, 1))
    wanted = set((data.held_out_numbers or spread)[:limit])
    rows = islice(enumerate(all_rows(folder)), max(wanted) + 1)
    chosen = (row for number, row in rows if number in wanted)
    assert facts.plan
    return questions_in(chosen, METHODS[facts.plan.method].rows), bool(data.held_out_numbers)


def questions_in(rows: Iterable[Row], of_method: Rows = DEFAULT_METHOD.rows) -> list[Question]:
    return [
        question if of_method.has_good_answer(row) else replace(question, reference=None)
        for row in rows
        if (question := _question(row))
    ]


def _question(row: Row) -> Question | None:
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
    return Question(turns[: answers[-1]], reference, row.get("tools"))
