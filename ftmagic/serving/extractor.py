"""An encoder that fills a record: it tags the tokens of copied values, and picks each choice."""

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit, log_softmax, softmax
from tokenizers import Tokenizer

from ftmagic.serving.classifier import NOT_FINITE, Classifier
from ftmagic.serving.encoder import Encoder, like_lengths
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.reading import Tokens, limited
from ftmagic.serving.spans import WITHOUT_SPACES, Source, Span, is_between_words
from ftmagic.serving.task import Field, Task, number_in

MOST_TOKENS = 16_384
_LONGEST_TEXT, _CHUNK_ROWS, _NEVER = 30 * MOST_TOKENS, 256, -1e9


class Layout:
    """The columns of the head. A layer of tags has one for no field, and then for each of its
    fields one for a span's first token and one for the others."""

    def __init__(self, task: Task) -> None:
        tagged = {name: it.layer for name, it in task.fields.items() if it.is_in_text}
        self.layers: list[tuple[list[str], slice]] = []
        self.choices: dict[str, slice] = {}
        self.width = 0
        for layer in sorted(set(tagged.values())):
            names = [name for name in tagged if tagged[name] == layer]
            self.layers.append((names, self._next(1 + 2 * len(names))))
        for name in task.fields:
            if name not in tagged:
                self.choices[name] = self._next(len(options_of(task, name)))

    def _next(self, count: int) -> slice:
        self.width += count
        return slice(self.width - count, self.width)


def may_be_empty(task: Task, name: str) -> bool:
    assert task.schema
    return bool(task.fields[name].empties) or name not in task.schema["required"]


def options_of(task: Task, name: str) -> list[str | None]:
    """A choice's values as JSON, with None for an empty field."""
    field = task.fields[name]
    return [*field.choices, *[None] * (may_be_empty(task, name) and not field.is_list)]


class Read(NamedTuple):
    """A row's tokens, and the windows in which the encoder reads them."""

    source: Source
    spans: list[Span]
    windows: list[Tokens]
    kept: list[slice]
    """Of each window, the tokens that are not nearer to the middle of another."""


class Reader:
    def __init__(self, tokenizer: Any, max_length: int, prompt: str) -> None:
        self._tokenizer: Tokenizer = limited(tokenizer, max_length)
        self._tokenizer.no_truncation()
        probe = self._tokenizer.encode("a")
        own = [n for n, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        opening = self._tokenizer.encode(prompt.strip(), add_special_tokens=False).ids
        self._before, self._after = probe.ids[: own[0]] + opening, probe.ids[own[-1] + 1 :]
        self._width = max(max_length - len(self._before) - len(self._after), 4)

    def read(self, source: Source) -> Read:
        ids, spans = self._tokens(source.text[:_LONGEST_TEXT])
        is_cut, count = len(ids) > MOST_TOKENS, min(len(ids), MOST_TOKENS)
        margin, done, windows, kept = self._width // 8, 0, list[Tokens](), list[slice]()
        while done < count or not windows:
            start = max(min(done - margin, count - self._width), 0)
            end = min(start + self._width, count)
            window = [*self._before, *ids[start:end], *self._after]
            windows.append(Tokens(window, [0] * len(window), is_cut))
            shift, until = len(self._before) - start, end if end == count else end - margin
            kept.append(slice(done + shift, until + shift))
            done = until
        return Read(source, spans[:count], windows, kept)

    def _tokens(self, text: str) -> tuple[list[int], list[Span]]:
        """A script without spaces gets them, since a value may end at any of its characters."""
        spaced, places = "", list[int]()
        for n, part in enumerate(re.split(f"({WITHOUT_SPACES})", text)):
            first = places[-1] + 1 if places else 0
            places += [first] * 3 if n % 2 else range(first, first + len(part))
            spaced += f" {part} " if n % 2 else part
        encoded, ids, spans = self._tokenizer.encode(spaced, add_special_tokens=False), [], []
        for token, (start, end) in zip(encoded.ids, encoded.offsets, strict=True):
            if own := (piece := spaced[start:end]).strip():
                start += piece.index(own[0])
                ids.append(token)
                spans.append(Span(places[start], places[start + len(own) - 1] + 1))
        return ids, spans


def token_logits(
    encoder: Encoder,
    head: Callable[[torch.Tensor], torch.Tensor],
    rows: Sequence[Read],
    most_tokens: int,
) -> list[torch.Tensor]:
    """For each row, the logits of each of its tokens."""
    windows = [pair for row in rows for pair in zip(row.windows, row.kept, strict=True)]
    logits: dict[int, torch.Tensor] = {}
    for batch in like_lengths([len(window.ids) for window, _ in windows], most_tokens):
        states = encoder.states([windows[n][0] for n in batch])
        for n, own in zip(batch, head(states), strict=True):
            logits[n] = own[windows[n][1]]
    in_order = (logits[n] for n in range(len(windows)))
    return [torch.cat([next(in_order) for _ in row.windows]) for row in rows]


@dataclass
class Extractor(Classifier):
    features: Encoder

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.task)

    @cached_property
    def reader(self) -> Reader:
        reading = self.features.reading
        return Reader(self.features.tokenizer, reading.max_length, reading.prompt)

    @torch.no_grad()
    def logits(self, rows: Sequence[Read]) -> list[Any]:
        def head(states: torch.Tensor) -> torch.Tensor:
            return torch.as_tensor(self.head.logits(states.cpu().numpy()))

        return [
            it.numpy() for it in token_logits(self.features, head, rows, self.features.batch_tokens)
        ]

    def _answers(self, examples: Sequence[Example]) -> list[Prediction]:
        answers: list[Prediction] = []
        for start in range(0, len(examples), _CHUNK_ROWS):
            chunk = examples[start : start + _CHUNK_ROWS]
            rows = [self.reader.read(Source.of(each, self.task)) for each in chunk]
            answers += map(self.record, rows, self.logits(rows))
        return answers

    def record(self, row: Read, logits: Any) -> Prediction:
        if not len(logits):
            return Prediction(reason="The model's tokenizer finds no token in the prompt.")
        if not np.isfinite(logits).all():
            return Prediction(reason=NOT_FINITE)
        task, values, chances, offsets = self.task, dict[str, list[Any]](), {}, {}
        for names, columns in self.layout.layers:
            for name, (spans, chance) in self._spans(row, names, logits[:, columns]).items():
                texts = (row.source.text[start:end] for start, end in spans)
                typed = (_typed(task.fields[name], each) for each in texts)
                values[name], chances[name] = [it for it in typed if it is not None], chance
                offsets[name] = list(map(row.source.offsets, spans))
        for name, columns in self.layout.choices.items():
            values[name], chances[name] = self._chosen(name, logits[:, columns].mean(0))
        record = {}
        for name, field in task.fields.items():
            if values[name]:
                record[name] = values[name] if field.is_list else values[name][0]
            elif field.empties or not may_be_empty(task, name):
                record[name] = json.loads(next(iter(field.empties), "null"))
        text = task.json_style.write(record)
        cut = f"The prompt was cut at {MOST_TOKENS:,} tokens." if row.windows[0].is_cut else None
        return Prediction(text, math.prod(chances.values()), cut, chances, offsets)

    def _chosen(self, name: str, logits: Any) -> tuple[list[Any], float]:
        options = options_of(self.task, name)
        if self.task.fields[name].is_list:
            chances = expit(logits)
            is_chosen = chances > 0.5
            if not may_be_empty(self.task, name):
                is_chosen[chances.argmax()] = True
            chosen, chance = np.flatnonzero(is_chosen), np.where(is_chosen, chances, 1 - chances)
        else:
            chosen, chance = np.array([logits.argmax()]), softmax(logits).max(keepdims=True)
        return [json.loads(it) for n in chosen if (it := options[n])], float(chance.prod())

    def _spans(
        self, row: Read, names: list[str], logits: Any
    ) -> dict[str, tuple[list[Span], float]]:
        """Each field's spans with their confidence, from the likeliest tags that are in order."""
        fields, text = [self.task.fields[name] for name in names], row.source.text
        scores, cells = log_softmax(logits, 1), row.source.cells.values()
        is_own = [any(c.start <= it.start and it.end <= c.end for c in cells) for it in row.spans]
        scores[np.logical_not(is_own), 1:] = _NEVER
        is_joined = [
            n > 0 and (not is_between_words(text, it.start) or it.overlaps(row.spans[n - 1]))
            for n, it in enumerate(row.spans)
        ]
        tags, chances, found = _likeliest(scores, is_joined, fields), np.exp(scores), {}
        for n, (name, field) in enumerate(zip(names, fields, strict=True)):
            inside = chances[:, 1 + 2 * n] + chances[:, 2 + 2 * n]
            runs = _runs(tags, 1 + 2 * n)
            if not (runs or may_be_empty(self.task, name)) and any(is_own):
                runs = [_word_at(int(inside.argmax()), is_joined)]
            spans = {Span(row.spans[it[0]].start, row.spans[it[-1]].end): it for it in runs}
            if not field.has_repeats:
                first = {text[slice(*span)]: span for span in reversed(spans)}
                spans = {span: spans[span] for span in sorted(first.values())}
            if not field.is_list and spans:
                best = max(spans, key=lambda span: inside[spans[span]].mean())
                spans = {best: spans[best]}
            # The least sure token decides, be it within a span or outside of all.
            sure = 1 - inside
            for run in runs:
                is_alike = text[row.spans[run[0]].start : row.spans[run[-1]].end] in (
                    text[start:end] for start, end in spans
                )
                sure[run] = inside[run] if is_alike else np.maximum(sure[run], 0.5)
            found[name] = list(spans), float(sure.min().clip(0, 1))
        return found


def _likeliest(scores: Any, is_joined: Sequence[bool], fields: Sequence[Field]) -> list[int]:
    """Viterbi's path. A span goes on only from its own tags, and cuts no word unless it may."""
    tags = np.arange(scores.shape[1])
    field_of, is_later = (tags + 1) // 2, (tags % 2 == 0) & (tags > 0)
    goes_on = is_later[None] & (field_of[:, None] == field_of[None])
    between = goes_on | ~is_later[None]
    is_free = np.array([True, *(each.splits_words for each in fields)])[field_of]
    within = goes_on | (between & is_free[:, None] & is_free[None])
    costs = [np.where(each, 0, _NEVER) for each in (between, within)]
    best, pointers = scores[0] + costs[0][0], []
    for own, joined in zip(scores[1:], is_joined[1:], strict=True):
        options = best[:, None] + costs[joined]
        pointers.append(options.argmax(0))
        best = options.max(0) + own
    path = [int(best.argmax())]
    for each in reversed(pointers):
        path.append(int(each[path[-1]]))
    return path[::-1]


def _runs(tags: Sequence[int], first_tag: int) -> list[list[int]]:
    """The tokens of each of a field's spans."""
    runs: list[list[int]] = []
    for token, tag in enumerate(tags):
        if tag == first_tag:
            runs.append([token])
        elif tag == first_tag + 1:
            runs[-1].append(token)
    return runs


def _word_at(token: int, is_joined: Sequence[bool]) -> list[int]:
    start, end = token, token + 1
    while is_joined[start]:
        start -= 1
    while end < len(is_joined) and is_joined[end]:
        end += 1
    return list(range(start, end))


def _typed(field: Field, text: str) -> object:
    """None where a number's span holds none."""
    if field.kind != "number":
        return text
    if (number := number_in(text)) is None or (field.type == "integer" and number % 1):
        return None
    return text if field.is_quoted else int(number) if number.is_integer() else number
