"""The two renderers of a view: static HTML, and text for terminals and logs.

The HTML has no script, escapes everything, and stays readable without its stylesheet.
"""

import io
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import rich.table
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ftmagic.api.views.blocks import (
    LEVEL_WORDS,
    Block,
    Caption,
    Checks,
    Code,
    Figures,
    Fold,
    Lengths,
    MemoryBar,
    Part,
    Plot,
    Previews,
    Rows,
    Settings,
    Small,
    Strip,
    Table,
    Verbatim,
    Verdict,
)
from ftmagic.messages import Finding, counted, listing
from ftmagic.records.data import Preview

_WIDTH, _LABEL, _NARROWEST_REASON = 100, 18, 36
# From a row or a column's name, these could move the cursor or recolour a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class View:
    def __init__(self, *blocks: Block | None) -> None:
        self.blocks = [each for each in blocks if each is not None]

    @property
    def verdict(self) -> Verdict:
        return next(each for each in self.blocks if isinstance(each, Verdict))

    @property
    def table(self) -> Table | None:
        return next((each for each in self.blocks if isinstance(each, Table)), None)

    @property
    def bundle(self) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def __repr__(self) -> str:
        lines = (line.rstrip() for block in self.blocks for line in _lines_of(block))
        return printable("\n".join(lines))

    def _repr_html_(self) -> str:
        return render("view.html", blocks=self.blocks)


class Note(View):
    """A short answer: a verdict, and perhaps findings, labelled rows or tables."""

    def __init__(
        self,
        verdict: Verdict,
        findings: Sequence[Finding] = (),
        rows: Sequence[tuple[str, str]] = (),
        tables: Sequence[Table] = (),
    ) -> None:
        super().__init__(verdict, *findings, Rows(rows), *tables)


class Displayed:
    """An object that shows as its view."""

    def _view(self) -> View:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self._view())

    def _repr_html_(self) -> str:
        return self._view()._repr_html_()


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


def snippet(name: str, *values: object) -> str:
    """A macro of `snippets.html`."""
    return str(getattr(_templates().get_template("snippets.html").module, name)(*values))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("ftmagic.api.views"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
    )
    environment.filters |= {"prose": _prose, "kind": lambda each: type(each).__name__}
    environment.globals["level_words"] = LEVEL_WORDS
    return environment


def _prose(text: str) -> Markup:
    """Escape first; only then do backticks become markup."""
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text)))
    return Markup(marked.replace("\n", "<br>"))


def verdict_text(verdict: Verdict) -> str:
    return f"{verdict.word.upper()}  {verdict.sentence}"


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def _lines_of(block: Block) -> Iterator[str]:
    match block:
        case Verdict():
            yield verdict_text(block)
        case Caption(text):
            yield from (text, "")
        case Finding():
            where = f"line {block.line}: " if block.line else ""
            label = "IGNORED" if block.ignored else LEVEL_WORDS[block.level].upper()
            fix = f"→ {block.fix}" if block.fix else ""
            yield from _labelled(label, f"{where}{block.message} [{block.id}]", fix, block.evidence)
        case Rows():
            yield from (line for label, parts in block.parts for line in _labelled(label, *parts))
        case Table():
            yield from ("", *filter(None, [block.title, *_table(block), block.footer]))
        case Settings():
            yield from ("", *_settings(block), "")
        case Figures(figures):
            for each in figures:
                yield from _labelled(each.label, f"{each.value} {each.detail}")
        case Plot(sketch=sketch):
            yield from _labelled("Learning", sketch)
        case Checks("ok", findings):
            yield from _labelled(LEVEL_WORDS["ok"], counted(len(findings), "check"))
        case Checks(level, findings):
            yield from _labelled(LEVEL_WORDS[level], listing((f.id for f in findings), most=50))
        case Fold(_, blocks):
            yield from (line for each in blocks for line in _lines_of(each))


def _labelled(label: str, *parts: Part) -> list[str]:
    lines = [line for part in parts for line in _wrapped(part)]
    if len(label) >= _LABEL:  # it gets a line of its own
        lines.insert(0, "")
    return [f"{'' if index else label:<{_LABEL}}{line}" for index, line in enumerate(lines)]


def _wrapped(part: Part) -> list[str]:
    if isinstance(part, Code):
        return [f"{part.code}  # {part.purpose}" if part.purpose else part.code]
    wrapper = textwrap.TextWrapper(_WIDTH - _LABEL, break_long_words=False, break_on_hyphens=False)
    return [each for line in _text_of(part).split("\n") for each in wrapper.wrap(line)]


def _text_of(part: Part) -> str:
    match part:
        case str(text) | Small(text) | Verbatim(text):
            return text
        case Strip(recomputes, caption):
            return f"{''.join('■' if on else '□' for on in recomputes)} {caption}"
        case MemoryBar(headline, parts):
            return f"{headline}\n{', '.join(name for name, _ in parts)}"
        case Lengths(bars, cut_before, caption):
            glyphs = [f"|{b.glyph}" if n == cut_before else b.glyph for n, b in enumerate(bars)]
            return f"{''.join(glyphs)} {caption}"
        case Previews(rows):
            marks = "; it learns what stands in ⟦ ⟧" if part.is_marked else ""
            return "\n".join([f"As the model sees them{marks}.", *map(_preview, rows)])
    return ""


def _preview(row: Preview) -> str:
    text = "".join(f"⟦{piece.text}⟧" if piece.trained else piece.text for piece in row.pieces)
    cut = f" [{counted(row.cut_tokens, 'token')} cut off]" if row.cut_tokens else ""
    return f"{row.origin}: " + text.replace("⟧⟦", "").replace("\n", "\\n") + cut


def _table(table: Table) -> list[str]:
    """The table in columns where they fit, else as one record after another."""
    cells = [table.headings, *([" ".join(cell.split()) for cell in row] for row in table.cells)]
    if _width_of(cells) <= 1.5 * _WIDTH:
        return _columns(cells, 2 * _WIDTH)
    records = (zip(table.headings, row, strict=True) for row in cells[1:])
    return ["\n".join([*(line for each in it for line in _labelled(*each)), ""]) for it in records]


def _settings(settings: Settings) -> list[str]:
    cells = [["Setting", "Asked", "Planned", "Observed", "Why"]]
    for row in settings.rows:
        it, differs = row.setting, " (differs)" if row.match == "differs" else ""
        why = f"{it.reason} (seen: {it.detail})" if it.detail else it.reason
        cells.append([row.label, it.asked, it.planned or "–", row.observed + differs, why])
    return _columns(cells, max(_WIDTH, _width_of(row[:-1] for row in cells) + _NARROWEST_REASON))


def _width_of(rows: Iterable[Sequence[str]]) -> int:
    return sum(max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True))


def _columns(rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Only the last column is wrapped."""
    grid = rich.table.Table.grid(padding=(0, 2))
    for number in range(len(rows[0]), 0, -1):
        grid.add_column(no_wrap=number > 1, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(file=io.StringIO(), width=width, force_jupyter=False, legacy_windows=False)
    return ["".join(each.text for each in line) for line in console.render_lines(grid, pad=False)]
