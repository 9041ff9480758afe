"""Showing core widgets so that something readable is left when they are gone."""

import uuid
from typing import Any

import ipywidgets as widgets
from IPython import display as ipython
from ipywidgets import Widget
from markupsafe import Markup

from ftmagic.api.views.live import Bundle
from ftmagic.api.views.rendering import render


class Stage:
    """A widget, and beside it a static copy that shows only once the widget does not.

    A widget is not saved with a notebook. Its stylesheet hides the copy, and goes with it.
    One whose kernel has restarted is hidden too, so that it does not look alive.
    """

    def __init__(self, *children: object) -> None:
        self._mark = f"ftm-copy-{uuid.uuid4().hex[:8]}"
        sheet = widgets.HTML(render("widgets.html", mark=self._mark), layout={"display": "none"})
        self.box = widgets.VBox([sheet, *children]).add_class("ftm-widgets")
        self._copy: Any = None

    def display(self, copy: Bundle) -> None:
        view = {"version_major": 2, "version_minor": 0, "model_id": self.box.model_id}
        # Without the text, which is what an export would show in the widget's place.
        bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}
        ipython.display(bundle, raw=True)
        self._copy = ipython.display(self._marked(copy), raw=True, display_id=True)

    def keep(self, copy: Bundle) -> None:
        """Databricks ignores this once the cell has ended, so there the first copy stays."""
        if self._copy:
            self._copy.update(self._marked(copy), raw=True)

    def _marked(self, copy: Bundle) -> Bundle:
        marked = render("copy.html", mark=self._mark, copy=Markup(copy["text/html"]))
        return copy | {"text/html": marked}


def joined(*bundles: Bundle) -> Bundle:
    return {
        kind: "\n\n".join(each[kind] for each in bundles) for kind in ("text/plain", "text/html")
    }


def show_if(widget: Widget, is_shown: object) -> None:
    widget.layout.display = None if is_shown else "none"


def class_if(widget: Widget, name: str, applies: object) -> None:
    (widget.add_class if applies else widget.remove_class)(name)
