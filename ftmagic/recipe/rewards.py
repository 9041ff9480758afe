"""How a recipe names its reward functions."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

_PLACE = re.compile(r"(.+\.py|[\w.]+):[^\W\d]\w*|\$\w+")


@dataclass
class Reward:
    label: str
    """`$variable`, `FILE.py:NAME` or `MODULE:NAME`. A run stores this alone."""
    function: Callable[..., object] | None = None

    @property
    def name(self) -> str:
        return self.label.rpartition(":")[2].removeprefix("$")


def rewards_among(variables: Mapping[str, object]) -> list[str]:
    functions = ((n, each) for n, each in variables.items() if inspect.isfunction(each))
    return [n for n, each in functions if "completions" in inspect.signature(each).parameters]


def _as_reward(value: object) -> Reward:
    if isinstance(value, Reward):
        return value
    if isinstance(value, str) and _PLACE.fullmatch(value):
        return Reward(value)
    if callable(value) and not isinstance(value, type):
        name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
        return Reward(f"${name if name.isidentifier() else 'reward'}", value)
    if isinstance(value, str) and value.isidentifier():
        raise ValueError(f"must be a function. For the notebook's, write `${value}`.")
    raise ValueError("must be a `$function`, or where one is, as `rewards.py:name`.")


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Rewards = Annotated[
    tuple[
        Annotated[Reward, PlainValidator(_as_reward), PlainSerializer(lambda each: each.label)], ...
    ],
    BeforeValidator(_as_list),
]
