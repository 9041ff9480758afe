"""Slow work for the form, done in a thread so that the form goes on answering."""

import threading
import traceback
from collections.abc import Callable
from typing import Generic, TypeVar

from ftmagic.host.secrets import scrubbed
from ftmagic.messages import Finding, FtmagicError
from ftmagic.ui.form.editor import Editor

T = TypeVar("T")


class BackgroundTask(Generic[T]):
    """Holds the outcome of the latest question. That of an earlier one is dropped."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._question: object = None
        self.is_busy = False
        self.answer: T | None = None
        self.failures: list[Finding] = []

    def ask(
        self, question: object, work: Callable[[], T], then: Callable[[T], None] = lambda _: None
    ) -> None:
        """Nothing happens if this was the latest question already."""
        if question == self._question:
            return
        self._question, self.is_busy, self.answer, self.failures = question, True, None, []

        def run() -> None:
            answer, failures = attempt(work)

            def deliver() -> None:
                if self._question is question:
                    self.is_busy, self.answer, self.failures = False, answer, failures
                    if answer is not None:
                        then(answer)

            self._editor.apply(deliver)

        threading.Thread(target=run, daemon=True).start()

    def forget(self) -> None:
        self._question, self.is_busy, self.answer, self.failures = None, False, None, []


def attempt(work: Callable[[], T]) -> tuple[T | None, list[Finding]]:
    """An error in a thread would show nowhere, or under whichever cell is running."""
    try:
        return work(), []
    except FtmagicError as error:
        return None, error.findings
    except Exception as error:
        message = scrubbed(f"{type(error).__name__}: {error}")[:400]
        evidence = scrubbed(traceback.format_exc())[-3000:]
        return None, [Finding(id="failed", level="error", message=message, evidence=evidence)]
