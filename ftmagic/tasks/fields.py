"""What each field of the training records is, and where their values stand in the text."""

import difflib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import fmean
from typing import Any, Literal, NamedTuple

from ftmagic.serving.predictor import Example
from ftmagic.serving.schemas import parsed
from ftmagic.serving.spans import Source, Span
from ftmagic.serving.task import Field, FieldKind, Task, items_of, number_in

_MOST_CHOICES, _LONGEST_CHOICE, _LONGEST_SEARCHED, _FEWEST_IN_A_CODE = 200, 80, 5000, 4
_LEAST_EXACT, _LEAST_FOUND, _LIKENESS = 0.75, 0.9, 0.8
# The share of values that were seen once is the chance that a new row has a new one.
_MOST_SEEN_ONCE, _NOTABLE = 0.05, 0.05
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}

Match = Literal["whole", "part", "near"]


class Found(NamedTuple):
    name: str
    spans: list[Span]
    """Each occurrence that no other value has a better claim to."""
    match: Match


def find_values(source: Source, record: Mapping[str, Any], loosely: Collection[str]) -> list[Found]:
    """Each value that stands in the text, or for the fields `loosely` nearly does.

    The longest goes first, so that `York` is not sought in `New York` where it also stands alone.
    """
    values = [(name, it) for name in record for it in items_of(record[name]) if _is_sought(it)]
    claims, taken = [], list[Span]()
    for name, value in sorted(values, key=lambda each: -len(str(each[1]))):
        if found := _occurrences(source, value, name in loosely):
            free = [span for span in found[0] if not any(map(span.overlaps, taken))]
            taken.append((free or found[0])[0])
            claims.append((name, taken[-1], free, found[1]))
    return [
        Found(name, [first, *(it for it in free if not any(map(it.overlaps, taken)))], match)
        for name, first, free, match in claims
    ]


def _is_sought(value: object) -> bool:
    return type(value) in (int, float) or (isinstance(value, str) and bool(value.strip()))


def _occurrences(source: Source, value: Any, loosely: bool) -> tuple[list[Span], Match] | None:
    if not isinstance(value, str):
        numbers = re.finditer(r"(?:(?<!\w)-)?(?<![\d.])\d+(?:\.\d+)?", source.text)
        spans = [Span(*each.span()) for each in numbers if float(each[0]) == value]
        return (spans, "whole") if spans else None
    exact = source.occurrences(value)
    if whole := list(filter(source.is_whole, exact)):
        return whole, "whole"
    if cased := list(filter(source.is_whole, source.occurrences(value.strip(), re.IGNORECASE))):
        return cased, "near"
    if exact and len(value) > 1:
        return exact, "part"
    if not loosely or len(source.text) > _LONGEST_SEARCHED or len(value) > _LONGEST_CHOICE:
        return None
    words, count = [*re.finditer(r"\w+", source.text)], max(len(re.findall(r"\w+", value)), 1)
    places = (Span(a.start(), b.end()) for a, b in zip(words, words[count - 1 :], strict=False))
    windows = {source.text[start:end].casefold(): Span(start, end) for start, end in places}
    close = difflib.get_close_matches(value.casefold(), windows, 1, _LIKENESS)
    return ([windows[close[0]]], "near") if close else None


@dataclass
class _Tally:
    items: int = 0
    types: set[str] = field(default_factory=set)
    shapes: set[bool] = field(default_factory=set)
    """Whether its filled values are lists."""
    empties: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    """As JSON, until they are too many for choices."""
    places: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    matches: Counter[Match] = field(default_factory=Counter)
    has_repeats: bool = False
    spelt: set[str] = field(default_factory=set)
    """What its texts spell: `integer`, `number` or `string`."""
    lengths: set[int] = field(default_factory=set)

    def add(self, value: Any) -> None:
        if not (items := items_of(value)):
            self.empties[json.dumps(value)] += 1
            return
        self.shapes.add(isinstance(value, list))
        self.items += len(items)
        texts = list(map(json.dumps, items))
        self.has_repeats |= len(set(texts)) < len(texts)
        for place, (item, text) in enumerate(zip(items, texts, strict=True)):
            self.types.add(_TYPES.get(type(item), "other"))
            if text in self.values or len(self.values) <= 2 * _MOST_CHOICES:
                self.values[text] += 1
                if len(items) > 1 and len(self.places[text]) < 1000:
                    self.places[text].append(place / (len(items) - 1))
            if isinstance(item, str):
                is_number = number_in(item) is not None and not re.match(r"0\d|[+\s]", item)
                whole = "integer" if re.fullmatch(r"-?\d+", item) else "number"
                self.spelt.add(whole if is_number else "string")
                self.lengths.add(len(item))

    @property
    def may_be_copied(self) -> bool:
        """Whether a search for typos is still worth its time."""
        return self.items < 50 or 2 * self.matches.total() > self.items

    def decided(self, asked: FieldKind | None) -> Field:
        types, exact = self.types, self.matches["whole"] + self.matches["part"]
        # A CSV's numbers are text. Digits that all have one length are a code.
        is_code = len(self.lengths) == 1 and min(self.lengths) >= _FEWEST_IN_A_CODE
        is_quoted = types == {"string"} and "string" not in self.spelt
        is_quoted &= asked == "number" or not (asked or (is_code and "number" not in self.spelt))
        types = self.spelt if is_quoted else types
        kind = "number" if types == {"integer", "number"} else min(types, default="string")
        if (len(types) > 1 and kind != "number") or kind == "other" or len(self.shapes) > 1:
            return Field("free")
        choices, is_closed = self._choices()
        is_found = exact >= _LEAST_EXACT * self.items > 0
        is_found &= self.matches.total() >= _LEAST_FOUND * self.items
        is_found &= not is_closed or 2 * self.matches["whole"] > self.items
        usual = "copied" if is_found else "choice" if is_closed else "free"
        chosen: Any = asked or ("number" if kind in ("integer", "number") else usual)
        if chosen == "free":
            return Field("free", kind, is_list=any(self.shapes))  # type: ignore[arg-type]
        is_in_text = chosen == "copied" or (chosen == "number" and is_found)
        return Field(
            kind=chosen,
            type=kind,  # type: ignore[arg-type]
            is_list=any(self.shapes),
            is_quoted=is_quoted,
            empties=tuple(text for text, _ in self.empties.most_common()),
            choices=choices if chosen == "choice" or (is_closed and not is_in_text) else (),
            is_in_text=is_in_text,
            splits_words=is_in_text and self.matches["part"] > _NOTABLE * self.items,
            has_repeats=self.has_repeats,
        )

    def _choices(self) -> tuple[tuple[str, ...], bool]:
        """The values in the order that lists have them, and whether a new one is unlikely.

        A rare spelling of a common value is no choice of its own.
        """
        counts: Counter[str] = Counter()
        for text, times in self.values.most_common():
            common = [it for it in counts if counts[it] >= 5 * times] if times <= 2 else []
            counts[nearest_choice(text, common) or text] += times
        once = sum(times == 1 for times in counts.values())
        is_closed = once <= _MOST_SEEN_ONCE * self.items and len(counts) <= _MOST_CHOICES
        is_closed &= self.values.total() == self.items
        is_closed &= all(len(str(json.loads(each))) <= _LONGEST_CHOICE for each in counts)
        return tuple(sorted(counts, key=lambda it: fmean(self.places.get(it) or [0.5]))), is_closed


def nearest_choice(text: str, choices: Sequence[str]) -> str | None:
    """The choice that this JSON text is, or differs from only by case or a typo."""
    if text in choices or not text.startswith('"'):
        return text if text in choices else None
    folded = {str(json.loads(each)).strip().casefold(): each for each in choices}
    value = json.loads(text).strip().casefold()
    alike = [each for each in folded if re.findall(r"\d+", each) == re.findall(r"\d+", value)]
    close = difflib.get_close_matches(value, alike, 1, _LIKENESS)
    return folded[close[0]] if close else None


class FieldTally:
    """The training records, gathered in one pass that holds few of their values."""

    def __init__(self, task: Task) -> None:
        self._task, self._overlaps = task, Counter[frozenset[str]]()
        self._fields: dict[str, _Tally] = defaultdict(_Tally)

    def add(self, example: Example, record: Mapping[str, Any]) -> None:
        if len(self._fields.keys() | record.keys()) > 100:  # a map, whose keys are data
            return
        sought = {name: it for name, it in record.items() if self._fields[name].may_be_copied}
        for name, value in record.items():
            self._fields[name].add(value)
        found = find_values(Source.of(example, self._task), sought, sought)
        for each in found:
            self._fields[each.name].matches[each.match] += 1
        pairs = (it for it in combinations(found, 2) if it[0].spans[0].overlaps(it[1].spans[0]))
        self._overlaps.update({frozenset((first.name, second.name)) for first, second in pairs})

    def fields(self, names: Sequence[str], asked: Mapping[str, FieldKind]) -> dict[str, Field]:
        """Fields whose values often share their words are tagged in different layers."""
        fields: dict[str, Field] = {}
        for name in names:
            own = self._fields[name].decided(asked.get(name))
            taken = {
                each.layer
                for other, each in fields.items()
                if each.is_in_text
                and self._overlaps[frozenset((name, other))]
                > _NOTABLE * min(self._fields[it].items for it in (name, other)) + 1
            }
            fields[name] = replace(own, layer=min({*range(len(names))} - taken) * own.is_in_text)
        return fields


def continued(field: Field, earlier: Field | None) -> Field:
    """The field of a stage that continues another, which may write what either was taught."""
    if not earlier:
        return field
    if field.kind == "choice" and not field.choices:  # it was always empty in this stage
        field = replace(earlier, empties=field.empties)
    shapes = ((it.kind, it.type, it.is_list, it.is_quoted) for it in (field, earlier))
    if len(set(shapes)) > 1:
        return Field("free")
    return replace(
        field,
        choices=tuple(dict.fromkeys(earlier.choices + field.choices)),
        empties=tuple(dict.fromkeys(field.empties + earlier.empties)),
        splits_words=field.splits_words or earlier.splits_words,
    )


def strays(task: Task, examples: Sequence[Example]) -> Iterator[str]:
    """The training values that the model cannot give, since they are no span or no choice."""
    for example in examples:
        record, source = parsed(example.reference or ""), Source.of(example, task)
        if not isinstance(record, dict):
            continue
        for name, own in task.fields.items():
            for value in items_of(record.get(name)):
                if not _can_be_given(own, value, source):
                    yield f"{example.id}: `{name}` is `{value}`"


def _can_be_given(field: Field, value: object, source: Source) -> bool:
    if field.kind == "copied":
        return any(
            field.splits_words or source.is_whole(it) for it in source.occurrences(str(value))
        )
    return field.kind != "choice" or json.dumps(value) in field.choices
