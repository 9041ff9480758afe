"""Working the form through its widgets, without a browser."""

import html
import re

import ipywidgets as widgets

from ftmagic.form.form import Form
from ftmagic.form.opening import open_draft
from tests.support.kernels import wait_until


def descendants(widget):
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from descendants(child)


def words_in(widget):
    markup = " ".join(w.value for w in descendants(widget) if isinstance(w, widgets.HTML))
    bare = re.sub(r"<style>.*?</style>|<[^>]+>", "", markup, flags=re.DOTALL)
    return " ".join(html.unescape(bare).split())


class User:
    def __init__(self, variables, subject=None):
        self.form = Form(open_draft(subject, variables))
        self.box = self.form.stage.box
        self._settle()

    @property
    def cell(self):
        return self.form.draft.cell()

    def control(self, label):
        return next(w for w in descendants(self.box) if getattr(w, "description", "") == label)

    def set(self, label, value):
        self.control(label).value = value
        self.form.editor.apply()
        self._settle()

    def press(self, label):
        assert not self.control(label).disabled
        self.control(label).click()

    def beside(self, label):
        control = self.control(label)
        rows = (w for w in descendants(self.box) if "ftm-row" in w._dom_classes)
        return words_in(next(row for row in rows if control in descendants(row)))

    def sees(self, words):
        def is_there():
            with self.form.editor.lock:
                return words in words_in(self.box)

        return wait_until(is_there, 90)

    def _settle(self):
        def is_settled():
            with self.form.editor.lock:
                return "Reading the first rows" not in words_in(self.box)

        wait_until(is_settled)
