"""How a recipe names the user's code: rewards, metrics and callbacks."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from ftmagic.messages import code, did_you_mean
from ftmagic.recipe.values import OFF_WORDS
from ftmagic.records.scores import METRIC_SCALES

CODE_KEYS = ("rewards", "metrics", "callbacks")
_PLACE = re.compile(r"(.+\.py|[\w.]+):[^\W\d]\w*|\$\w+")


@dataclass
class Reward:
    label: str
    """`$variable`, `FILE.py:NAME`, `MODULE:NAME` or a metric's name. A run stores this alone."""
    function: Any = None
    """Or the callback."""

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


def _as_metric(value: object) -> Reward:
    if not isinstance(value, str) or _PLACE.fullmatch(value):
        return _as_reward(value)
    if (name := value.strip().lower()) not in METRIC_SCALES:
        known = f"Write a `$function`, or {code(METRIC_SCALES, 'or')}."
        raise ValueError(f"has no metric `{value}`. {did_you_mean(name, METRIC_SCALES) or known}")
    return Reward(name)


def _as_callback(value: object) -> Reward:
    if isinstance(value, str | Reward):
        return _as_reward(value)
    if not hasattr(value, "on_step_end"):
        raise ValueError("must be a `TrainerCallback`, or a class of them.")
    return Reward(f"${(value if isinstance(value, type) else type(value)).__name__}", value)


def _as_metrics(value: object) -> object:
    word = str(value).strip().lower() if isinstance(value, str | bool) else ""
    if word in ("auto", "none", *OFF_WORDS):
        return "auto" if word == "auto" else "none"
    listed = value if isinstance(value, list | tuple) else [value]
    return tuple(map(_as_metric, listed)) or "none"


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Rewards = Annotated[
    tuple[
        Annotated[Reward, PlainValidator(_as_reward), PlainSerializer(lambda each: each.label)], ...
    ],
    BeforeValidator(_as_list),
]
Callbacks = Annotated[
    tuple[
        Annotated[Reward, PlainValidator(_as_callback), PlainSerializer(lambda it: it.label)], ...
    ],
    BeforeValidator(_as_list),
]
Metrics = Annotated[
    Literal["auto", "none"] | tuple[Reward, ...],
    PlainValidator(_as_metrics),
    PlainSerializer(lambda all: all if isinstance(all, str) else [each.label for each in all]),
]
