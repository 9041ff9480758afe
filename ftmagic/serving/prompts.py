"""From a table's row to a prompt, in training and in use alike."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftmagic.messages import DataError, code, columns_line
from ftmagic.serving.cells import (
    BadRow,
    Unreadable,
    as_structure,
    as_text,
    clashing,
    column_named,
    folded,
    is_blank,
    is_bookkeeping,
    plain,
)
from ftmagic.serving.images import IMAGE_TAG, with_images
from ftmagic.serving.predictor import EMPTY_PROMPT, Example
from ftmagic.serving.turns import (
    PLACE,
    Message,
    Row,
    are_answer_turns,
    looks_like_turns,
    message,
    read_tools,
    read_turns,
)

RowCells = Mapping[str, object]
Roles = Mapping[str, str | Sequence[str]]

_MAIN_ROLES = ("messages", "prompt", "text", "image")
PROMPT_ROLES = (*_MAIN_ROLES, "images", "input", "history", "system", "tools")
_LONGEST_HEADING = 3


@dataclass(frozen=True)
class Cells:
    """One record's values by role."""

    record: Mapping[str, object]
    columns: Mapping[str, str]
    folder: Path = Path()
    unread_keys: list[str] = field(default_factory=list)

    def get(self, role: str) -> object:
        value = self.record[self.columns[role]] if role in self.columns else None
        if isinstance(value, Unreadable):
            raise BadRow(f"`{self.columns[role]}` holds {value}.", value.fix)
        return value

    def text(self, role: str) -> str:
        return as_text(self.get(role), self.columns.get(role, role))

    def turns(self, role: str, speaker: str) -> list[Message]:
        """The cell's turns if it holds some, or else its text as one turn."""
        value = self.get(role)
        if not isinstance(value, str):
            structure = plain(value)
            if (are_answer_turns if speaker == "assistant" else looks_like_turns)(structure):
                return read_turns(structure, self.columns[role], self.unread_keys)
            if speaker == "assistant" and isinstance(structure, list | dict):
                return [message(speaker, json.dumps(structure, ensure_ascii=False))]
        return [message(speaker, self.text(role))]


def conversation_of(cells: Cells, messages: list[Message]) -> Row:
    system = cells.text("system")
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages = [message("system", system), *messages]
    is_asked = "image" in cells.columns
    cell = cells.get("image" if is_asked else "images") if is_asked or _has_room(messages) else None
    messages = with_images(messages, cell, cells.folder, is_asked=is_asked)
    if is_asked and not any(turn["content"] for turn in messages if turn["role"] == "user"):
        raise BadRow(
            f"`{cells.columns['image']}` is empty.", "Give it an image, or remove the row."
        )
    tools = read_tools(cells.get("tools"), "tools") if "tools" in cells.columns else None
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _has_room(messages: list[Message]) -> bool:
    return any("images" in turn or IMAGE_TAG in turn["content"] for turn in messages)


def _history(cells: Cells) -> list[Message]:
    pairs = as_structure(cells.get("history"), "history") or []
    if looks_like_turns(pairs):
        return read_turns(pairs, "history", cells.unread_keys)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadRow("`history` is not a list of pairs.", 'Write [["question", "answer"], ...].')
    return [
        message(role, as_text(text, "history"))
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def prompt_turns(cells: Cells) -> list[Message]:
    if "messages" in cells.columns:
        return read_turns(cells.get("messages"), cells.columns["messages"], cells.unread_keys)
    if "prompt" not in cells.columns:
        return [message("user", "")] if "image" in cells.columns else []
    turns = cells.turns("prompt", "user")
    for turn in turns:
        if turn["role"] == "assistant":
            turn["weight"] = 0  # part of the prompt, so not an answer to learn
    if (extra := cells.text("input")).strip():
        turns[-1]["content"] = "\n".join(filter(None, (turns[-1]["content"], extra)))
    return [*_history(cells), *turns] if "history" in cells.columns else turns


def prompt_in(cells: Cells) -> Row:
    turns = prompt_turns(cells)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if not turns:
        raise BadRow("the row has no prompt.", "Give it a turn of the user's, or remove it.")
    return conversation_of(cells, turns)


class Joining:
    """The joined cell stands in a record under its columns' names, joined too."""

    def __init__(self, asked: Mapping[str, str | Sequence[str]]) -> None:
        self.lists = {role: names for role, names in asked.items() if not isinstance(names, str)}
        self.asked = {
            role: " + ".join(self.lists.get(role) or [str(name)]) for role, name in asked.items()
        }

    def missing(self, names: Sequence[str]) -> dict[str, str]:
        """By role, a column that is asked for and is not there."""
        lists = self.lists.items()
        return {
            role: name for role, each in lists for name in each if not column_named(names, name)
        }

    def sources(self, names: Sequence[str]) -> list[str]:
        found = (column_named(names, name) for each in self.lists.values() for name in each)
        return list(filter(None, found))

    def names(self, names: Sequence[str]) -> list[str]:
        added = [] if self.missing(names) else [self.asked[role] for role in self.lists]
        return [*names, *added]

    def record(self, record: Mapping[str, object]) -> Mapping[str, object]:
        """A key that a JSON row leaves out is an empty cell."""
        joined, names = dict(record), list(map(str, record))
        for role, wanted in self.lists.items():
            cells = {name: record.get(column_named(names, name) or name) for name in wanted}
            for name, cell in cells.items():
                if isinstance(cell, Unreadable):
                    raise BadRow(f"`{name}` holds {cell}.", cell.fix)
            joined[self.asked[role]] = _as_prompt(cells) if role == "prompt" else _as_json(cells)
        return joined


def _as_prompt(cells: Mapping[str, object]) -> str:
    filled = ((name, cell) for name, cell in cells.items() if not is_blank(cell))
    return "\n".join(f"{name}: {as_text(_whole(cell), name).strip()}" for name, cell in filled)


def _as_json(cells: Mapping[str, object]) -> str:
    values = {name: None if is_blank(cell) else plain(_whole(cell)) for name, cell in cells.items()}
    return json.dumps(values, ensure_ascii=False)


def _whole(cell: object) -> object:
    """One empty cell makes pandas hold a whole column of integers as floats."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


@dataclass(frozen=True)
class PromptBuilder:
    """Makes each row of a table into a prompt, as training did. `roles` name its columns."""

    roles: Roles
    is_chat: bool

    def build(self, record: RowCells, folder: Path = Path()) -> Example:
        """A row that makes no prompt has a `problem`. Its images' paths start from `folder`."""
        try:
            return self._example(record, folder)
        except BadRow as fault:
            return Example("", problem=fault.cause[:1].upper() + fault.cause[1:])

    def row_of(self, example: Example) -> dict[str, object] | None:
        """The cells from which `build` makes this example. None where its text fits no columns."""
        roles, row = self.roles, dict[str, object]()
        turns = example.turns
        if "tools" in roles:
            row[str(roles["tools"])] = json.dumps(example.tools) if example.tools else None
        if "messages" in roles:
            return row | {str(roles["messages"]): json.dumps(list(map(_with_inline_images, turns)))}
        if turns[0]["role"] == "system":  # which is the run's own, where no column holds it
            system, *turns = turns
            row |= {str(roles["system"]): system["content"]} if "system" in roles else {}
        *earlier, last = turns
        if "image" in roles:
            row[str(roles["image"])] = next((each.content for each in example.images), None)
        text, columns = last["content"].replace(PLACE, ""), roles.get("prompt")
        if earlier and "history" in roles:
            row[str(roles["history"])] = json.dumps(earlier)
        elif earlier:
            return row | {columns: turns} if isinstance(columns, str) else None
        if columns is None or isinstance(columns, str):
            return row | ({columns: text} if columns else {})
        return (cells := split_prompt(text, columns)) and row | cells

    def columns_among(self, names: Sequence[str]) -> list[str]:
        """The columns that a prompt is made from."""
        wanted = column_names(self.roles.values())
        return list(dict.fromkeys(column_named(names, name) or name for name in wanted))

    def _example(self, record: RowCells, folder: Path) -> Example:
        joining = Joining(self.roles)
        joined, columns = joining.record(record), joining.asked
        cells = Cells({name: joined.get(name) for name in columns.values()}, columns, folder)
        main = "messages" if "messages" in columns else "prompt"
        if all(is_blank(cells.get(role)) for role in (main, "input", "image")):
            return Example("", problem=EMPTY_PROMPT)
        if not self.is_chat:
            return Example(cells.text(main))
        row = prompt_in(cells)
        return Example(row["messages"], None, row.get("tools"))


def split_prompt(text: str, names: Sequence[str]) -> dict[str, object] | None:
    """The reverse of `_as_prompt`."""
    found = _as_columns(text, names)
    return dict(zip(names, found.groups(), strict=True)) if found else None


def places_of_cells(text: str, names: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Where each column's text stands in a prompt that was made of them."""
    found = _as_columns(text, names)
    return {name: found.span(n) for n, name in enumerate(names, 1) if found and found[n]}


def _as_columns(text: str, names: Sequence[str]) -> re.Match[str] | None:
    lines = "".join(f"(?:(?:^|\n){re.escape(name)}: (.*?))?" for name in names)
    return re.fullmatch(lines, text, re.DOTALL)


def text_of(example: Example) -> str:
    """The prompt without a system turn, which only a language model follows."""
    turns = [] if isinstance(example.prompt, str) else example.prompt
    said = "\n".join(turn["content"] for turn in turns if turn["role"] != "system")
    return (said or example.shown).strip()


def cells_of(example: Example, names: Sequence[str]) -> list[str]:
    """The text of each prompt column. A prompt that was not made of them stands in the first."""
    cells = split_prompt(example.shown, names) or {names[0]: example.shown}
    return [str(cells.get(name) or "") for name in names]


def _with_inline_images(turn: Message) -> Mapping[str, object]:
    return (
        {**turn, "images": [each.inline for each in turn["images"]]} if "images" in turn else turn
    )


@dataclass(frozen=True)
class PromptColumns:
    """Which columns make the prompt: those of the first training source that fits."""

    choices: Sequence[Roles]
    is_chat: bool
    are_named: bool = False
    """Whether the user has named them for this table, so that no other may stand in."""
    others: Sequence[str] = ()
    """The training tables' columns that were no part of the prompt."""

    def used(self, names: Sequence[str]) -> list[str]:
        """The columns that make the prompt by their names. A header is known by these."""
        builder = self.fitting(names)
        return builder.columns_among(names) if builder else []

    def _may_be_the_prompt(self, names: Sequence[str]) -> bool:
        """A table's only column is, unless its name says otherwise or is itself a prompt."""
        if len(names) != 1 or is_bookkeeping(name := names[0]) or folded(name) in self.others:
            return False
        return len(name.split()) <= _LONGEST_HEADING and not re.search(r"[.?!,;|\t]", name)

    def fitting(
        self, names: Sequence[str], *, takes_a_lone_column: bool = False
    ) -> PromptBuilder | None:
        is_joined = any(not isinstance(each.get("prompt", ""), str) for each in self.choices)
        others: list[Roles] = [{role: role} for role in ("messages", "prompt")]
        others += [{"prompt": names[0]}] if takes_a_lone_column and not is_joined else []
        if all("image" in each for each in self.choices):
            others = [{"messages": "messages"}, {"image": "image", "prompt": "prompt"}]
            others += [{"image": names[0]}] if takes_a_lone_column else []
        for choice in [*self.choices, *([] if self.are_named else others)]:
            found = {
                "prompt" if role == "text" else role: columns
                for role, wanted in choice.items()
                if role in PROMPT_ROLES and (columns := _found(names, wanted))
            }
            is_short = self.are_named and len(found) < len(choice)
            if found.keys() & _MAIN_ROLES and not (
                is_short or choice.keys() & {"image"} - {*found}
            ):
                return PromptBuilder(found, self.is_chat)
        return None

    def builder(self, names: Sequence[str], source: str) -> PromptBuilder:
        if not (builder := self.fitting(names, takes_a_lone_column=self._may_be_the_prompt(names))):
            first = self.choices[0]
            wanted = [first[role] for role in first if self.are_named or role in _MAIN_ROLES]
            flat = column_names(wanted)
            missing = [name for name in flat or ["prompt"] if not column_named(names, name)]
            raise DataError(
                f"{source} has no column {code(missing or flat)} for the prompt. It has "
                f"{code(names, most=30) or 'no columns'}.",
                'Give the column that heading, or name it: `columns={"prompt": NAME}`, and in the '
                "shell `--column prompt=NAME`.",
                id="columns",
            )
        plain = {role: name for role, name in builder.roles.items() if isinstance(name, str)}
        if twins := clashing(names, plain.values(), plain.values()):
            cause = f"{source} has more than one column named `{twins[0]}`."
            raise DataError(cause, f"Rename all but that of `{columns_line(plain)}`.", id="columns")
        return builder


def column_names(columns: Iterable[str | Sequence[str]]) -> list[str]:
    return [name for each in columns for name in ([each] if isinstance(each, str) else each)]


def _found(names: Sequence[str], wanted: str | Sequence[str]) -> str | Sequence[str] | None:
    """Joined columns keep the names that training wrote into the prompt."""
    if isinstance(wanted, str):
        return column_named(names, wanted)
    return wanted if all(column_named(names, name) for name in wanted) else None
