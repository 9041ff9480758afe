"""The kinds of value that recipe keys take, read as people write them, such as code and sweeps."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
)

from ftmagic.messages import code, did_you_mean
from ftmagic.records.ladder import AUTO, LINEAR_MODELS, ModelName
from ftmagic.records.scores import METRIC_SCALES

ON_WORDS = ("on", "true", "yes")
OFF_WORDS = ("off", "false", "no")

_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?)")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "h": 3600}
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]

CODE_KEYS = ("rewards", "metrics", "callbacks")
_PLACE = re.compile(r"(.+\.py|[\w.]+):[^\W\d]\w*|\$\w+")

MOST_CANDIDATES = 24
# All candidates share one loaded base and one tokenized data set.
_KEYS = ("learning_rate", "epochs", "max_steps", "batch_size")
_SECTIONS = ("lora", "trainer")


@dataclass(frozen=True)
class Key:
    """What the schema says of a key beyond its type."""

    kind: Literal["experiment", "execution"]
    """An experiment key changes what is learnt, and so identifies a run."""
    expects: str
    help: str
    choices: tuple[str, ...] = ()


def spelling(**synonyms: tuple[str, ...]) -> BeforeValidator:
    """Take a word in any case, and its synonyms. Python's True and False are words too."""
    meaning = {word: name for name, words in synonyms.items() for word in words}

    def respell(value: object) -> object:
        if not isinstance(value, str | bool):
            return value
        word = str(value).strip().lower()
        return meaning.get(word, word)

    return BeforeValidator(respell)


def _whole_number(value: object) -> object:
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, str) and "e" in value.lower():
        try:
            return float(value)
        except ValueError:
            return value
    return value


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _one_or_many(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value


def without_credentials(address: str, cure: str) -> str:
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be an address that starts with `https://` or `http://`.")
    if parts.username or parts.query:
        raise ValueError(
            f"must hold no credentials, because a recipe is stored with its run. {cure}"
        )
    return address.rstrip("/")


def _public_address(address: str) -> str:
    return without_credentials(address, "Put the token in the `HF_TOKEN` environment variable.")


def seconds_in(duration: str) -> float | None:
    found = _DURATION.fullmatch(duration)
    return float(found[1]) * _SECONDS[found[2][0]] if found else None


def bytes_in(text: str) -> int | None:
    """GiB counts in 1024s, and GB in 1000s."""
    if not (found := _SIZE.fullmatch(text.strip())):
        return None
    return int(
        float(found[1]) * (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2].lower()))
    )


def _size_or_auto(text: str) -> str:
    if text.strip().lower() == "auto":
        return "auto"
    if not bytes_in(text):
        raise ValueError("must be `auto`, or a size with its unit, such as `14GiB` or `800MB`.")
    return text


def _duration(text: str) -> str:
    if not seconds_in(text):
        raise ValueError("must be a time such as `30s`, `5min` or `1h`, or a number of steps.")
    return text


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("must be one that Python knows, such as `utf-8` or `cp1252`.") from None
    return name


Index = Annotated[int, BeforeValidator(_whole_number), Field(ge=0, lt=2**32)]
Count = Annotated[int, BeforeValidator(_whole_number), Field(ge=1, lt=2**32)]
Place = Annotated[Text, BeforeValidator(_path_as_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
Address = Annotated[str, AfterValidator(_public_address)]
SizeOrAuto = Annotated[str, AfterValidator(_size_or_auto)]
Duration = Annotated[str, AfterValidator(_duration)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]


def _budget(value: object) -> str:
    if (text := str(value).strip().lower()) != "auto" and not seconds_in(text):
        raise ValueError("must be `auto`, or a time with its unit, such as `10min` or `1h`.")
    return text


def _model_name(value: object) -> str:
    if not isinstance(text := _path_as_text(value), str) or not ModelName.of(text).base.strip():
        raise ValueError("must be `auto`, a Hub id, a folder, a `$run`, or a list of models.")
    word = text.strip().lower().replace("tf-idf", "tfidf")
    return word if word in (AUTO, *LINEAR_MODELS) else text


def _models(value: object) -> str | tuple[str, ...]:
    if not isinstance(value, list | tuple):
        return _model_name(value)
    names = tuple(dict.fromkeys(map(_model_name, value)))
    if not 0 < len(names) <= MOST_CANDIDATES or (AUTO in names and len(names) > 1):
        raise ValueError(f"must list from 1 to {MOST_CANDIDATES} models, and `auto` is none.")
    return names[0] if len(names) == 1 else names


Budget = Annotated[str, PlainValidator(_budget)]
Models = Annotated[
    str | tuple[str, ...],
    PlainValidator(_models),
    PlainSerializer(lambda named: named if isinstance(named, str) else list(named)),
]


@dataclass
class Reward:
    label: str
    """`$variable`, `FILE.py:NAME`, `MODULE:NAME` or a metric's name. A run stores this alone."""
    function: Any = None
    """The function or the callback itself."""

    @property
    def name(self) -> str:
        return self.label.rpartition(":")[2].removeprefix("$")


def rewards_among(variables: Mapping[str, object]) -> list[str]:
    functions = ((n, each) for n, each in variables.items() if inspect.isfunction(each))
    return [n for n, each in functions if "completions" in inspect.signature(each).parameters]


def names_a_function(label: str) -> bool:
    return bool(_PLACE.fullmatch(label))


def as_function(value: object) -> Reward:
    if isinstance(value, Reward):
        return value
    if isinstance(value, str) and names_a_function(value):
        return Reward(value)
    if callable(value) and not isinstance(value, type):
        name = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
        return Reward(f"${name if name.isidentifier() else 'reward'}", value)
    if isinstance(value, str) and value.isidentifier():
        raise ValueError(f"must be a function. For the notebook's, write `${value}`.")
    raise ValueError("must be a `$function`, or where one is, as `rewards.py:name`.")


def _as_metric(value: object) -> Reward:
    if not isinstance(value, str) or names_a_function(value):
        return as_function(value)
    if (name := value.strip().lower()) not in METRIC_SCALES:
        known = f"Write a `$function`, or {code(METRIC_SCALES, 'or')}."
        raise ValueError(f"has no metric `{value}`. {did_you_mean(name, METRIC_SCALES) or known}")
    return Reward(name)


def _as_callback(value: object) -> Reward:
    if isinstance(value, str | Reward):
        return as_function(value)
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
        Annotated[Reward, PlainValidator(as_function), PlainSerializer(lambda each: each.label)],
        ...,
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
                raise ValueError(f"must give `{path}` a list of values, {_list_around(values)}.")
            lists[path] = list(values)
    if (count := prod(map(len, lists.values()))) > MOST_CANDIDATES:
        raise ValueError(f"makes {count:,} candidates, and takes at most {MOST_CANDIDATES}.")
    return lists or None


def _list_around(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"such as `[{value:g}, {2 * value or 1:g}]`"
    return f"such as `[{value}, ...]`" if isinstance(value, str) else "in square brackets"


Sweep = Annotated[Literal["auto"] | dict[str, list[JsonValue]] | None, BeforeValidator(_as_sweep)]


def combinations(lists: Mapping[str, list[JsonValue]]) -> list[dict[str, JsonValue]]:
    every = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
    return [each for index, each in enumerate(every) if each not in every[:index]]
