"""The shapes that rows come in: which column plays which role, and how a record becomes a `Row`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ftmagic.messages import shortened
from ftmagic.methods.method import ExtraColumn, Rows
from ftmagic.serving.cells import BadRow, Unreadable, column_named, folded, is_bookkeeping, plain
from ftmagic.serving.prompts import Cells, conversation_of, prompt_in, prompt_turns
from ftmagic.serving.turns import Message, Row, looks_like_turns, message, read_dialogue

_AROUND = {"system": ("system", "system_prompt"), "tools": ("tools", "functions"), "image": ()}
# Unasked, such a column only fills the places that the turns leave for images.
_OF_TURNS = {**_AROUND, "images": ("images", "image")}
_BEFORE = {**_AROUND, "input": ("input", "context"), "history": ("history",)}
# No name plays `reasoning` unasked: most templates cannot carry it, and would refuse the rows.
_BESIDE_ANSWER = {**_BEFORE, "reasoning": ()}
CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response", "answer")


@dataclass(frozen=True)
class Shape:
    name: str
    required: Mapping[str, tuple[str, ...]]
    """For each role, the column names that play it, best first."""
    optional: Mapping[str, tuple[str, ...]]
    convert: Callable[[Cells], Row]


def _from_messages(cells: Cells) -> Row:
    return conversation_of(cells, prompt_turns(cells))


def _from_pair(cells: Cells) -> Row:
    answer = cells.turns("completion", "assistant")
    if (reasoning := cells.text("reasoning")).strip():
        if "reasoning_content" in answer[-1]:
            cause = f"the answer has reasoning of its own, beside `{cells.columns['reasoning']}`."
            raise BadRow(cause, "Keep one of the two.")
        answer[-1]["reasoning_content"] = reasoning
    return conversation_of(cells, prompt_turns(cells) + answer)


def _from_preference(cells: Cells) -> Row:
    chosen, rejected = (cells.turns(role, "assistant") for role in ("chosen", "rejected"))
    texts = [cells.get(role) for role in ("chosen", "rejected")]
    better, worse = (read_dialogue(text) if isinstance(text, str) else None for text in texts)
    if better and worse and better[0] == worse[0]:
        chosen, rejected = better, worse
    # Some sets repeat the whole conversation in both answers.
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    row = conversation_of(cells, _joined(prompt_turns(cells), chosen[:shared]))
    return {**row, "chosen": chosen[shared:], "rejected": rejected[shared:]}


def _joined(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """A pair's prompt, and the turns that both sides start with, which may repeat some of it."""
    if not shared:
        return prompt
    prompt = [turn for turn in prompt if turn["content"].strip() or "tool_calls" in turn]
    (asked_system, asked), (system, rest) = map(_system_and_rest, (prompt, shared))
    if not _repeats(system, asked_system):
        system = [message("system", "\n\n".join(t["content"] for t in asked_system + system))]
    if len(asked) <= len(rest) and _repeats(rest, asked):
        return system + rest
    said = [[(t["role"], t["content"].strip()) for t in turns] for turns in (asked, rest)]
    overlap = max((n for n in range(1, len(rest) + 1) if said[0][-n:] == said[1][:n]), default=0)
    return system + asked[: len(asked) - overlap] + rest


def _system_and_rest(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    count = int(bool(turns) and turns[0]["role"] == "system")
    return turns[:count], turns[count:]


def _repeats(turns: list[Message], others: list[Message]) -> bool:
    return all(
        any(t["role"] == other["role"] and other["content"].strip() in t["content"] for t in turns)
        for other in others
    )


def _from_prompt(cells: Cells) -> Row:
    row = prompt_in(cells)
    columns = {
        name: None if isinstance(value, Unreadable) else plain(value)
        for name, value in cells.record.items()
    }
    is_text = "prompt" in cells.columns and not looks_like_turns(plain(cells.get("prompt")))
    return row | {"columns": columns, "is_text": is_text}


def read_extra(cells: Cells, extra: ExtraColumn) -> float:
    if (value := extra.read(text := cells.text(extra.role).strip())) is None:
        holds = f"holds `{shortened(text)}`" if text else "is empty"
        raise BadRow(f"`{cells.columns[extra.role]}` {holds}.", f"Write {extra.expects}.")
    return value


def _from_text(cells: Cells) -> Row:
    return {"text": cells.text("text")}


PREFERENCE = Shape(
    "preference pairs",
    {"chosen": ("chosen",), "rejected": ("rejected",)},
    {"messages": CONVERSATIONS, "prompt": ("prompt", "instruction", "question"), **_BEFORE},
    _from_preference,
)
MESSAGES = Shape("messages", {"messages": ("messages",)}, _OF_TURNS, _from_messages)
PAIR = Shape(
    "prompt and completion",
    {"prompt": ("prompt", "input", "user"), "completion": (*_ANSWERS, "assistant")},
    _BESIDE_ANSWER,
    _from_pair,
)
IMAGES = Shape(
    "images and their answers",
    {"image": ("image", "file_name"), "completion": (*_ANSWERS, "label", "caption", "text")},
    {"system": _AROUND["system"], "reasoning": ()},
    _from_pair,
)
TEXT = Shape("plain text", {"text": ("text",)}, {}, _from_text)
PROMPTS = (
    Shape(
        "prompts",
        {"prompt": ("prompt", "instruction", "question", "query", "problem", "input")},
        _BEFORE,
        _from_prompt,
    ),
    Shape("prompts", {"messages": CONVERSATIONS}, _AROUND, _from_prompt),
)

# The first that fits is taken.
SHAPES = (
    PREFERENCE,
    MESSAGES,
    Shape("ShareGPT", {"messages": CONVERSATIONS}, _OF_TURNS, _from_messages),
    Shape(
        "Alpaca", {"prompt": ("instruction",), "completion": _ANSWERS}, _BESIDE_ANSWER, _from_pair
    ),
    Shape(
        "question and answer",
        {"prompt": ("question", "query"), "completion": _ANSWERS},
        _BESIDE_ANSWER,
        _from_pair,
    ),
    PAIR,
    IMAGES,
    TEXT,
)


@dataclass(frozen=True)
class Layout:
    shape: Shape
    columns: Mapping[str, str]
    extras: tuple[ExtraColumn, ...] = ()

    def convert(self, record: Mapping[str, object], folder: Path) -> Row:
        row = self.shape.convert(cells := Cells(record, self.columns, folder))
        if self.extras:
            row["extras"] = {each.role: read_extra(cells, each) for each in self.extras}
        if cells.unread_keys:
            row["unread_keys"] = list(dict.fromkeys(cells.unread_keys))
        return row


def find_layout(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> Layout | None:
    names = _of_interest(names, asked, rows)
    spellings = {e.role: (asked[e.role],) if e.role in asked else e.names for e in rows.extras}
    claimed = [column_named(names, name) for role, name in asked.items() if role not in spellings]
    extras = assign([name for name in names if name not in claimed], spellings, {})
    names = [name for name in names if name not in extras.values()]
    asked = {role: name for role, name in asked.items() if role not in spellings}
    if rows.kind == "prompts":
        layout = _of_prompts(names, asked)
    else:
        layout = _as_asked(names, asked) if asked else _recognised(names)
    if not layout or not spellings or layout.shape is PREFERENCE:  # which is refused by its name
        return layout
    is_whole = extras.keys() == spellings.keys() and layout.shape is not TEXT
    return Layout(layout.shape, {**layout.columns, **extras}, rows.extras) if is_whole else None


def _of_interest(names: Sequence[str], asked: Mapping[str, str], rows: Rows) -> list[str]:
    """The columns that could play a role, and one to stand for the others, which may be
    thousands."""
    roles = [each for shape in (*SHAPES, *PROMPTS) for each in (shape.required, shape.optional)]
    wanted = {name for each in roles for spellings in each.values() for name in spellings}
    wanted |= {
        folded(name) for name in (*asked.values(), *(n for e in rows.extras for n in e.names))
    }
    others = (n for n in names if folded(n) not in wanted and not is_bookkeeping(n))
    return [name for name in names if folded(name) in wanted] + list(islice(others, 1))


def assign(
    names: Sequence[str], roles: Mapping[str, tuple[str, ...]], taken: Mapping[str, str]
) -> dict[str, str]:
    columns = dict(taken)
    for role, spellings in roles.items():
        free = [name for name in names if name not in columns.values()]
        found = next(filter(None, (column_named(free, spelling) for spelling in spellings)), None)
        if found and role not in columns:
            columns[role] = found
    return columns


def _recognised(names: Sequence[str]) -> Layout | None:
    for shape in SHAPES:
        columns = assign(names, shape.required, {})
        if columns.keys() != shape.required.keys():
            continue
        others = (name for name in names if name not in columns.values())
        if shape is not TEXT or all(map(is_bookkeeping, others)):
            return Layout(shape, assign(names, shape.optional, columns))
    return None


def _as_asked(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    columns = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(columns) < len(asked):
        return None
    # A role that is left out may still be played by a column of its own name.
    for completed in (columns, assign(names, PAIR.required, columns)):
        for shape in (PREFERENCE, MESSAGES, PAIR, TEXT, IMAGES):
            if shape.required.keys() <= completed.keys() <= {*shape.required, *shape.optional}:
                own = {role: (role,) for role in ("system", "tools") if role in shape.optional}
                around = {**own, "images": shape.optional.get("images", ())}
                return Layout(shape, assign(names, around, completed))
    rest = _recognised([name for name in names if name not in columns.values()])
    if rest and columns.keys() <= {"system", "reasoning", "image"} & rest.shape.optional.keys():
        return Layout(rest.shape, {**rest.columns, **columns})
    completed = assign(names, IMAGES.required, columns)
    is_of_images = "image" in columns and completed.keys() == IMAGES.required.keys()
    return Layout(IMAGES, completed) if is_of_images else None


def _of_prompts(names: Sequence[str], asked: Mapping[str, str]) -> Layout | None:
    named = {role: found for role, name in asked.items() if (found := column_named(names, name))}
    if len(named) < len(asked):
        return None
    for shape in sorted(PROMPTS, key=lambda shape: named.keys().isdisjoint(shape.required)):
        kept = {r: n for r, n in named.items() if r in {*shape.required, *shape.optional}}
        if (columns := assign(names, shape.required, kept)).keys() >= shape.required.keys():
            return Layout(shape, assign(names, shape.optional, columns))
    return None
