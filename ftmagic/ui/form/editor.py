"""The one way in which the draft changes, from a control or from a thread that does slow work."""

import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ftmagic.host.secrets import scrubbed
from ftmagic.messages import Finding, FtmagicError

if TYPE_CHECKING:
    from ipywidgets import Widget


# Half a number is a mistake, and half a model's name a request to the Hub.
_PAUSE_SECONDS = 0.5

T = TypeVar("T")


class Editor:
    """After each change, `refresh` brings the rest of the form in line with the draft."""

    def __init__(self, refresh: Callable[[], None], on_typing: Callable[[], None]) -> None:
        self._on_typing = on_typing
        self.lock = threading.RLock()
        self._refresh, self._is_refreshing = refresh, False
        self._texts: list[_Text] = []

    def apply(self, change: Callable[[], None] = lambda: None) -> None:
        with self.lock:
            if self._is_refreshing:  # a control that is being set to what the draft says
                return
            for text in self._texts:
                text.commit()
            change()
            self._is_refreshing = True
            try:
                for text in self._texts:
                    text.refresh()
                self._refresh()
            finally:
                self._is_refreshing = False

    def on_choice(self, control: "Widget", change: Callable[[Any], None]) -> None:
        control.observe(lambda event: self.apply(lambda: change(event["new"])), "value")

    def on_text(
        self, control: "Widget", read: Callable[[], str], write: Callable[[str], None]
    ) -> None:
        """What is typed counts after a pause, or as soon as anything else is done."""
        self._texts.append(_Text(control, read, write, self.apply))
        control.observe(lambda _: None if self._is_refreshing else self._on_typing(), "value")


class _Text:
    def __init__(
        self,
        control: "Widget",
        read: Callable[[], str],
        write: Callable[[str], None],
        apply: Callable[[], None],
    ) -> None:
        self._control, self._read, self._write, self._apply = control, read, write, apply
        self._in_draft = self._in_box = ""
        self._pause: threading.Timer | None = None
        control.observe(self._typed, "value")

    def commit(self) -> None:
        if (typed := self._control.value) != self._in_box:
            self._write(typed)
            self._in_box, self._in_draft = typed, self._read()

    def refresh(self) -> None:
        # Only for a change from elsewhere: tidying what is being typed would move the cursor.
        if (text := self._read()) != self._in_draft:
            self._control.value = self._in_box = self._in_draft = text

    def _typed(self, event: object) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause = threading.Timer(_PAUSE_SECONDS, self._apply)
        self._pause.daemon = True
        self._pause.start()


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
