"""What every teacher does: it asks only what is not stored, within a limit, and judges replies."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from ftmagic.labelling.forms import AnswerForm, Misfit
from ftmagic.labelling.store import STORES, Reply, ReplyStore, digest
from ftmagic.messages import FtmagicError
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.turns import Message, message

OVER_THE_LIMIT = "`max_calls` was reached"

_BYTES_A_TOKEN = 4
_HOPELESS_ROWS = 20


@dataclass(frozen=True)
class Lesson:
    """What a teacher is told."""

    form: AnswerForm
    system: str | None = None
    examples: Sequence[Example] = ()

    def conversation(self, example: Example, *, in_json: bool = False) -> list[Message]:
        """The row stands alone in the last turn, so that it can affect no other row's answer."""
        turns, system = example.turns, self.system
        if turns[0]["role"] == "system":
            system, turns = turns[0]["content"], turns[1:]
        shown = []
        for each in self.examples:
            answer = self.form.as_reply(each.reference or "") if in_json else each.reference or ""
            shown += [each.turns[-1], message("assistant", answer)]
        opening = "\n\n".join(filter(None, (system, self.form.instruction)))
        return [*([message("system", opening)] if opening else []), *shown, *turns]

    def tokens(self, example: Example) -> int:
        """An estimate of the whole prompt's tokens."""
        texts = (turn["content"].encode() for turn in self.conversation(example))
        return sum(map(len, texts)) // _BYTES_A_TOKEN

    @property
    def identity(self) -> list[object]:
        """What the recipe states. The examples are left out, since more rows would change them."""
        return [self.system, self.form.task.kind, self.form.keys, dict(self.form.descriptions)]


def key_of(example: Example) -> str:
    return digest(example.prompt, example.tools)


@dataclass(kw_only=True)
class Teacher(Predictor):
    name: str
    lesson: Lesson
    output: Path
    calls_left: int = 0
    progress: Callable[[int, int], None] = lambda done, total: None
    attempts: ClassVar[int] = 3
    """How often a row is asked before it is left out."""
    sees_examples: ClassVar[bool] = True
    _errors: dict[str, str] = field(default_factory=dict)
    """Why rows got no reply at all. That is not stored, so a later call asks them again."""

    @property
    def destination(self) -> str:
        return "on this machine"

    @property
    @abstractmethod
    def identity(self) -> object:
        """What tells this teacher's replies from another's."""

    @abstractmethod
    def _ask(self, examples: list[Example], finished: Callable[[Example], None]) -> None:
        """Ask until each example is settled, or no calls are left."""

    @cached_property
    def store(self) -> ReplyStore:
        return ReplyStore(self.output / STORES / digest(self.identity, self.lesson.identity))

    def pending(self, examples: Sequence[Example]) -> list[Example]:
        different = {key_of(each): each for each in examples if not each.problem}
        return [each for each in different.values() if not self.is_settled(each)]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        pending, failures = self.pending(examples), list[str | None]()
        has_answered = any(self.stored(each).text is not None for each in examples)

        def finished(example: Example) -> None:
            nonlocal has_answered
            failures.append(reason := self.stored(example).reason)
            has_answered |= reason is None
            if len(failures) == _HOPELESS_ROWS and not has_answered:
                self.refuse(Prediction(reason=reason))
            self.progress(len(failures), len(pending))

        if pending and self.calls_left > 0:
            self.store.folder.mkdir(parents=True, exist_ok=True)  # before a call is paid for
            self.progress(0, len(pending))
            self._ask(pending, finished)
        self.store.join_files()
        return list(map(self.stored, examples))

    def refuse(self, failed: Prediction) -> None:
        raise FtmagicError(
            f"The teacher `{self.name}` has answered none of the rows: {failed.reason}.",
            "`%%finetune --check` shows its replies. Say more in `system` and `labels`, or choose "
            "another teacher.",
            id="teacher-failed",
        )

    def stored(self, example: Example) -> Prediction:
        """The example's answer as things stand, without a call."""
        if example.problem:
            return Prediction(reason="the prompt is empty")
        reply = self.store.get(key := key_of(example))
        if not reply.attempts:
            return Prediction(reason=self._errors.get(key, OVER_THE_LIMIT))
        if reply.failure:
            return Prediction(reason=reply.failure)
        try:
            return Prediction(self.lesson.form.from_a_teacher(reply.text, example))
        except Misfit as misfit:
            return Prediction(reason=str(misfit))

    def is_settled(self, example: Example) -> bool:
        is_spent = self.store.get(key_of(example)).attempts >= self.attempts
        return is_spent or self.stored(example).text is not None

    def _with(self, example: Example, more: Reply) -> Reply:
        """The example's stored reply, with one more call's."""
        before = self.store.get(key := key_of(example))
        names = ("attempts", "calls", "tokens", "seconds")
        sums = {name: getattr(before, name) + getattr(more, name) for name in names}
        text = more.text.encode(errors="replace").decode()  # half of a character cannot be stored
        return more.model_copy(update=sums | {"key": key, "text": text})
