"""The one way in which the draft changes, from a control or from a thread."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ipywidgets import Widget


# Half a number is a mistake, and half a model's name a request to the Hub.
_PAUSE_SECONDS = 0.5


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
