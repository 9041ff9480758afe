"""A short answer: a verdict, perhaps findings, perhaps a few labelled rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from ftmagic.records.findings import Finding
from ftmagic.views.html import note_html
from ftmagic.views.panel import Verdict
from ftmagic.views.text import note_text


@dataclass(frozen=True, repr=False)
class Note:
    verdict: Verdict
    findings: Sequence[Finding] = ()
    rows: Sequence[tuple[str, str]] = ()

    def __repr__(self) -> str:
        return note_text(self.verdict, self.findings, self.rows)

    def _repr_html_(self) -> str:
        return note_html(self.verdict, self.findings, self.rows)
