"""The text that a record's values are copied from, and the places at which a span may end."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import places_of_cells
from ftmagic.serving.task import Task

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han, and Hangul, whose particles join their word.
WITHOUT_SPACES = (
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff]"
)
_LETTER = rf"(?!{WITHOUT_SPACES})[^\W\d_]"
_WORD = re.compile(rf"{_LETTER}(?:{_LETTER}|[\u0300-\u036f])*|\d+|.", re.DOTALL)


def words_of(text: str) -> list[str]:
    """The whole text as runs of letters, runs of digits, and single other characters."""
    return _WORD.findall(text)


def is_between_words(text: str, place: int) -> bool:
    return not (0 < place < len(text) and _WORD.fullmatch(text[place - 1 : place + 1]))


class Span(NamedTuple):
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True)
class Source:
    """A prompt's text without any system turn."""

    text: str
    cells: dict[str, Span]
    """Where the row's own text stands, by its column. A prompt of one column has no name."""

    @classmethod
    def of(cls, example: Example, task: Task) -> Self:
        turns = [] if isinstance(example.prompt, str) else example.prompt
        said = [turn["content"] for turn in turns if turn["role"] != "system"]
        text = "\n".join(said) if said else example.shown
        places = places_of_cells(text, task.joined_columns) or {"": (0, len(text))}
        return cls(text, {name: Span(*place) for name, place in places.items()})

    def occurrences(self, value: str, flags: int = 0) -> list[Span]:
        pattern = re.compile(re.escape(value), flags)
        found = (
            each for cell in self.cells.values() for each in pattern.finditer(self.text, *cell)
        )
        return [Span(*each.span()) for each in found]

    def is_whole(self, span: Span) -> bool:
        """Whether the span cuts no word."""
        return all(is_between_words(self.text, place) for place in span)

    def offsets(self, span: Span) -> tuple[str, int, int]:
        """The span's column, and its start and end in that cell."""
        name, cell = next(each for each in self.cells.items() if each[1].overlaps(span))
        return name, span.start - cell.start, span.end - cell.start
