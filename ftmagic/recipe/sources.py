"""How a recipe names its data."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    create_model,
    field_serializer,
    field_validator,
)

from ftmagic.methods import METHODS
from ftmagic.recipe.values import OFF_WORDS, Count, Encoding, Key, Positive, Text

Column = Annotated[Text | None, Key("experiment", "a column's name", "")]
OneOrSeveral = Annotated[
    Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None,
    Key("experiment", "a column's name, or a list of them", ""),
]


class Section(BaseModel):
    """A mapping within a recipe, or the recipe itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


_ROLES = (
    *("prompt", "completion", "system", "text", "messages"),
    *("chosen", "rejected", "input", "history", "tools", "reasoning", "image"),
    *(extra.role for method in METHODS.values() for extra in method.rows.extras),
)
_FIELDS: dict[str, Any] = dict.fromkeys(_ROLES, (Column, None))
_FIELDS |= dict.fromkeys(("prompt", "completion"), (OneOrSeveral, None))


class Columns(create_model("Roles", __base__=Section, **_FIELDS)):  # type: ignore[misc]
    """Which column plays which role."""

    def by_role(self) -> dict[str, str | tuple[str, ...]]:
        return dict(self.model_dump(exclude_none=True))


class Source(Section):
    source: Annotated[
        Any,
        Key(
            "experiment",
            "a file, folder, glob, Hub id, `table:NAME` or `$variable`",
            "Where the rows are.",
        ),
    ]
    config: Annotated[
        Text | None, Key("experiment", "a name", "A Hub data set's configuration.")
    ] = None
    split: Annotated[
        Text | None,
        Key("experiment", "a name", "Of a Hub data set or a `DatasetDict`; else `train`."),
    ] = None
    sheet: Annotated[
        Text | None, Key("experiment", "a name", "Of a workbook in which several hold rows.")
    ] = None
    encoding: Annotated[
        Encoding | None,
        Key("experiment", "an encoding such as `cp1252`", "A text file's encoding, if misjudged."),
    ] = None
    limit: Annotated[
        Count | None, Key("experiment", "a whole number above 0", "Take the first rows only.")
    ] = None
    sample: Annotated[
        Count | None,
        Key("experiment", "a whole number above 0", "Take this many rows, chosen by `seed`."),
    ] = None
    weight: Annotated[
        Annotated[Positive, Field(le=100)] | None,
        Key("experiment", "a number above 0, up to 100", "How often an epoch takes each row."),
    ] = None
    documents: Annotated[
        bool | None,
        Key(
            "experiment",
            "`true` or `false`",
            "Whether a text file is one row. Unset, it is in a folder, and if it is Markdown.",
        ),
    ] = None
    columns: Annotated[
        Columns | None,
        Key("experiment", "a map from roles to columns", "As `columns`, for this source alone."),
    ] = None

    _variable: str | None = PrivateAttr(default=None)

    @property
    def label(self) -> str:
        if isinstance(self.source, str):
            return self.source
        return self._variable or type(self.source).__name__

    def name_after(self, variable: str | None) -> None:
        self._variable = variable

    def __repr_args__(self) -> Iterator[tuple[str, object]]:
        yield from self.model_dump(exclude_none=True).items()

    @field_validator("source")
    @classmethod
    def _can_hold_rows(cls, source: object) -> object:
        if isinstance(source, os.PathLike):
            return os.fspath(source)
        if (
            source is None
            or isinstance(source, int | float)
            or (type(source) is str and not source)
        ):
            raise ValueError("must name a file, or a `$variable` that holds a table.")
        return source

    @field_serializer("source")
    def _store_the_label(self, source: object) -> str:
        # The rows themselves are in the run's snapshot.
        return self.label


def as_sources(value: object) -> list[object]:
    items = value if isinstance(value, list | tuple) and not _holds_rows(value) else [value]
    # A DatasetDict is a dict too, so only a plain one is read as options.
    return [
        item if isinstance(item, Source) or type(item) is dict else {"source": item}
        for item in items
    ]


def _holds_rows(items: list[object] | tuple[object, ...]) -> bool:
    """Tell a list of rows from a list of sources. Rows often have a `source` column too."""
    first = items[0] if items else None
    if type(first) is not dict:
        return False
    return (
        "source" not in first
        or len(first.keys() - Source.model_fields.keys()) > 1
        or any(role in first for role in (*Columns.model_fields, "conversations"))
    )


def as_held_out(value: object) -> object:
    if value is None or value is False:
        return "none"
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if word in ("auto", "none", *OFF_WORDS):
        return "auto" if word == "auto" else "none"
    try:
        if word.isdecimal():
            return int(word)
        return float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        return value


def _held_out_kind(value: object) -> str:
    if isinstance(value, str) and value in ("auto", "none"):
        return "<word>"
    if isinstance(value, int):
        return "<count>"
    return "<share>" if isinstance(value, float) else "<sources>"


Sources = Annotated[tuple[Source, ...], Field(min_length=1), BeforeValidator(as_sources)]
EvalData = Annotated[
    Annotated[str, Tag("<word>")]
    # Ahead of the share, or pydantic 2.8 writes a count as a float.
    | Annotated[int, Field(strict=True, gt=0), Tag("<count>")]
    | Annotated[float, Field(gt=0, lt=1), Tag("<share>")]
    | Annotated[Sources, Tag("<sources>")],
    Discriminator(_held_out_kind),
    BeforeValidator(as_held_out),
]
