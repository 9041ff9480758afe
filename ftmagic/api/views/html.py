"""Static HTML: no script, everything escaped, and readable with the stylesheet stripped."""

import re
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from ftmagic.api.views.host import host_rows
from ftmagic.api.views.panel import LEVEL_WORDS, Panel, Verdict
from ftmagic.api.views.progress import Progress
from ftmagic.api.views.table import Table
from ftmagic.messages import Finding
from ftmagic.records.host import Host


def panel_html(panel: Panel) -> str:
    return render("panel.html", panel=panel)


def note_html(
    verdict: Verdict,
    findings: Sequence[Finding],
    rows: Sequence[tuple[str, str]],
    tables: Sequence[Table],
) -> str:
    return render("note.html", verdict=verdict, findings=findings, rows=rows, tables=tables)


def progress_html(progress: Progress) -> str:
    return render("progress.html", progress=progress)


def host_html(host: Host) -> str:
    return render("host.html", rows=host_rows(host))


def snippet(name: str, *values: object) -> str:
    """A macro of `snippets.html`."""
    return str(getattr(_templates().get_template("snippets.html").module, name)(*values))


def _prose(text: str) -> Markup:
    """Escape first; only then do backticks become markup."""
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    return Markup(marked.replace("\n", "<br>"))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("ftmagic.api.views"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters["prose"] = _prose
    environment.globals["level_words"] = LEVEL_WORDS
    return environment


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)
