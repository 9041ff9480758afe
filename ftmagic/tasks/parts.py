"""An answer's parts, which are its label, its tags or its filled fields, and the scores of each."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import tags_in

EMPTY_VALUES = ("null", '""', "[]", "{}")


def fields_of(value: JsonValue, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], str]:
    """Each value that is no object, by its path, and spelt so that equal values are equal."""
    if not isinstance(value, dict) or not value:
        return {path: json.dumps(_with_plain_numbers(value), sort_keys=True)}
    return {
        inner: leaf
        for key, each in value.items()
        for inner, leaf in fields_of(each, (*path, key)).items()
    }


def _with_plain_numbers(value: JsonValue) -> JsonValue:
    if isinstance(value, list):
        return list(map(_with_plain_numbers, value))
    if isinstance(value, dict):
        return {key: _with_plain_numbers(each) for key, each in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def filled_fields(text: str) -> dict[str, str]:
    fields = {} if (value := parsed(text)) is None else fields_of(value)
    return {".".join(path): each for path, each in fields.items() if each not in EMPTY_VALUES}


def parts_of(text: str, kind: str, separator: str) -> Mapping[str, str]:
    """Each part's value by its name. A label or a tag has nothing but its name."""
    if kind == "json":
        return filled_fields(text)
    return dict.fromkeys(tags_in(text, separator) if kind == "tags" else filter(None, [text]), "")


@dataclass(frozen=True)
class PartScore:
    hits: int
    given: int
    due: int

    @property
    def precision(self) -> float:
        return self.hits / (self.given or 1)

    @property
    def recall(self) -> float:
        return self.hits / (self.due or 1)

    @property
    def f1(self) -> float:
        return 2 * self.hits / (self.given + self.due or 1)


def scores_by_part(
    pairs: Iterable[tuple[str, str]], kind: str, separator: str
) -> dict[str, PartScore]:
    """`pairs` are answers with their references."""
    hits, given, due = Counter[str](), Counter[str](), Counter[str]()
    for pair, times in Counter(pairs).items():
        ours, theirs = (parts_of(text, kind, separator) for text in pair)
        hits.update({name: times for name, _ in ours.items() & theirs.items()})
        given.update(dict.fromkeys(ours, times))
        due.update(dict.fromkeys(theirs, times))
    return {name: PartScore(hits[name], given[name], due[name]) for name in sorted(due | given)}
