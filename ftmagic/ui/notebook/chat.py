"""`%finetune chat`: a conversation with a run's model."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from IPython.display import display

from ftmagic.api.run import Run
from ftmagic.api.views.blocks import Table, Verdict
from ftmagic.api.views.front_end import has_front_end, is_watched
from ftmagic.api.views.live import NOTHING
from ftmagic.api.views.rendering import Note
from ftmagic.messages import FtmagicError

_REDRAW_SECONDS = 0.1
# By adapter, so that a conversation goes on from cell to cell, and ends with a new run.
_conversations: dict[object, list[dict[str, str]]] = {}


class Chat:
    def __init__(self, run: Run, options: Mapping[str, Any] | None = None) -> None:
        self._run, self._turns = run, _conversations.setdefault(run.adapter, [])
        self._options = options or {}

    def say(self, text: str, show: Callable[[Note], object] | None = None) -> None:
        """`show` gets the conversation as the answer grows."""
        facts, turns = self._run._state.trained, [*self._turns, {"role": "user", "content": text}]
        # A model that was trained on plain text continues it, and keeps no conversation.
        is_chat = facts and facts.data and facts.data.conversations
        answer, shown_at = {"role": "assistant", "content": ""}, 0.0

        def grow(piece: str) -> None:
            nonlocal shown_at
            answer["content"] += piece
            if show and time.monotonic() - shown_at > _REDRAW_SECONDS:
                show(self.note(turns=[*turns, answer]))
                shown_at = time.monotonic()

        asked = [turns if is_chat else text]
        (answer["content"],) = self._run.generate(asked, stream=grow, **self._options)
        self._turns[:] = [*turns, answer]

    def clear(self) -> None:
        self._turns.clear()

    def note(self, trouble: str = "", turns: Sequence[dict[str, str]] = ()) -> Note:
        name = self._run.name
        rows = [
            ("You" if t["role"] == "user" else name, t["content"]) for t in turns or self._turns
        ]
        sentence = f'`%finetune chat {name} "MESSAGE"` goes on; without one, it starts anew.'
        verdict = (
            Verdict("error", "Not sent", trouble) if trouble else Verdict("quiet", "Chat", sentence)
        )
        return Note(verdict, tables=[Table(("Who", "Said"), rows)] if rows else [])


def chat(run: Run, message: str, options: Mapping[str, Any]) -> object:
    """With a message this needs no widget, so it also works in a job or a terminal."""
    conversation = Chat(run, options)
    if message and is_watched():
        growing = display(NOTHING, raw=True, display_id=True)
        try:
            conversation.say(message, growing.update)
        finally:
            growing.update(NOTHING, raw=True)
        return conversation.note()
    if message:
        conversation.say(message)
        return conversation.note()
    conversation.clear()
    if not has_front_end():
        return conversation.note()
    return chat_box(conversation).display(conversation.note().bundle)


def chat_box(conversation: Chat) -> Any:
    import ipywidgets as widgets

    from ftmagic.api.views.widgets import Stage

    transcript = widgets.HTML(conversation.note()._repr_html_())
    text = widgets.Textarea(placeholder="Your message", rows=2, layout={"flex": "1 1 auto"})
    send = widgets.Button(description="Send", button_style="primary")
    clear = widgets.Button(description="New chat")

    def redraw(trouble: str = "") -> None:
        transcript.value = conversation.note(trouble)._repr_html_()
        stage.keep(conversation.note().bundle)

    def on_send(button: object) -> None:
        if not text.value.strip():
            return
        send.disabled, send.description, trouble = True, "Answering…", ""
        try:
            conversation.say(
                text.value, lambda note: setattr(transcript, "value", note._repr_html_())
            )
            text.value = ""
        except FtmagicError as error:  # raised here, it would show nowhere
            trouble = str(error)
        finally:
            send.disabled, send.description = False, "Send"
        redraw(trouble)

    def on_clear(button: object) -> None:
        conversation.clear()
        redraw()

    send.on_click(on_send)
    clear.on_click(on_clear)
    controls = widgets.HBox([text, send, clear], layout={"max_width": "1040px"})
    stage = Stage(transcript, controls)
    return stage
