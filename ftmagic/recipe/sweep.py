"""`sweep`: which keys may vary, and their combinations."""

from collections.abc import Mapping
from itertools import product
from math import prod
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, JsonValue

from ftmagic.messages import code
from ftmagic.recipe.values import OFF_WORDS, ON_WORDS

MOST_CANDIDATES = 24
# All candidates share one loaded base and one tokenized data set.
_KEYS = ("learning_rate", "epochs", "max_steps", "batch_size")
_SECTIONS = ("lora", "trainer")


def _as_sweep(value: object) -> object:
    if isinstance(value, str | bool):
        word = str(value).strip().lower()
        if word not in (*OFF_WORDS, "none", *ON_WORDS, "auto"):
            raise ValueError("must be `auto`, or a map such as `{learning_rate: [2e-4, 1e-3]}`.")
        return None if word in (*OFF_WORDS, "none") else "auto"
    if not isinstance(value, Mapping):
        return value
    lists: dict[str, list[Any]] = {}
    for key, given in value.items():
        inner = {f"{key}.{k}": v for k, v in given.items()} if isinstance(given, Mapping) else {}
        for path, values in (inner if inner and key in _SECTIONS else {str(key): given}).items():
            section, _, name = path.partition(".")
            if path not in _KEYS and not (section in _SECTIONS and name):
                raise ValueError(
                    f"cannot vary `{path}`, since its candidates share one base and one data set. "
                    f"It varies {code(_KEYS)}, and what stands under {code(_SECTIONS)}."
                )
            values = values.tolist() if hasattr(values, "tolist") else values
            if not isinstance(values, list | tuple) or not values:
                raise ValueError(f"must give `{path}` a list of values, such as `[8, 32]`.")
            lists[path] = list(values)
    if (count := prod(map(len, lists.values()))) > MOST_CANDIDATES:
        raise ValueError(f"makes {count:,} candidates, and takes at most {MOST_CANDIDATES}.")
    return lists or None


Sweep = Annotated[Literal["auto"] | dict[str, list[JsonValue]] | None, BeforeValidator(_as_sweep)]


def combinations(lists: Mapping[str, list[JsonValue]]) -> list[dict[str, JsonValue]]:
    every = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    return [each for index, each in enumerate(every) if each not in every[:index]]
