"""The same views as plain text, for terminals, logs and front ends without HTML."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from ftmagic.api.views.data import DataSection
from ftmagic.api.views.host import host_rows
from ftmagic.api.views.panel import LEVEL_WORDS, Panel, Verdict
from ftmagic.api.views.progress import Progress
from ftmagic.api.views.table import Table
from ftmagic.messages import Finding, counted, listing
from ftmagic.records.data import Preview
from ftmagic.records.host import Host

_WIDTH = 100
_LABEL = 18
# From a row or a column's name, these could move the cursor or recolour a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def verdict_text(verdict: Verdict) -> str:
    return f"{verdict.word.upper()}  {verdict.sentence}"


def panel_text(panel: Panel) -> str:
    lines = [verdict_text(panel.verdict), panel.subject, ""]
    errors = [line for each in panel.notable if each.level == "error" for line in _finding(each)]
    lines += [*errors, ""] if errors else []
    lines += [*_settings(panel), ""] if panel.settings else _rows(panel.host)
    if strip := panel.strip:
        squares = "".join("■" if on else "□" for on in strip.recomputes)
        lines += _labelled("Layers", f"{squares} {strip.caption}")
    if memory := panel.memory:
        lines += _labelled("Memory", memory.headline, ", ".join(part for part, _ in memory.parts))
    if panel.data:
        lines += _data(panel.data)
    lines.append("")
    for finding in panel.notable:
        lines += _finding(finding) if finding.level != "error" else []
    lines += _labelled("Passed", counted(len(panel.passed), "check"))
    if panel.not_checked:
        lines += _labelled("Not checked", listing((f.id for f in panel.not_checked), most=50))
    return _safe(lines)


def progress_line(progress: Progress) -> str:
    warnings = (text for label, text in progress.remarks if label == "Warning")
    figures = (f"{each.label.lower()} {each.value}" for each in progress.figures)
    return " · ".join((verdict_text(progress.verdict), *figures, *warnings))


def progress_text(progress: Progress) -> str:
    lines = list(map(verdict_text, filter(None, [progress.verdict, progress.outcome])))
    figures = [(each.label, f"{each.value} {each.detail}") for each in progress.figures]
    lines += _rows([("Learning", progress.sketch), *figures, *progress.remarks])
    if progress.adapter:
        lines.append(f"{'Adapter':<{_LABEL}}{progress.adapter}")  # unwrapped, for copying
    lines += _labelled("Next", *(f"{code}  # {why}" for code, why in progress.next_steps))
    lines += [line for each in progress.tables for line in _table(each)]
    return _safe(lines)


def host_text(host: Host) -> str:
    return _safe(_rows(host_rows(host)))


def note_text(
    verdict: Verdict,
    findings: Sequence[Finding],
    rows: Sequence[tuple[str, str]],
    tables: Sequence[Table],
) -> str:
    listed = [line for finding in findings for line in _finding(finding)]
    return _safe(
        [
            verdict_text(verdict),
            *listed,
            *_rows(rows),
            *(line for each in tables for line in _table(each)),
        ]
    )


def _table(table: Table) -> list[str]:
    """In columns where they fit, else as one record after another."""
    cells = [table.headings, *([" ".join(cell.split()) for cell in row] for row in table.cells)]
    widths = [max(map(len, column)) + 2 for column in zip(*cells, strict=True)]
    if sum(widths) <= 1.5 * _WIDTH:
        lines = ["".join(map(str.ljust, row, widths)) for row in cells]
    else:
        records = (_rows(list(zip(table.headings, row, strict=True))) for row in cells[1:])
        lines = [line for record in records for line in (*record, "")]
    return ["", *filter(None, [table.title]), *lines, *filter(None, [table.footer])]


def _rows(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [line for label, value in rows for line in _labelled(label, value)]


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def _safe(lines: Iterable[str]) -> str:
    return printable("\n".join(line.rstrip() for line in lines))


def _labelled(label: str, *paragraphs: str) -> list[str]:
    wrapped = [
        line
        for paragraph in paragraphs
        for source_line in paragraph.split("\n")
        for line in textwrap.wrap(
            source_line, _WIDTH - _LABEL, break_long_words=False, break_on_hyphens=False
        )
    ]
    if len(label) >= _LABEL:  # it gets a line of its own
        wrapped.insert(0, "")
    return [f"{'' if index else label:<{_LABEL}}{line}" for index, line in enumerate(wrapped)]


def _settings(panel: Panel) -> Iterator[str]:
    table: list[Sequence[str]] = [("Setting", "Asked", "Planned", "Observed")]
    notes = ["Why"]
    for row in panel.settings:
        observed = row.observed + (" (differs)" if row.match == "differs" else "")
        table.append((row.label, row.setting.asked, row.setting.planned or "–", observed))
        seen = f" (seen: {row.setting.detail})" if row.setting.detail else ""
        notes.append(row.setting.reason + seen)
    widths = [max(len(cells[column]) for cells in table) + 2 for column in range(4)]
    for cells, note in zip(table, notes, strict=True):
        left = "".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))
        for line in textwrap.wrap(note, max(_WIDTH - len(left), 36)) or [""]:
            yield left + line
            left = " " * len(left)


def _data(data: DataSection) -> list[str]:
    lines = _labelled("Data", data.headline, *data.notes)
    if lengths := data.lengths:
        glyphs = (
            ("|" if index == lengths.cut_before else "") + bar.glyph
            for index, bar in enumerate(lengths.bars)
        )
        lines += _labelled("Lengths", f"{''.join(glyphs)} {lengths.caption}")
    if data.images:
        lines += _labelled("Images", data.image_caption)
    if data.previews:
        is_marked = any(piece.trained for piece in data.previews[0].pieces)
        intro = f"As the model sees them{'; it learns what stands in ⟦ ⟧' * is_marked}."
        lines += _labelled("Rows", intro, *map(_preview, data.previews))
    return lines


def _preview(row: Preview) -> str:
    text = "".join(f"⟦{piece.text}⟧" if piece.trained else piece.text for piece in row.pieces)
    cut = f" [{counted(row.cut_tokens, 'token')} cut off]" if row.cut_tokens else ""
    return f"{row.origin}: " + text.replace("⟧⟦", "").replace("\n", "\\n") + cut


def _finding(finding: Finding) -> list[str]:
    where = f"line {finding.line}: " if finding.line else ""
    return _labelled(
        "IGNORED" if finding.ignored else LEVEL_WORDS[finding.level].upper(),
        f"{where}{finding.message} [{finding.id}]",
        f"→ {finding.fix}" if finding.fix else "",
        finding.evidence,
    )
