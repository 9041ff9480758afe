"""A short answer: a verdict, and perhaps findings, labelled rows or tables."""

from collections.abc import Sequence
from dataclasses import dataclass

from ftmagic.api.views.html import note_html
from ftmagic.api.views.panel import Verdict
from ftmagic.api.views.table import Table
from ftmagic.api.views.text import note_text
from ftmagic.messages import Finding


@dataclass(frozen=True, repr=False)
class Note:
    verdict: Verdict
    findings: Sequence[Finding] = ()
    rows: Sequence[tuple[str, str]] = ()
    tables: Sequence[Table] = ()

    @property
    def table(self) -> Table | None:
        return self.tables[0] if self.tables else None

    def __repr__(self) -> str:
        return note_text(self.verdict, self.findings, self.rows, self.tables)

    def _repr_html_(self) -> str:
        return note_html(self.verdict, self.findings, self.rows, self.tables)

    @property
    def bundle(self) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
