"""The rows of a table to predict for, as prompts made the way that training made them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ftmagic.data.cells import is_blank
from ftmagic.data.joining import Joining
from ftmagic.data.layout import Layout, clashing, column_named, columns_line
from ftmagic.data.mixing import sampled
from ftmagic.data.questions import Question
from ftmagic.data.shapes import PROMPTS, Cells, prompt_in
from ftmagic.data.snapshot import encoded
from ftmagic.data.sources import open_tables
from ftmagic.data.table import BadRow, Table, reading
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import SourceSummary
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code

Record = Mapping[str, object]
Roles = Mapping[str, str | Sequence[str]]


_MAIN_ROLES = ("messages", "prompt", "text", "image")
_ROLES = (*_MAIN_ROLES, "images", "input", "history", "system", "tools")
_EMPTY = "The prompt is empty."


class _Placed(dict[str, object]):
    """A record that knows where its images' paths start."""

    folder: Path


@dataclass(frozen=True)
class Asker:
    """For one table's columns."""

    roles: Roles
    is_chat: bool

    def ask(self, record: Record) -> Question | str:
        """The row's question, or why it has none."""
        try:
            return self._question(record)
        except BadRow as fault:
            return fault.cause[:1].upper() + fault.cause[1:]

    def columns_among(self, names: Sequence[str]) -> list[str]:
        """Those that a question is made from."""
        lists = ([each] if isinstance(each, str) else each for each in self.roles.values())
        return list(dict.fromkeys(column_named(names, n) or n for each in lists for n in each))

    def _question(self, record: Record) -> Question | str:
        joining = Joining(self.roles)
        joined, columns = joining.record(record), joining.asked
        own = {name: joined.get(name) for name in columns.values()}
        cells = Cells(own, columns, getattr(record, "folder", Path()))
        main = "messages" if "messages" in columns else "prompt"
        if not self.is_chat:
            return Question(text) if (text := cells.text(main)).strip() else _EMPTY
        if all(is_blank(cells.get(role)) for role in (main, "input", "image")):
            return _EMPTY
        row = prompt_in(cells)
        return Question(row["messages"], None, row.get("tools"))


@dataclass(frozen=True)
class PromptColumns:
    """Which columns make the prompt: those of the first training source that fits."""

    choices: Sequence[Roles]
    is_chat: bool
    are_named: bool = False
    """Whether the user has named them for this table, so that no other may stand in."""

    @classmethod
    def of_run(
        cls, recipe: Recipe, sources: Sequence[SourceSummary], is_chat: bool
    ) -> "PromptColumns":
        choices = []
        for source, summary in zip(recipe.data, sources, strict=False):
            named = source.columns or recipe.columns
            choices.append({**summary.columns, **(named.by_role() if named else {})})
        return cls(choices, is_chat)

    def fitting(self, names: Sequence[str]) -> Asker | None:
        is_joined = any(not isinstance(each.get("prompt", ""), str) for each in self.choices)
        others: list[Roles] = [{role: role} for role in ("messages", "prompt")]
        others += [{"prompt": names[0]}] if len(names) == 1 and not is_joined else []
        if all("image" in each for each in self.choices):
            others = [{"messages": "messages"}, {"image": "image", "prompt": "prompt"}]
            others += [{"image": names[0]}] if len(names) == 1 else []
        for choice in [*self.choices, *others * (not self.are_named)]:
            found = {
                "prompt" if role == "text" else role: columns
                for role, wanted in choice.items()
                if role in _ROLES and (columns := _found(names, wanted))
            }
            is_short = self.are_named and len(found) < len(choice)
            if found.keys() & _MAIN_ROLES and not (
                is_short or choice.keys() & {"image"} - {*found}
            ):
                return Asker(found, self.is_chat)
        return None

    def asker(self, names: Sequence[str], source: str) -> Asker:
        if not (asker := self.fitting(names)):
            first = self.choices[0]
            wanted = [first[role] for role in first if self.are_named or role in _MAIN_ROLES]
            flat = [n for each in wanted for n in ([each] if isinstance(each, str) else each)]
            missing = [name for name in flat or ["prompt"] if not column_named(names, name)]
            raise DataError(
                f"{source} has no column {code(missing or flat)} for the prompt. It has "
                f"{code(names, most=30) or 'no columns'}.",
                'Rename its column, or name it: `columns={"prompt": NAME}`, and in the shell '
                "`--column prompt=NAME`.",
                id="columns",
            )
        plain = {role: name for role, name in asker.roles.items() if isinstance(name, str)}
        if twins := clashing(names, Layout(PROMPTS[0], plain), plain):
            cause = f"{source} has more than one column named `{twins[0]}`."
            raise DataError(cause, f"Rename all but that of `{columns_line(plain)}`.", id="columns")
        return asker


def records_of(recipe: Recipe, columns: PromptColumns) -> Iterator[Record]:
    """Those of the recipe's `data`, with all that they hold."""

    def used(names: Sequence[str]) -> list[str]:
        return list(names) if columns.fitting(names) else []

    for source in recipe.data:
        tables = open_tables(source, used, recipe)
        records = islice(chain.from_iterable(map(_of_table, tables)), source.limit)
        yield from sampled(records, source.sample, recipe.seed) if source.sample else records


def _of_table(table: Table) -> Iterator[Record]:
    """A file's blank lines are no rows. A table in memory keeps all of its own."""
    is_stored = isinstance(table.options.source, str)
    with reading(table):
        for number, record in table.records:
            if is_stored and len(record) != 1 and all(map(is_blank, record.values())):
                continue
            if is_stored:  # which refuses a byte that is not in the file's encoding
                texts = (
                    str(each) for each in record.values() if not isinstance(each, bytes | dict)
                )
                encoded({"text": "".join(texts)}, table.place(number))
            placed = _Placed({**table.partition, **{str(n): cell for n, cell in record.items()}})
            placed.folder = table.folder
            yield placed


def _found(names: Sequence[str], wanted: str | Sequence[str]) -> str | Sequence[str] | None:
    """Joined columns keep the names that training wrote into the prompt."""
    if isinstance(wanted, str):
        return column_named(names, wanted)
    return wanted if all(column_named(names, name) for name in wanted) else None
