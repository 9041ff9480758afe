"""A review as a machine that takes keys: which row is shown, what is typed, and what is saved."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from ftmagic.labelling.corrections import Correction, CorrectionsFile, Decision, content_key
from ftmagic.labelling.forms import AnswerForm, Misfit
from ftmagic.labelling.suspects import Suspect
from ftmagic.messages import FtmagicError, shortened
from ftmagic.serving.cells import folded
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import tags_in

ENTER, BACKSPACE = "\n", "\b"
SUSPECTS_AT_A_TIME, SAMPLE_AT_A_TIME = 300, 200
MOST_OPTIONS = 9

_LIKELY_OPTIONS = 5

Title = Literal["Suspects", "Held back", "Random sample"]


@dataclass(frozen=True)
class Option:
    """What a digit chooses: a label, a tag, a field, or the suggested answer."""

    value: str
    detail: str = ""
    is_set: bool = False


@dataclass
class Queue:
    rows: list[Suspect]
    title: Title
    keys: list[str] = field(default_factory=list)
    position: int = 0

    @property
    def is_blind(self) -> bool:
        """The random sample shows no answer that could sway the reader."""
        return self.title == "Random sample"

    @property
    def is_new(self) -> bool:
        """Whether the rows are not the run's own, and have the model's best guess as the answer."""
        return self.title == "Held back"

    def is_decided(self, correction: Correction | None) -> bool:
        """A row that was reviewed with a suggestion beside it is asked again for the sample."""
        if not correction:
            return False
        return not self.is_blind or correction.decision in ("sample", "drop")


class Review:
    typed: str | None
    """What is being typed, if anything: a search, a number, a text, or the value of `field`."""
    field: str | None
    draft: str
    """The answer that `k` saves."""

    def __init__(
        self,
        form: AnswerForm,
        file: CorrectionsFile,
        suspects: Sequence[Suspect],
        sample: Sequence[Suspect],
        title: Title = "Suspects",
    ) -> None:
        self.form, self.file, self._kind = form, file, form.task.kind
        self._suspects = self._queue(suspects, SUSPECTS_AT_A_TIME, title)
        self._sample = self._queue(sample, SAMPLE_AT_A_TIME, "Random sample")
        self._steps: list[tuple[Queue, int, Correction | None]] = []
        """For each decision or skip: where it was, and what the file held before."""
        self.queue, self.notice, self.is_error = self._suspects, "", False
        self._arrive()

    def _queue(self, rows: Sequence[Suspect], at_a_time: int, title: Title) -> Queue:
        """The first batch that has an open row, with the batches before it."""
        queue, known = Queue([], title), self.file.corrections()
        for row in rows:
            if queue.rows and not len(queue.rows) % at_a_time and queue.position < len(queue.rows):
                break
            queue.rows.append(row)
            queue.keys.append(key := content_key(row.example))
            is_next = queue.position == len(queue.rows) - 1
            queue.position += is_next and queue.is_decided(known.get(key))
        return queue

    @property
    def row(self) -> Suspect | None:
        return next(iter(self.queue.rows[self.queue.position :]), None)

    @property
    def other_queue(self) -> Queue:
        return self._suspects if self.queue.is_blind else self._sample

    @property
    def is_changed(self) -> bool:
        """Whether the draft is another answer than the row has."""
        return bool(self.row) and self.draft != self._present(self.row)

    @property
    def is_searched(self) -> bool:
        """Whether typing searches the labels, tags or fields. Otherwise it gives a new answer."""
        return bool(self.form.keys) or self._kind in ("label", "tags")

    def tally(self) -> tuple[int, int]:
        """How many of the queue's rows are decided, and how many of those had a wrong answer."""
        known, done, wrong = self.file.known, 0, 0
        for row, key in zip(self.queue.rows, self.queue.keys, strict=True):
            if self.queue.is_decided(own := known.get(key)) and own:
                done += 1
                is_other = not self._is_its_answer(row, own.answer)
                wrong += own.decision == "change" or (
                    own.decision in ("sample", "add") and is_other
                )
        return done, wrong

    def options(self) -> list[Option]:
        if not (row := self.row) or self.field is not None:
            return []
        if self.form.keys:
            record = self._record
            names = self._matches(self.form.keys) if self.typed is not None else self.form.keys
            return [Option(name, _shown(record.get(name))) for name in names[:MOST_OPTIONS]]
        if self._kind not in ("label", "tags"):
            is_offered = row.suggestion and self.typed is None
            return [Option(row.suggestion, "suggested")] if is_offered else []
        labels, given = list(self.form.task.label_counts), self._tags(self._present(row))
        if self.typed is not None:
            names = self._matches([*row.chances, *labels])
        elif self.queue.is_blind:
            names = labels if len(labels) <= MOST_OPTIONS else self._tags(self.draft)
        else:
            others = [name for name in row.chances if name not in given]
            names = others if len(labels) <= MOST_OPTIONS else others[:_LIKELY_OPTIONS]
            names = [*given, *names, *self._tags(self.draft)] if self._kind == "tags" else names
        return [
            Option(
                name,
                f"{row.chances[name]:.0%}" if name in row.chances else "",
                self._kind == "tags" and name in self._tags(self.draft),
            )
            for name in list(dict.fromkeys(names))[:MOST_OPTIONS]
        ]

    def press(self, key: str) -> None:
        """A key that fails leaves the row as it is, with the cause in `notice`."""
        with self._telling_failures():
            if self.typed is None:
                self._command(key.lower())
            else:
                self._type(key)

    def click(self, key: str) -> None:
        """A button ends what is being typed. A digit chooses among the options that are shown."""
        chosen = self._option(key)
        self.typed = self.field = None
        with self._telling_failures():
            if chosen:
                self._choose(chosen)
            else:
                self._command(key)

    @contextmanager
    def _telling_failures(self) -> Iterator[None]:
        try:
            yield
        except Misfit as misfit:
            self._say(f"Not saved, because {misfit}.", is_error=True)
        except FtmagicError as error:
            self._say(f"Not saved. {error}", is_error=True)

    def _command(self, key: str) -> None:
        if key == "u":
            self._undo()
        elif key == "r":
            self.queue = self.other_queue
            self._say("")
            self._advance()
        elif not self.row:
            return
        elif key in ("k", ENTER):
            self._decide(self.draft)
        elif key == "d":
            self._decide("" if self.queue.is_new else self._present(self.row), "drop")
        elif key == "s":
            self._pass(self.file.corrections().get(self._key), "Skipped.")
        elif key == "/":
            self.typed = ""
        elif option := self._option(key):
            self._choose(option)

    def _type(self, key: str) -> None:
        typed = self.typed or ""
        is_a_search = self.field is None and self.is_searched
        if key == BACKSPACE:
            self.typed, self.field = (typed[:-1], self.field) if typed else (None, None)
        elif key != ENTER:
            self.typed = typed + key
            # A digit chooses, unless it goes on with a name.
            if is_a_search and not self.options():
                self.typed = typed
                if option := self._option(key):
                    self._choose(option)
                else:
                    self.typed = typed + key
        elif is_a_search:
            if options := self.options():
                self._choose(options[0])
        elif self.field is not None:
            changed = self._record | {self.field: typed.strip() or None}
            self.draft = self.form.from_a_person(json.dumps(changed))
            self.typed = self.field = None
            self._say("")
        elif typed.strip():
            self._decide(typed)

    def _option(self, key: str) -> Option | None:
        numbered = {str(number): each for number, each in enumerate(self.options(), 1)}
        return numbered.get(key)

    def _choose(self, option: Option) -> None:
        self.typed = None
        if self.form.keys:
            self.typed, self.field = "", option.value
        elif self._kind == "tags":
            others = [tag for tag in self._tags(self.draft) if tag != option.value]
            self.draft = self.form.task.tag_style.write(
                others + [option.value] * (not option.is_set)
            )
        else:
            self._decide(option.value)

    def _decide(self, answer: str, decision: Decision | None = None) -> None:
        row = self.row
        assert row
        if not decision:
            if not answer and self._kind != "tags":
                raise Misfit("the row has no answer yet")
            is_kept = self._is_its_answer(row, answer)
            answer = (row.example.reference or "") if is_kept else self.form.from_a_person(answer)
            decision = "sample" if self.queue.is_blind else "keep" if is_kept else "change"
            decision = "add" if self.queue.is_new else decision
        before = self.file.corrections().get(self._key)
        self.file.decide(row.example, answer, decision)
        words = {"keep": "Kept", "change": "Changed to", "drop": "Dropped"}
        what = "" if decision == "drop" else f" `{shortened(answer, 80)}`"
        self._pass(before, f"{words.get(decision, 'Saved as')}{what}.")

    def _pass(self, before: Correction | None, notice: str) -> None:
        self._steps.append((self.queue, self.queue.position, before))
        self.queue.position += 1
        self._say(notice)
        self._advance()

    def _undo(self) -> None:
        if not self._steps:
            self._say("There is nothing to undo.")
            return
        queue, position, before = self._steps[-1]
        if self.file.corrections().get(queue.keys[position]) != before:
            self.file.put(queue.keys[position], before)
        self._steps.pop()
        self.queue, queue.position = queue, position
        self._say("Undone.")
        self._arrive()

    def _advance(self) -> None:
        queue, known = self.queue, self.file.known
        while self.row and queue.is_decided(known.get(self._key)):
            queue.position += 1
        self._arrive()

    def _arrive(self) -> None:
        self.typed = self.field = None
        self.draft = self._present(self.row)

    def _present(self, row: Suspect | None) -> str:
        if row and not self.queue.is_blind:
            return row.example.reference or ""
        if self.form.keys:
            return json.dumps(dict.fromkeys(self.form.keys))
        return self.form.task.tag_style.write([]) if self._kind == "tags" else ""

    def _is_its_answer(self, row: Suspect, answer: str) -> bool:
        own = row.example.reference or ""
        if self._kind == "tags":
            return set(self._tags(answer)) == set(self._tags(own))
        try:
            return answer == own or self.form.from_a_person(answer) == self.form.from_a_person(own)
        except Misfit:
            return False

    def _matches(self, names: Sequence[str]) -> list[str]:
        """The names that hold each typed word, with one that is typed in full first."""
        words, about = folded(self.typed or "").split("_"), self.form.descriptions
        texts = {name: (folded(name), folded(about.get(name, ""))) for name in names}
        found = [name for name in texts if all(word in " ".join(texts[name]) for word in words)]
        whole = "_".join(words)
        return sorted(found, key=lambda it: (texts[it][0] != whole, whole not in texts[it][0]))

    def _tags(self, answer: str) -> list[str]:
        is_listed = self._kind == "tags"
        return (
            tags_in(answer, self.form.task.tag_style.separator)
            if is_listed
            else [answer][: bool(answer)]
        )

    @property
    def _record(self) -> dict[str, Any]:
        return record if isinstance(record := parsed(self.draft), dict) else {}

    @property
    def _key(self) -> str:
        return self.queue.keys[self.queue.position]

    def _say(self, notice: str, *, is_error: bool = False) -> None:
        self.notice, self.is_error = notice, is_error


def _shown(value: object) -> str:
    return (
        ""
        if value is None
        else value
        if type(value) is str
        else json.dumps(value, ensure_ascii=False)
    )
