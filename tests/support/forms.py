"""Working the form through its widgets, without a browser."""

import html
import re

import ipywidgets as widgets

from ftmagic.ui.form.draft import open_draft
from ftmagic.ui.form.form import Form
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

    @property
    def can_insert(self):
        pages = (w.value for w in descendants(self.box) if isinstance(w, widgets.HTML))
        return not any('ftm-insert" disabled' in page for page in pages)

    def shows(self, label):
        return [w for w in descendants(self.box) if getattr(w, "description", "") == label]

    def control(self, label):
        """Looked for under More settings too."""
        if not self.shows(label) and not self.tabs():
            self._with_class("ftm-header")[0].click()
        for tab in self.tabs():
            if not self.shows(label):
                self.shows(tab)[0].click()
        return self.shows(label)[0]

    def tabs(self):
        return [tab.description for bar in self._with_class("ftm-tabs") for tab in bar.children]

    def set(self, label, value):
        self.control(label).value = value
        self.form.editor.apply()
        self._settle()

    def press(self, label):
        assert not self.control(label).disabled
        self.control(label).click()

    def beside(self, label):
        control = self.control(label)
        rows = self._with_class("ftm-row")
        return words_in(next(row for row in rows if control in descendants(row)))

    def sees(self, words):
        def is_there():
            with self.form.editor.lock:
                return words in words_in(self.box)

        return wait_until(is_there, 90)

    def _with_class(self, name):
        return [w for w in descendants(self.box) if name in w._dom_classes]

    def _settle(self):
        def is_settled():
            with self.form.editor.lock:
                return "Reading the first rows" not in words_in(self.box)

        wait_until(is_settled)
