"""People's answers, which find their rows by the prompts, and the file that holds them."""

import csv
import io
import json
import os
import shutil
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast, get_args

from ftmagic.data.sources import Lines
from ftmagic.data.writers import as_written, could_run
from ftmagic.host.storage import writing
from ftmagic.labelling.store import digest
from ftmagic.messages import DataError, code, shortened
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.sources import Source
from ftmagic.records.files import write_once
from ftmagic.serving.cells import BadRow, column_named, folded, is_blank
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import Cells, Joining, PromptBuilder
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import Task

Decision = Literal["keep", "change", "drop", "sample", "add"]
Record = dict[str, object]

_MESSAGES = "messages"


@dataclass(frozen=True)
class Correction:
    key: str
    """Empty for a row that decides nothing yet."""
    answer: str
    decision: Decision
    place: str
    record: Record
    example: Example | None = field(default=None, compare=False)


def content_key(example: Example) -> str:
    """The same for prompts that differ only in what a spreadsheet or an editor may change."""
    said = (unicodedata.normalize("NFC", turn["content"]).split() for turn in example.turns)
    return digest(list(said), example.images)


@dataclass(frozen=True)
class CorrectionsFormat:
    """The columns of a task's corrections."""

    task: Task
    is_record: bool
    """Whether each answer column is a field of a record."""

    @classmethod
    def of(cls, task: Task, recipe: Recipe) -> "CorrectionsFormat":
        roles = recipe.data[0].columns or recipe.columns
        named = roles.by_role().get("completion") if roles else None
        columns = [*named] if isinstance(named, tuple) else task.answer_columns[:1]
        return cls(replace(task, answer_columns=columns or ["completion"]), type(named) is tuple)

    @property
    def decision_column(self) -> str:
        own = map(folded, (*self.task.prompt_columns, *self.task.answer_columns))
        return "review_decision" if "decision" in own else "decision"

    def read(self, source: Source, recipe: Recipe) -> list[Correction]:
        found: dict[object, Correction] = {}
        for table, number, cells, is_empty in Lines(source, self.used, recipe, keeps_all=True):
            if is_empty:
                continue
            names = [*(table.headings or ()), *cells]
            record = dict.fromkeys(names) | {name: _as_typed(it) for name, it in cells.items()}
            try:
                own = self._correction(record, table.folder, table.place(number))
            except BadRow as fault:
                raise table.refuse(number, fault.cause, fault.fix) from None
            first = found.setdefault(own.key or len(found), own)
            if (first.answer, first.decision == "drop") != (own.answer, own.decision == "drop"):
                cause = f"{own.place} and {first.place} give one prompt different answers."
                raise DataError(cause, "Remove one of the two.")
        return list(found.values())

    def cells_of(self, example: Example, answer: str) -> Record:
        """The row as the user's table has it, as far as its prompt and its answer tell."""
        builder = PromptBuilder(self.task.columns.choices[0], True)
        prompt = builder.row_of(example)
        is_flat = prompt and not any(isinstance(each, list) for each in prompt.values())
        if not (prompt and is_flat and content_key(builder.build(prompt)) == content_key(example)):
            prompt = PromptBuilder({_MESSAGES: _MESSAGES}, True).row_of(example) or {}
        names, record = self.task.answer_columns, parsed(answer)
        if not self.is_record:
            return prompt | {names[0]: answer}
        return prompt | {name: record.get(name) if type(record) is dict else None for name in names}

    def used(self, names: Sequence[str]) -> list[str]:
        answers = filter(None, (column_named(names, each) for each in self.task.answer_columns))
        return [*self.task.columns.used(names), *answers]

    def _correction(self, record: Record, folder: Path, place: str) -> Correction:
        names, wanted = list(record), self.task.answer_columns
        builder = self.task.columns.fitting(names)
        if not builder or not all(column_named(names, name) for name in wanted):
            raise BadRow(
                f"corrections need the columns {code([*self.task.prompt_columns, *wanted])}, and "
                f"this row has {code(names, most=30)}.",
                "Give them the headings that `data` has.",
            )
        example = builder.build(record, folder)
        if example.problem and not is_blank(record.get(_MESSAGES)):
            example = PromptBuilder({_MESSAGES: _MESSAGES}, True).build(record, folder)
        if example.problem:
            raise BadRow(example.problem[:1].lower() + example.problem[1:], "Mend or remove it.")
        word = as_written(record.get(column_named(names, self.decision_column) or "")).strip()
        if word and word.lower() not in get_args(Decision):
            cause = f"`{self.decision_column}` holds `{shortened(word)}`."
            raise BadRow(cause, f"Write {code(get_args(Decision), 'or')}, or leave it empty.")
        own = [str(column_named(names, name)) for name in wanted]
        is_open = not word and all(is_blank(record[name]) for name in own)
        joining = Joining({"completion": tuple(wanted) if self.is_record else own[0]})
        turns = Cells(joining.record(record), joining.asked).turns("completion", "assistant")
        decision = cast(Decision, word.lower() or "change")
        key = "" if is_open else content_key(example)
        return Correction(key, turns[-1]["content"].strip(), decision, place, record, example)


class CorrectionsFile:
    """The CSV file of a review. It is read again whenever someone else has saved it."""

    def __init__(self, path: Path, format: CorrectionsFormat, recipe: Recipe) -> None:
        self.as_named, self.path = path, path.absolute()  # the kernel may change its folder
        self._format, self._recipe = format, recipe
        self._rows: list[Correction] = []
        self._stamp: object = None

    def corrections(self) -> dict[str, Correction]:
        if (stamp := self._present_stamp()) != self._stamp:
            is_filled = stamp and self.path.stat().st_size
            source = Source(source=str(self.path))
            self._rows = self._format.read(source, self._recipe) if is_filled else []
            self._stamp = stamp
        return self.known

    @property
    def known(self) -> dict[str, Correction]:
        """The corrections as they were last read or saved."""
        return {each.key: each for each in self._rows if each.key}

    def has_decisions(self) -> bool:
        """Whether the file is empty, or has the column that a review writes."""
        lines = Lines(
            Source(source=str(self.path)), self._format.used, self._recipe, keeps_all=True
        )
        first = next(iter(lines), None) if self.path.stat().st_size else None
        return not first or bool(
            column_named([*first.table.headings], self._format.decision_column)
        )

    def create(self) -> None:
        if not self.path.exists():
            self._save([])

    def decide(self, example: Example, answer: str, decision: Decision) -> None:
        key, cells = content_key(example), self._format.cells_of(example, answer)
        before = self.corrections().get(key)
        record = dict(before.record) if before else {}
        names = list(dict.fromkeys(name for each in self._rows[:1] for name in each.record))
        for name, cell in (cells | {self._format.decision_column: decision}).items():
            is_an_image = isinstance(cell, bytes)
            record[column_named(names, name) or name] = self._kept(example) if is_an_image else cell
        self.put(key, Correction(key, answer, decision, "", record))

    def put(self, key: str, correction: Correction | None) -> None:
        """Save the correction in the place of the one with that key. None removes that one."""
        is_new = key not in self.corrections()
        rows = [correction if each.key == key else each for each in self._rows]
        self._save(list(filter(None, [*rows, correction if is_new else None])))

    def _kept(self, example: Example) -> str:
        """An image is copied beside the file, which must outlive the run."""
        image = example.images[0]
        relative = Path(f"{self.path.stem}-images", Path(image).name)
        if not (path := self.path.parent / relative).exists():
            write_once(path, image.content)
        return relative.as_posix()

    def _save(self, rows: list[Correction]) -> None:
        task = self._format.task
        usual = [*task.prompt_columns, *task.answer_columns, self._format.decision_column]
        names = list(dict.fromkeys(name for each in rows for name in each.record))
        names += [name for name in usual if not column_named(names, name)]
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, line) for line in _lines(names, rows))
        # Written beside it and then moved, so that a kill leaves the old file or the new one.
        staged = self.path.with_name(f".{self.path.name}.{os.getpid()}.partial")
        cure = "If a spreadsheet has it open, close it there."
        with writing("The corrections", self.path, cure):
            staged.unlink(missing_ok=True)
            write_once(staged, text.getvalue().encode("utf-8-sig"), durably=True)
            shutil.move(staged, self.path, shutil.copyfile)
        self._rows, self._stamp = rows, self._present_stamp()

    def _present_stamp(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        return (about := self.path.stat()).st_mtime_ns, about.st_size


def _lines(names: list[str], rows: list[Correction]) -> Iterator[Sequence[object]]:
    yield names
    yield from ([each.record.get(name) for name in names] for each in rows)


def _inert(cell: object) -> str:
    """An apostrophe keeps a spreadsheet from running the cell. `_as_typed` takes it off again."""
    text = json.dumps(cell, ensure_ascii=False) if isinstance(cell, Mapping) else as_written(cell)
    return f"'{text}" if could_run(text.lstrip("'")) else text


def _as_typed(cell: object) -> object:
    is_escaped = isinstance(cell, str) and cell.startswith("'") and could_run(cell.lstrip("'"))
    return str(cell)[1:] if is_escaped else cell
