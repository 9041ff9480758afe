"""The teachers that run in this process: a function, an earlier run, and a language model."""

import json
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from ftmagic.host.secrets import scrubbed
from ftmagic.labelling.store import STORES, Reply, ReplyStore, digest
from ftmagic.labelling.teacher import Teacher
from ftmagic.messages import FtmagicError, counted, shortened
from ftmagic.records.files import write_once
from ftmagic.runs.base import model_digest
from ftmagic.runs.code_digests import digest_of_code, parts_of, values_read_by
from ftmagic.runs.held_model import held_model, release_held_model
from ftmagic.runs.user_code import why_stuck
from ftmagic.runs.watch import Watch
from ftmagic.serving.cells import BadRow, plain
from ftmagic.serving.predictor import Example, Prediction, Predictor

_CHUNK_ROWS = 32
_VALUES = "values.json"

Answering = Callable[[list[Example]], list[Prediction]]


class _InChunks(Teacher):
    """A teacher that answers many rows at once. Each row counts as one call."""

    @abstractmethod
    def _opened(self) -> AbstractContextManager[Answering]: ...

    def _ask(self, examples: list[Example], finished: Callable[[Example], None]) -> None:
        waiting = list(examples)
        with self._opened() as answer:
            while chunk := waiting[: min(_CHUNK_ROWS, self.calls_left)]:
                self.calls_left -= len(chunk)
                began, answers = time.monotonic(), answer(chunk)
                seconds = (time.monotonic() - began) / len(chunk)
                self.store.put(
                    *(
                        self._with(example, _reply_of(given, seconds))
                        for example, given in zip(chunk, answers, strict=True)
                    )
                )
                waiting[: len(chunk)] = [each for each in chunk if not self.is_settled(each)]
                for each in filter(self.is_settled, chunk):
                    finished(each)


def _reply_of(given: Prediction, seconds: float) -> Reply:
    failure = "the teacher could not read the row" if given.text is None and given.reason else None
    text = given.text or ""
    return Reply(key="", text=text, failure=failure, attempts=1, calls=1, seconds=seconds)


@dataclass(kw_only=True)
class FunctionTeacher(_InChunks):
    """A function as a teacher. Its replies serve while its code and the values it reads stay.

    A value that a call changes is a log or a counter, and one that cannot be pickled is a client.
    """

    function: Callable[[list[Any]], Any]
    sees_examples: ClassVar[bool] = False

    @property
    def destination(self) -> str:
        return "through your function"

    @cached_property
    def identity(self) -> object:
        return digest_of_code(self.function)

    @cached_property
    def store(self) -> ReplyStore:
        stores = self.output / STORES / digest(self.identity, self.lesson.identity)
        self._values_before = self._values()
        for path in stores.glob(f"*/{_VALUES}"):
            with suppress(ValueError):
                if json.loads(path.read_bytes()).items() <= self._values_before.items():
                    return ReplyStore(path.parent)
        return ReplyStore(stores / digest(self._values_before))

    def _values(self) -> dict[str, str]:
        own = {name: it for name, it in parts_of(self.function).items() if not why_stuck(it)}
        return values_read_by(
            self.function, lambda value: own if value is self.function else parts_of(value)
        )

    @contextmanager
    def _opened(self) -> Iterator[Answering]:
        yield self._answer

    def _answer(self, examples: list[Example]) -> list[Prediction]:
        prompts = [it.shown if len(it.turns) == 1 else it.turns for it in examples]
        try:
            given = self.function(prompts)
            answers = [] if isinstance(given, str | dict) else [plain(each) for each in given]
        except Exception as error:
            said = error.cause if isinstance(error, BadRow) else scrubbed(str(error))
            raise FtmagicError(
                f"The teacher `{self.name}` failed: {type(error).__name__}: {shortened(said, 200)}",
                "The answers so far are stored, and serve again while the function is the same.",
                id="teacher-failed",
            ) from error
        if len(answers) != len(prompts):
            raise FtmagicError(
                f"The teacher `{self.name}` gave {counted(len(answers), 'answer')} for "
                f"{counted(len(prompts), 'prompt')}.",
                "Return a list with an answer for each prompt, and None where there is none.",
                id="teacher-failed",
            )
        if not (path := self.store.folder / _VALUES).exists():
            steady = dict(self._values_before.items() & self._values().items())
            write_once(path, json.dumps(steady).encode())
        return [
            Prediction(it if isinstance(it, str | None) else json.dumps(it, ensure_ascii=False))
            for it in answers
        ]


def _answering(predictor: Predictor) -> Answering:
    def answer(examples: list[Example]) -> list[Prediction]:
        found = predictor.predict(examples)
        return [replace(it, text=it.text and predictor.final_answer(it.text)) for it in found]

    return answer


@dataclass(kw_only=True)
class RunTeacher(_InChunks):
    run: Watch
    attempts: ClassVar[int] = 1
    sees_examples: ClassVar[bool] = False

    @property
    def identity(self) -> object:
        return [self.run.manifest.uid, self.run.adapter().name]

    @contextmanager
    def _opened(self) -> Iterator[Answering]:
        try:
            with held_model(self.run).predictor(self.run.task) as predictor:
                yield _answering(predictor)
        finally:
            release_held_model()


@dataclass(kw_only=True)
class ModelTeacher(_InChunks):
    """A language model as a teacher. It decodes greedily, so a second attempt gains nothing."""

    hub_endpoint: str | None
    is_trusted: bool
    attempts: ClassVar[int] = 1

    @property
    def identity(self) -> object:
        return model_digest(self.name) or self.name

    @contextmanager
    def _opened(self) -> Iterator[Answering]:
        from ftmagic.inference.untuned_model import untuned_predictor  # which imports torch

        task = self.lesson.form.task
        if self.lesson.form.keys:
            task = replace(task, schema=self.lesson.form.schema, fields={})
        answer: Any = _answering(
            untuned_predictor(self.name, task, self.hub_endpoint, self.is_trusted)
        )

        def told(examples: list[Example]) -> Any:
            return answer([replace(it, prompt=self.lesson.conversation(it)) for it in examples])

        try:
            yield told
        finally:
            answer = None
            release_held_model()
