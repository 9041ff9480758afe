"""A review in plain ipywidgets.

Core widgets report no keys, so a text area stands in, and what it gains or loses is read as keys.
The kernel never writes to it, since that would undo what is typed meanwhile. Its Enter is a part
of its text, and so arrives in order with the other keys.
"""

import os
from functools import partial
from typing import Any

import ipywidgets as widgets

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note, render
from ftmagic.api.views.widgets import Stage, class_if, show_if
from ftmagic.labelling.review import BACKSPACE, MOST_OPTIONS, Review
from ftmagic.messages import shortened
from ftmagic.serving.turns import PLACE

_LONGEST_TEXT, _IMAGE_SIZE = 5000, (480, 320)
_ACTIONS = {"k": "Keep", "/": "Search", "d": "Drop", "s": "Skip", "u": "Undo", "r": ""}


class ReviewWidget:
    """A review of a run's rows. Displayed, it takes keys and clicks, and saves each decision."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self.keys = widgets.Textarea(rows=1, description="Keys").add_class("ftm-keys")
        self.keys.observe(self._typed, "value")
        self.card, self.footer = widgets.HTML(), widgets.HTML()
        self.options = [self._button(str(n + 1), "ftm-option") for n in range(MOST_OPTIONS)]
        self.actions = {key: self._button(key, "ftm-action") for key in _ACTIONS}
        actions = (
            widgets.HBox([*self.actions.values()]).add_class("ftm-row").add_class("ftm-actions")
        )
        # The text area lies over the card, so that a click on the row gives it the keys.
        top = widgets.VBox([self.card, self.keys]).add_class("ftm-review-top")
        body = widgets.VBox([top, *self.options, actions, self.footer])
        self._stage = Stage(body.add_class("ftm-form").add_class("ftm-review"))
        self._draw()

    def _ipython_display_(self) -> None:
        self._stage.display(self._note().bundle)

    def __repr__(self) -> str:
        return repr(self._note())

    def _note(self) -> Note:
        path = self._review.file.path
        sentence = f"The decisions are in `{path}`. In a notebook, `review()` goes on from there."
        return Note(Verdict("quiet", "Review", sentence))

    def _button(self, key: str, kind: str) -> Any:
        button = widgets.Button().add_class(kind)
        button.on_click(partial(self._clicked, key))
        return button

    def _clicked(self, key: str, button: object) -> None:
        self._review.click(key)
        self._draw()
        if key == "/" or self._review.typed is not None:
            getattr(self.keys, "focus", lambda: None)()  # which ipywidgets 7 lacks

    def _typed(self, change: Any) -> None:
        for key in keys_between(change.old, change.new):
            self._review.press(key)
        self._draw()

    def _draw(self) -> None:
        review, row = self._review, self._review.row
        done, wrong = review.tally()
        turns = row.example.turns if row else []
        self.card.value = render(
            "review.html",
            review=review,
            done=done,
            wrong=wrong,
            turns=[
                (each["role"], shortened(each["content"].replace(PLACE, ""), _LONGEST_TEXT))
                for each in turns
            ],
            images=[each.thumbnail(_IMAGE_SIZE) for each in row.example.images] if row else [],
        )
        self.footer.value = render("review_footer.html", review=review)
        options = review.options()
        for number, button in enumerate(self.options):
            with button.hold_sync():
                if option := next(iter(options[number:]), None):
                    tick = "✓ " if option.is_set else ""
                    parts = f"{number + 1}", tick + option.value, option.detail
                    button.description = shortened("  ·  ".join(filter(None, parts)), 200)
                    button.tooltip = review.form.descriptions.get(option.value, "")
                    class_if(button, "ftm-set", option.is_set)
            show_if(button, option)
        words = _ACTIONS | {
            "k": "Save" if review.is_changed or review.queue.is_blind else "Keep",
            "/": "Search" if review.is_searched else "Type",
            "r": review.other_queue.title,
        }
        for key, button in self.actions.items():
            button.description = f"{words[key]} ({key.upper()})"
            button.disabled = not row and key not in "ur"


def keys_between(old: str, new: str) -> str:
    """The keys that make one text of the other, wherever the caret stood."""
    start = _shared(old, new)
    end = _shared(old[start:][::-1], new[start:][::-1])
    return BACKSPACE * (len(old) - start - end) + new[start : len(new) - end]


def _shared(one: str, other: str) -> int:
    """The length of the texts' common beginning."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - not paths
