"""Ticking runs to overlay, under the list of `%finetune runs`."""

import shlex
from collections.abc import Sequence
from html import escape

import ipywidgets as widgets

from ftmagic.api.views.live import NOTHING, Bundle
from ftmagic.api.views.rendering import snippet
from ftmagic.api.views.runs import build_overlay, labels_of
from ftmagic.api.views.widgets import Stage
from ftmagic.runs.watch import Watch

_MOST_OFFERED, _TICKED_AT_FIRST = 12, 2


class RunPicker:
    def __init__(self, watches: Sequence[Watch]) -> None:
        offered = watches[:_MOST_OFFERED]
        self._boxes = {
            widgets.Checkbox(
                index < _TICKED_AT_FIRST, description=escape(label), indent=False
            ): watch
            for index, (watch, label) in enumerate(zip(offered, labels_of(offered), strict=True))
        }
        self._overlay, self._line = widgets.HTML(), widgets.HTML()
        choices = widgets.HBox(list(self._boxes)).add_class("ftm-choices")
        self.stage = Stage(choices, self._overlay, self._line)
        for box in self._boxes:
            box.observe(lambda _: self.stage.keep(self._redraw()), "value")

    def display(self) -> None:
        self.stage.display(self._redraw())

    def _redraw(self) -> Bundle:
        chosen = [watch for box, watch in self._boxes.items() if box.value]
        for watch in chosen:
            watch.refresh()
        bundle = build_overlay(chosen).bundle if chosen else NOTHING
        line = shlex.join(watch.folder.label for watch in chosen)
        hint = f"The same as a line: `%finetune runs {line}`" if chosen else "Tick runs to overlay."
        self._overlay.value, self._line.value = bundle["text/html"], snippet("quiet", hint)
        return bundle
