"""The kinds of value that recipe keys take, read as people write them."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

ON_WORDS = ("on", "true", "yes")
OFF_WORDS = ("off", "false", "no")

_DURATION = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(s|secs?|seconds?|m|mins?|minutes?|h|hours?)")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt])(i?)b?", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "h": 3600}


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


def _public_address(address: str) -> str:
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be an address that starts with `https://` or `http://`.")
    if parts.username or parts.query:
        raise ValueError(
            "must hold no credentials, because a recipe is stored with its run. "
            "Put the token in the `HF_TOKEN` environment variable."
        )
    return address.rstrip("/")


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
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, Field(min_length=1)]
Place = Annotated[Text, BeforeValidator(_path_as_text)]
Names = Annotated[tuple[Text, ...], BeforeValidator(_one_or_many)]
Address = Annotated[str, AfterValidator(_public_address)]
SizeOrAuto = Annotated[str, AfterValidator(_size_or_auto)]
Duration = Annotated[str, AfterValidator(_duration)]
Encoding = Annotated[str, AfterValidator(_text_encoding)]
