"""A decoder's records: the grammar that holds them to their row's text, and reading them."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import llguidance

from ftmagic.serving.predictor import Prediction
from ftmagic.serving.schemas import WHITESPACE, with_style
from ftmagic.serving.spans import Source, Span, words_of
from ftmagic.serving.task import NUMBER, Field, Task, items_of

_BEFORE_A_VALUE = re.compile(r'[\s{,]*"(?:[^"\\]|\\.)*"\s*:\s*')


class RecordGrammar:
    """Keys in their trained order, choices that are known, and copied values that are spans."""

    def __init__(self, task: Task) -> None:
        assert task.schema
        self._style, rules, names = task.json_style, [], list(task.fields)
        comma, colon = map(json.dumps, self._style.separators or ",:")
        self._gap = gap = "" if self._style.separators else f" /{WHITESPACE}/? "
        self._comma, colon = f"{gap}{comma}{gap}", f"{gap}{colon}{gap}"
        for n, name in enumerate(names):
            member = f"{json.dumps(self._written(name))} {colon} value_{n} rest_{n + 1}"
            # A key may be left out, and the first that is there has no comma before it.
            first, rest = (
                "" if name in task.schema["required"] else f" | {rule}_{n + 1}"
                for rule in ("first", "rest")
            )
            rules += [f"first_{n}: {member}{first}", f"rest_{n}: {self._comma} {member}{rest}"]
            rules.append(f"value_{n}: {self._value(task.fields[name], task, name)}")
        rules += [f'{rule}_{len(names)}: {gap}"}}"' for rule in ("first", "rest")]
        self._rules = "\n".join([f'start: " "? "{{" {gap} first_0', *rules])
        self._splits = {it.splits_words for it in task.fields.values() if it.kind == "copied"}

    def of(self, source: Source) -> str:
        rules = [self._rules]
        for splits_words in self._splits:
            name, cells = _terminal(splits_words), []
            for n, (start, end) in enumerate(source.cells.values()):
                text = source.text[start:end]
                parts = [
                    self._written(it)[1:-1] for it in (text if splits_words else words_of(text))
                ]
                rules.append(f"{name}_{n}: %regex {json.dumps({'substring_chunks': parts})}")
                cells.append(f"{name}_{n}")
            rules.append(rf'{name}: "\"" (({" | ".join(cells)}) & /[^ ](.*[^ ])?/) "\""')
        return str(llguidance.LLMatcher.grammar_from_lark("\n".join(rules)))

    def _value(self, field: Field, task: Task, name: str) -> str:
        assert task.schema
        if field.kind == "free" or (field.kind == "number" and not field.is_quoted):
            return f"%json {with_style(task.schema['properties'][name], self._style)}"
        if field.kind == "copied":
            items = [_terminal(field.splits_words)]
        elif field.kind == "number":
            items = [f'/"{"-?[0-9]{1,15}" if field.type == "integer" else NUMBER}"/']
        else:
            items = [json.dumps(self._written(json.loads(each))) for each in field.choices]
        if field.is_list and items:
            item, gap = f"({' | '.join(items)})", self._gap
            items = [f'"[" {gap} {item} ({self._comma} {item})* {gap} "]"']
        return " | ".join([*items, *map(json.dumps, field.empties)])

    def _written(self, value: object) -> str:
        return json.dumps(value, ensure_ascii=self._style.escapes_unicode)


def _terminal(splits_words: bool) -> str:
    return "CHARACTERS" if splits_words else "WORDS"


def confidences(
    names: Sequence[str], tokens: Sequence[bytes], chances: Sequence[float]
) -> dict[str, float]:
    """For each key of a record, the probability of the tokens from the value before to its own."""
    text, place, ends = b"".join(tokens).decode("latin-1"), 0, []  # a character to a byte
    while found := _BEFORE_A_VALUE.match(text, place):
        ends.append(place := json.JSONDecoder(strict=False).raw_decode(text, found.end())[1])
    starts = list(zip(accumulate(map(len, tokens), initial=0), chances, strict=False))
    return {
        name: math.prod(chance for start, chance in starts if before < start <= end)
        for name, before, end in zip(names, [-1, *ends], ends, strict=False)
    }


def with_offsets(prediction: Prediction, task: Task, source: Source) -> Prediction:
    """A decoder says what it copied and not where, so that is the first place still free."""
    record, taken, offsets = json.loads(prediction.text or "{}"), list[Span](), {}
    copied = [name for name in record if task.fields[name].kind == "copied"]
    values = [(it, name, n) for name in copied for n, it in enumerate(items_of(record[name]))]
    for value, name, n in sorted(values, key=lambda each: -len(each[0])):
        found = sorted(source.occurrences(value), key=lambda it: any(map(it.overlaps, taken)))
        for span in sorted(found, key=source.is_whole, reverse=True)[:1]:
            taken.append(span)
            offsets[name, n] = source.offsets(span)
    places = {name: [offsets[key] for key in sorted(offsets) if key[0] == name] for name in copied}
    return replace(prediction, offsets=places)
