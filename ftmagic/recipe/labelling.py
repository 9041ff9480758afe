"""The recipe's values that say where answers come from: `labels`, `teacher` and `corrections`."""

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from ftmagic.recipe.sources import Section, Source, as_sources
from ftmagic.recipe.values import (
    Count,
    Key,
    Reward,
    Text,
    as_function,
    names_a_function,
    spelling,
    without_credentials,
)

DATABRICKS_PREFIX = "databricks:"
AUTO_CALLS = 20_000


def label_as_text(label: object) -> object:
    label = label.item() if hasattr(label, "item") else label  # one of numpy's, as from a column
    return json.dumps(label) if isinstance(label, int | float) else label


def _as_labels(value: Any) -> object:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Mapping | list | tuple):
        raise ValueError("must be `auto`, a list, or a map from each label to its description.")
    pairs = value.items() if isinstance(value, Mapping) else ((each, "") for each in value)
    described: dict[str, str] = {}
    for label, description in pairs:
        if not (isinstance(name := label_as_text(label), str) and name.strip()):
            raise ValueError("must hold labels that are texts or numbers, and none that is empty.")
        if not isinstance(description, str | None):
            raise ValueError(f"must describe `{name}` by a text.")
        described[name.strip()] = (description or "").strip()
    if len(described) < 2:
        raise ValueError("must hold at least two labels.")
    return described if any(described.values()) else tuple(described)


Labels = Annotated[
    Literal["auto"] | tuple[str, ...] | dict[str, str],
    PlainValidator(_as_labels),
    PlainSerializer(lambda labels: list(labels) if isinstance(labels, tuple) else labels),
]


def _as_model(value: object) -> Reward:
    if isinstance(value, os.PathLike):  # as a run is
        return Reward(os.fspath(value))
    if isinstance(value, str) and value.strip():
        return Reward(value.strip())
    if isinstance(value, Reward) or callable(value):
        return as_function(value)
    raise ValueError("must be a model's name, a `$run` or a `$function`.")


def _endpoint(address: str) -> str:
    cure = "Put the key in an environment variable, and name that in `api_key_env`."
    return without_credentials(address, cure).removesuffix("/chat/completions")


def _variable_name(name: str) -> str:
    """The message never repeats the value, which may be the key itself."""
    if not (name.isascii() and name.isidentifier() and name.isupper()):
        raise ValueError("must be the name of an environment variable in capitals, not the key.")
    return name


class Teacher(Section):
    model: Annotated[
        Reward,
        PlainValidator(_as_model),
        PlainSerializer(lambda named: named.label),
        Key(
            "experiment",
            "a model's name at `endpoint`, or what `teacher` takes",
            "The model that answers.",
        ),
    ]
    endpoint: Annotated[
        Annotated[str, AfterValidator(_endpoint)] | None,
        Key(
            "experiment",
            "an address such as `https://api.openai.com/v1`",
            "An OpenAI-compatible server, to which the rows are sent.",
        ),
    ] = None
    api_key_env: Annotated[
        Annotated[Text, AfterValidator(_variable_name)] | None,
        Key(
            "experiment",
            "an environment variable's name",
            "The environment variable that holds the endpoint's API key.",
        ),
    ] = None
    max_calls: Annotated[
        Literal["auto"] | Count,
        spelling(),
        Key(
            "experiment",
            "`auto` or a whole number above 0",
            f"The most calls for this table, repeats included. `auto` is {AUTO_CALLS:,}.",
        ),
    ] = "auto"

    @property
    def call_limit(self) -> int:
        return AUTO_CALLS if self.max_calls == "auto" else self.max_calls

    @property
    def kind(self) -> Literal["endpoint", "databricks", "function", "local"]:
        if self.endpoint:
            return "endpoint"
        if self.model.label.startswith(DATABRICKS_PREFIX):
            return "databricks"
        return "function" if names_a_function(self.model.label) else "local"

    @model_validator(mode="after")
    def _holds_together(self) -> Self:
        if self.api_key_env and not self.endpoint:
            raise ValueError("has `api_key_env`, and no `endpoint` for that key.")
        if self.endpoint and self.model.function:
            raise ValueError("has an `endpoint`, so its `model` must be a name there.")
        if self.model.label.startswith(("http://", "https://")):
            raise ValueError("must name the model too: `{model: NAME, endpoint: URL}`.")
        if self.model.label == DATABRICKS_PREFIX:
            raise ValueError("must name the serving endpoint: `databricks:ENDPOINT`.")
        return self


def _as_teacher(value: object) -> object:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return None
    return value if isinstance(value, Teacher | Mapping) else {"model": value}


def _as_corrections(value: object) -> list[object]:
    return [] if value is None else as_sources(value)


MaybeTeacher = Annotated[Teacher | None, BeforeValidator(_as_teacher)]
Corrections = Annotated[tuple[Source, ...], BeforeValidator(_as_corrections)]
