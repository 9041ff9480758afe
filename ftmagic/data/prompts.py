"""The rows of a table to predict for, as prompts made the way that training made them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftmagic.data.cells import is_blank
from ftmagic.data.joining import Joining
from ftmagic.data.layout import Layout, clashing, column_named, folded, is_bookkeeping
from ftmagic.data.questions import Question
from ftmagic.data.shapes import PROMPTS, Cells, prompt_in
from ftmagic.data.table import BadRow
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import SourceSummary
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code, columns_line

Record = Mapping[str, object]
Roles = Mapping[str, str | Sequence[str]]


_MAIN_ROLES = ("messages", "prompt", "text", "image")
_ROLES = (*_MAIN_ROLES, "images", "input", "history", "system", "tools")
_LONGEST_HEADING = 3
_EMPTY = "The prompt is empty."


@dataclass(frozen=True)
class Asker:
    """For one table's columns."""

    roles: Roles
    is_chat: bool

    def ask(self, record: Record, folder: Path = Path()) -> Question | str:
        """The row's question, or why it has none. Its images' paths start from `folder`."""
        try:
            return self._question(record, folder)
        except BadRow as fault:
            return fault.cause[:1].upper() + fault.cause[1:]

    def columns_among(self, names: Sequence[str]) -> list[str]:
        """Those that a question is made from."""
        wanted = _flat(self.roles.values())
        return list(dict.fromkeys(column_named(names, name) or name for name in wanted))

    def _question(self, record: Record, folder: Path) -> Question | str:
        joining = Joining(self.roles)
        joined, columns = joining.record(record), joining.asked
        own = {name: joined.get(name) for name in columns.values()}
        cells = Cells(own, columns, folder)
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
    others: Collection[str] = ()
    """The training tables' columns that were no part of the prompt."""

    @classmethod
    def of_run(
        cls, recipe: Recipe, sources: Sequence[SourceSummary], is_chat: bool
    ) -> "PromptColumns":
        choices, others = [], []
        for source, summary in zip(recipe.data, sources, strict=False):
            named = source.columns or recipe.columns
            choices.append({**summary.columns, **(named.by_role() if named else {})})
            answers = (each for role, each in choices[-1].items() if role not in _ROLES)
            others += [*summary.unused_columns, *_flat(answers)]
        return cls(choices, is_chat, others=[*map(folded, others)])

    def used(self, names: Sequence[str]) -> list[str]:
        """Those that make the prompt by their names. A header is known by these."""
        asker = self._fitting(names, takes_a_lone_column=False)
        return asker.columns_among(names) if asker else []

    def _may_be_the_prompt(self, names: Sequence[str]) -> bool:
        """A table's only column is, unless its name says otherwise or is itself a prompt."""
        if len(names) != 1 or is_bookkeeping(name := names[0]) or folded(name) in self.others:
            return False
        return len(name.split()) <= _LONGEST_HEADING and not re.search(r"[.?!,;|\t]", name)

    def _fitting(self, names: Sequence[str], *, takes_a_lone_column: bool) -> Asker | None:
        is_joined = any(not isinstance(each.get("prompt", ""), str) for each in self.choices)
        others: list[Roles] = [{role: role} for role in ("messages", "prompt")]
        others += [{"prompt": names[0]}] if takes_a_lone_column and not is_joined else []
        if all("image" in each for each in self.choices):
            others = [{"messages": "messages"}, {"image": "image", "prompt": "prompt"}]
            others += [{"image": names[0]}] if takes_a_lone_column else []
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
        if not (asker := self._fitting(names, takes_a_lone_column=self._may_be_the_prompt(names))):
            first = self.choices[0]
            wanted = [first[role] for role in first if self.are_named or role in _MAIN_ROLES]
            flat = _flat(wanted)
            missing = [name for name in flat or ["prompt"] if not column_named(names, name)]
            raise DataError(
                f"{source} has no column {code(missing or flat)} for the prompt. It has "
                f"{code(names, most=30) or 'no columns'}.",
                'Give the column that heading, or name it: `columns={"prompt": NAME}`, and in the '
                "shell `--column prompt=NAME`.",
                id="columns",
            )
        plain = {role: name for role, name in asker.roles.items() if isinstance(name, str)}
        if twins := clashing(names, Layout(PROMPTS[0], plain), plain):
            cause = f"{source} has more than one column named `{twins[0]}`."
            raise DataError(cause, f"Rename all but that of `{columns_line(plain)}`.", id="columns")
        return asker


def _flat(columns: Iterable[str | Sequence[str]]) -> list[str]:
    return [name for each in columns for name in ([each] if isinstance(each, str) else each)]


def _found(names: Sequence[str], wanted: str | Sequence[str]) -> str | Sequence[str] | None:
    """Joined columns keep the names that training wrote into the prompt."""
    if isinstance(wanted, str):
        return column_named(names, wanted)
    return wanted if all(column_named(names, name) for name in wanted) else None
