"""Static HTML: no script, everything escaped, and readable with the stylesheet stripped."""

import re
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from ftmagic.records.facts import Host
from ftmagic.views.host import host_rows
from ftmagic.views.panel import LEVEL_WORDS, Panel
from ftmagic.views.progress import Progress


def panel_html(panel: Panel) -> str:
    return _render("panel.html", panel=panel, level_words=LEVEL_WORDS)


def progress_html(progress: Progress) -> str:
    return _render("progress.html", progress=progress)


def host_html(host: Host) -> str:
    return _render("host.html", rows=host_rows(host))


def _prose(text: str) -> Markup:
    """Escape first; only then do backticks become markup."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("ftmagic.views"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters["prose"] = _prose
    return environment


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)
