"""How a recipe names its data, what each name stands for, and whether it is there.

This uses `os.path`, which says no to a name of any length where `pathlib` raises.
"""

import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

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
    model_validator,
)

from ftmagic.messages import Finding, did_you_mean, mistake, shortened
from ftmagic.methods import METHODS
from ftmagic.recipe.values import OFF_WORDS, Count, Encoding, Key, Positive, Text
from ftmagic.records.checkpoints import model_folder
from ftmagic.records.model import TEMPLATE_ENDINGS

Column = Annotated[Text | None, Key("experiment", "a column's name", "")]
OneOrSeveral = Annotated[
    Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None,
    Key("experiment", "a column's name, or a list of them", ""),
]

_ROLES = (
    *("prompt", "completion", "system", "text", "messages"),
    *("chosen", "rejected", "input", "history", "tools", "reasoning", "image"),
    *(extra.role for method in METHODS.values() for extra in method.rows.extras),
)
_FIELDS: dict[str, Any] = dict.fromkeys(_ROLES, (Column, None))

TABLE_PREFIX = "table:"
BY_COLUMN = "<by column>"

# A dot and letters at the end make a file's name; a Hub id may end in a version, such as `v1.5`.
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_ENDING = re.compile(r"\.[A-Za-z]{2,7}$")


class Section(BaseModel):
    """A mapping within a recipe, or the recipe itself."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())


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
        Text | None, Key("experiment", "a name", "The configuration of a Hub data set.")
    ] = None
    split: Annotated[
        Text | None,
        Key(
            "experiment",
            "a name",
            "The split of a Hub data set or a `DatasetDict`. The default is `train`.",
        ),
    ] = None
    sheet: Annotated[
        Text | None,
        Key(
            "experiment", "a name", "The sheet to read, if several sheets of a workbook hold rows."
        ),
    ] = None
    encoding: Annotated[
        Encoding | None,
        Key(
            "experiment",
            "an encoding such as `cp1252`",
            "The encoding of a text file, in case it is detected wrongly.",
        ),
    ] = None
    limit: Annotated[
        Count | None,
        Key(
            "experiment", "a whole number above 0", "Only this many rows are read, from the start."
        ),
    ] = None
    sample: Annotated[
        Count | None,
        Key(
            "experiment",
            "a whole number above 0",
            "A random sample of this many rows is taken, which `seed` fixes.",
        ),
    ] = None
    weight: Annotated[
        Annotated[Positive, Field(le=100)] | None,
        Key(
            "experiment",
            "a number above 0, up to 100",
            "How many times an epoch takes each row of this source.",
        ),
    ] = None
    documents: Annotated[
        bool | None,
        Key(
            "experiment",
            "`true` or `false`",
            "Whether a whole text file is one row. By default that holds for Markdown files and "
            "for the files in a folder.",
        ),
    ] = None
    columns: Annotated[
        Columns | None,
        Key(
            "experiment",
            "a map from roles to columns",
            "The role of each column, for this source alone.",
        ),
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


def _as_size(value: object) -> object:
    return as_held_out(value) if isinstance(value, str) else value


class ByColumn(Section):
    """An evaluation set that a column of `data` decides."""

    group: Annotated[
        Text | None,
        Key(
            "experiment",
            "a column's name",
            "Rows with the same value in this column are never split between training and "
            "evaluation.",
        ),
    ] = None
    latest: Annotated[
        Text | None,
        Key(
            "experiment",
            "a column's name",
            "The rows with the latest dates in this column are held out.",
        ),
    ] = None
    size: Annotated[
        Literal["auto"]
        | Annotated[int, Field(strict=True, gt=0)]
        | Annotated[float, Field(gt=0, lt=1)],
        BeforeValidator(_as_size),
        Key(
            "experiment",
            "`auto`, a share between 0 and 1, or a number of rows",
            "The size of the evaluation set.",
        ),
    ] = "auto"

    @model_validator(mode="after")
    def _names_one_column(self) -> Self:
        if (self.group is None) == (self.latest is None):
            raise ValueError("must name one column, as `{group: COLUMN}` or `{latest: COLUMN}`.")
        return self


def is_by_column(value: object) -> bool:
    is_a_map = type(value) is dict and "source" not in value
    return isinstance(value, ByColumn) or (is_a_map and bool({*value} & {*ByColumn.model_fields}))  # type: ignore[misc]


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
    if is_by_column(value):
        return BY_COLUMN
    if isinstance(value, int):
        return "<count>"
    return "<share>" if isinstance(value, float) else "<sources>"


Sources = Annotated[tuple[Source, ...], Field(min_length=1), BeforeValidator(as_sources)]
EvalData = Annotated[
    Annotated[str, Tag("<word>")]
    # Ahead of the share, or pydantic 2.8 writes a count as a float.
    | Annotated[int, Field(strict=True, gt=0), Tag("<count>")]
    | Annotated[float, Field(gt=0, lt=1), Tag("<share>")]
    | Annotated[Sources, Tag("<sources>")]
    | Annotated[ByColumn, Tag(BY_COLUMN)],
    Discriminator(_held_out_kind),
    BeforeValidator(as_held_out),
]


def source_kind(name: str) -> Literal["table", "hub", "files"]:
    if name.startswith(TABLE_PREFIX):
        return "table"
    hub_id = _HUB_ID.fullmatch(name)
    is_on_hub = hub_id and not _FILE_ENDING.search(name) and not os.path.exists(hub_id[1])
    return "hub" if is_on_hub else "files"


def matching_paths(name: str) -> list[str]:
    """A name that exists is taken as it stands, brackets and all. Any other is a pattern."""
    path = os.path.expanduser(name)
    if "\0" in path:
        return []
    return [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))


def why_absent(name: str) -> tuple[str, str]:
    """The cause and the cure, for a name that matches no file."""
    shown = shortened(name, 200)
    if name.startswith("dbfs:"):
        return f"`{shown}` is a Spark address.", "Write `/Volumes/...` or `/dbfs/...` instead."
    if "://" in name:
        return "A source cannot be a URL.", "Download the file, or read it into a `$variable`."
    folder, file_name = os.path.split(os.path.abspath(os.path.expanduser(name)))
    can_list = os.path.isdir(folder) and os.access(folder, os.R_OK)
    fix = did_you_mean(file_name, os.listdir(folder) if can_list else [])
    if not fix and name.isidentifier():
        fix = f"For a notebook variable, write `${name}`; for a Hub data set, `owner/{name}`."
    if not fix and not os.path.isabs(name):
        fix = f"Relative paths start from `{os.getcwd()}`."
    cause = f"No file matches `{shown}`." if "*" in name else f"There is no file `{shown}`."
    return cause, fix or "Check the path."


def missing_paths(values: Mapping[str, object], quoted_variables: Collection[str]) -> list[Finding]:
    mistakes = []
    model, system = values.get("model"), values.get("system")
    is_path = isinstance(model, str) and model.startswith((".", "/", "~"))
    if is_path and not model_folder(str(model)) and not str(model).lower().endswith(".gguf"):
        fix = "Give the folder that holds `config.json`, or a Hub id such as `owner/name`."
        mistakes.append(mistake("model", f"There is no folder `{model}`.", fix))
    if isinstance(output := values.get("output"), str) and os.path.expanduser(output)[:1] == "~":
        mistakes.append(mistake("output", f"`{output}` is in no user's home.", "Write `~/FOLDER`."))
    if isinstance(system, str) and os.path.isfile(system):
        fix = (
            "Write its text here, or in a notebook read it first, "
            f"`prompt = open({system!r}).read()`, and write `system: $prompt`."
        )
        mistakes.append(mistake("system", "`system` is the prompt itself, not a file's name.", fix))
    if isinstance(template := values.get("chat_template"), str):
        mistakes += (mistake("chat_template", *each) for each in _why_no_template(template))
    for key, name in _named_sources(values):
        if name in quoted_variables:
            fix = "Remove the quotes to use the variable."
            mistakes.append(mistake(key, f"In quotes, `{name}` is a file's name.", fix))
        elif source_kind(name) == "files" and not matching_paths(name):
            cause, fix = why_absent(name)
            if key.startswith("corrections"):
                fix += (
                    " If no row is reviewed yet, remove the key until `review` has made the file."
                )
            mistakes.append(mistake(key, cause, fix))
    return mistakes


def _why_no_template(name: str) -> Iterator[tuple[str, str]]:
    if name.lower().endswith(TEMPLATE_ENDINGS):
        if not os.path.isfile(os.path.expanduser(name)):
            yield why_absent(name)
    elif not (
        name.strip().lower() in ("auto", "chatml")
        or model_folder(name)
        or source_kind(name) == "hub"
        or "{" in name  # a template's text, of which the schema speaks
    ):
        yield (
            f"`{shortened(name)}` is no template's name, and no model's folder.",
            "Write `chatml`, a `.jinja` file, or a model that has the template, as `owner/name`.",
        )


def _named_sources(values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    held_out = as_held_out(values.get("eval_data"))
    is_word = isinstance(held_out, str) and held_out in ("auto", "none")
    named = {key: values.get(key) for key in ("data", "corrections")}
    for key, value in (named | {"eval_data": None if is_word else held_out}).items():
        for index, options in enumerate(as_sources(value)):
            name = options.get("source") if isinstance(options, dict) else None
            if isinstance(name, str) and name:
                yield f"{key}.{index}.source", name
