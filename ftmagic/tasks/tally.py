"""What all the training answers have in common, gathered in one pass that holds little of them."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ftmagic.serving.predictor import Example
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import Schema, TagStyle, listed_tags, number_in, tags_in
from ftmagic.tasks.fields import FieldTally
from ftmagic.tasks.schemas import schema_of, separators_of, union

MOST_LABELS = 500
_LONGEST_LABEL, _LONGEST_LIST, _CHUNK_ROWS = 80, 2000, 10_000
_LIST_STYLES = [
    TagStyle(separator, quote, escapes)
    for separator in (", ", ",")
    for quote, escapes in (('"', False), ('"', True), ("'", False), ("", False))
]
LISTS = "["
_DELIMITERS = (",", ";", "|")


@dataclass
class TagTally:
    """The answers as tags, read as `LISTS` or split at one delimiter."""

    delimiter: str
    rows: int = 0
    """The answers that can be read so."""
    counts: Counter[str] = field(default_factory=Counter)
    sizes: Counter[int] = field(default_factory=Counter)
    with_repeats: int = 0
    styles: Counter[TagStyle] = field(default_factory=Counter)
    places: dict[str, set[tuple[int, bool]]] = field(default_factory=lambda: defaultdict(set))
    """Where each tag has stood: its position, and whether it was the last."""

    def add(self, text: str, times: int) -> None:
        is_listed = self.delimiter == LISTS
        if (tags := listed_tags(text) if is_listed else tags_in(text, self.delimiter)) is None:
            return
        self.rows += times
        self.sizes[len(set(tags))] += times
        self.with_repeats += times * (len(set(tags)) < len(tags))
        for place, tag in enumerate(tags):
            self.counts[tag] += times
            self.places[tag].add((place, place == len(tags) - 1))
        for style in self._styles():
            self.styles[style] += times * (style.write(tags) == text)

    @property
    def style(self) -> TagStyle:
        return max(self._styles(), key=self.styles.__getitem__)

    def _styles(self) -> list[TagStyle]:
        if (sign := self.delimiter) == LISTS:
            return _LIST_STYLES
        return [TagStyle(each) for each in (f"{sign} ", sign, f" {sign} ")]


@dataclass
class Tally:
    rows: int = 0
    calls: int = 0
    blanks: int = 0
    json_rows: int = 0
    is_model_labelled: bool = False
    """Whether a teacher gave any of the answers."""
    labels: Counter[str] | None = field(default_factory=Counter)
    """None once the answers are too many or too long to be labels."""
    tags: dict[str, TagTally] = field(
        default_factory=lambda: {each: TagTally(each) for each in (LISTS, *_DELIMITERS)}
    )
    """The ways of reading the answers that have not yet given too many tags."""
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    no_number: str | None = None
    """The first answer that is no number, or that begins with a 0, as a code does."""
    schema: Schema = field(default_factory=dict)
    spellings: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The JSON answers that each pair of separators writes."""
    escapes_unicode: bool = False
    fields: FieldTally | None = None

    @classmethod
    def of(
        cls, examples: Iterable[Example], asked: str, fields: FieldTally | None = None
    ) -> "Tally":
        """Labels or tags that were `asked` for are counted, however many they are."""
        tally, answered = (
            cls(fields=fields),
            (each for each in examples if each.reference is not None),
        )
        while chunk := list(islice(answered, _CHUNK_ROWS)):
            tally._add(chunk, asked)
            if tally.labels and asked != "label" and not could_be_labels(tally.labels):
                tally.labels = None
        return tally

    def _add(self, examples: Sequence[Example], asked: str) -> None:
        texts = [each.reference or "" for each in examples]
        self.rows += len(texts)
        self.calls += sum(bool(each.calls) for each in examples)
        self.is_model_labelled |= any(each.is_model_labelled for each in examples)
        self.blanks += texts.count("")
        if self.labels is not None:
            self.labels.update(texts)
        values = [(text, value) for text in texts if (value := parsed(text)) is not None]
        self.json_rows += len(values)
        records = dict(values)
        for example, text in zip(examples, texts, strict=True):
            if self.fields and isinstance(record := records.get(text), dict):
                self.fields.add(example, record)
        self.schema = union(self.schema, schema_of([value for _, value in values]))
        self.spellings.update(each for pair in values for each in separators_of(*pair))
        self.escapes_unicode |= any("\\u" in text for text, _ in values)
        for text, times in Counter(texts).items():
            self._add_number(text, times, asked)
            for delimiter, tags in list(self.tags.items()):
                tags.add(text, times)
                if asked != "tags" and (
                    len(tags.counts) > MOST_LABELS or len(text) > _LONGEST_LIST
                ):
                    del self.tags[delimiter]

    def _add_number(self, text: str, times: int, asked: str) -> None:
        is_a_code = asked != "number" and re.match(r"0[0-9]|\+", text)
        if (number := number_in(text)) is not None and not is_a_code:
            self.numbers.extend([number] * times)
        elif text and self.no_number is None:
            self.no_number = text


def could_be_labels(answers: Counter[str]) -> bool:
    return len(answers) <= MOST_LABELS and max(map(len, answers), default=0) <= _LONGEST_LABEL
