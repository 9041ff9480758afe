"""What an encoder's steps minimize: the error of a row's answer, or of each of its fields."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ftmagic.engine.encoder_training import Linear, Objective
from ftmagic.serving.classifier import Classifier, Head
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.extractor import Extractor, Layout, Read, options_of, token_logits
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.schemas import parsed
from ftmagic.serving.spans import Source, Span
from ftmagic.serving.task import Task, items_of
from ftmagic.tasks.fields import find_values, nearest_choice
from ftmagic.tasks.heads import targets_of

_SWAPPED = 0.5


class OneAnswer(Objective):
    """A label, tags or a number, from the pooled states."""

    def __init__(self, model: Classifier, examples: Sequence[Example]) -> None:
        assert isinstance(model.features, Encoder)
        self._task, self._encoder = model.task, model.features
        self._rows, targets = self._encoder.tokens(examples), targets_of(model.task, examples)
        self.lengths = [sum(len(each.ids) for each in row) for row in self._rows]
        weights = np.array([model.task.label_weights.get(it.reference or "", 1) for it in examples])
        self._targets = torch.as_tensor(targets)
        self._weights = torch.as_tensor(weights / weights.mean(), dtype=torch.float32)
        self._unit = float(targets.std()) or 1.0 if model.task.kind == "number" else 1.0
        self.head_rate *= self._unit

    def loss(self, rows: list[int], head: Linear, seed: int) -> torch.Tensor:
        pooled = self._encoder.pooled([each for row in rows for each in self._rows[row]])
        losses = self._losses(head(self._encoder.of_pooled(pooled)), self._targets[rows])
        return (losses * self._weights[rows].to(losses.device)).sum()

    def evaluate(
        self, model: Classifier, rows: Sequence[Example]
    ) -> tuple[float, list[Prediction]]:
        logits = model.head.logits(model.features.of(rows)[0])
        losses = self._losses(*map(torch.as_tensor, (logits, targets_of(self._task, rows))))
        return float(losses.mean()), model.head.predictions(self._task, logits)

    def _losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """A number's loss is in units of the answers' spread."""
        kind, targets = self._task.kind, targets.to(logits.device)
        if kind == "label":
            known = torch.where(targets < 0, -100, targets)  # a label that training lacks
            return functional.cross_entropy(logits, known, reduction="none")
        if kind == "tags":
            each = functional.binary_cross_entropy_with_logits
            return each(logits, targets.to(logits.dtype), reduction="none").sum(1)
        errors = (logits[:, 0] - targets.to(logits.dtype)) / self._unit
        return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")


class Marked(NamedTuple):
    """A row's text with the spans of its values, and its record."""

    source: Source
    spans: list[tuple[str, Span]]
    record: dict[str, Any]


class EachField(Objective):
    """The tag of each token, and each choice."""

    def __init__(self, model: Extractor, examples: Sequence[Example]) -> None:
        self._model, self._rows = model, [self._marked(model, each) for each in examples]
        reads = (model.reader.read(each.source) for each in self._rows)
        self.lengths = [sum(len(each.ids) for each in read.windows) for read in reads]
        self._values: dict[str, list[str]] = defaultdict(list)
        for row in self._rows:
            for name, (start, end) in row.spans:
                self._values[name].append(row.source.text[start:end])

    def loss(self, rows: list[int], head: Linear, seed: int) -> torch.Tensor:
        marked = [self._swapped(self._rows[row], random.Random(f"{seed} {row}")) for row in rows]
        reads = [self._model.reader.read(each.source) for each in marked]
        most = 2 * sum(self.lengths[row] for row in rows)
        logits = token_logits(self._model.features, head, reads, most)
        return torch.stack([*map(self._loss, marked, reads, logits)]).sum()

    def evaluate(
        self, model: Classifier, rows: Sequence[Example]
    ) -> tuple[float, list[Prediction]]:
        assert isinstance(model, Extractor)
        marked = [self._marked(model, each) for each in rows]
        logits = model.logits(reads := [model.reader.read(each.source) for each in marked])
        losses = map(self._loss, marked, reads, map(torch.as_tensor, logits))
        return float(torch.stack([*losses]).mean()), list(map(model.record, reads, logits))

    @staticmethod
    def _marked(model: Extractor, example: Example) -> Marked:
        source, record = Source.of(example, model.task), parsed(example.reference or "")
        record = record if isinstance(record, dict) else {}
        tagged = {name: record.get(name) for name, it in model.task.fields.items() if it.is_in_text}
        found = find_values(source, tagged, tagged)
        return Marked(source, [(each.name, span) for each in found for span in each.spans], record)

    def _swapped(self, row: Marked, draw: random.Random) -> Marked:
        """The row with some values replaced by other rows', so that the context is learnt too.

        A choice may follow from a value, so such a row teaches none.
        """
        ordered = sorted(row.spans, key=lambda each: each[1])
        shares_words = any(a[1].overlaps(b[1]) for a, b in pairwise(ordered))
        if shares_words or draw.random() >= _SWAPPED:
            return row
        old, text, place, spans, shifts = row.source.text, "", 0, [], [(0, 0)]
        for name, (start, end) in ordered:
            text += old[place:start]
            value, place = draw.choice(self._values[name]), end
            spans.append((name, Span(len(text), len(text) + len(value))))
            shifts.append((end, len(text := text + value) - end))
        cells = {
            name: Span(*(at + next(by for it, by in shifts[::-1] if it <= at) for at in cell))
            for name, cell in row.source.cells.items()
        }
        source = Source(text + old[place:], cells)
        joins_words = not all(source.is_whole(span) for _, span in spans)
        return row if joins_words else Marked(source, spans, {})

    def _loss(self, row: Marked, read: Read, logits: torch.Tensor) -> torch.Tensor:
        task, layout, total = self._model.task, self._model.layout, logits.sum() * 0
        if not len(logits):
            return total
        starts, ends = np.array(read.spans).T
        for names, columns in layout.layers:
            tags = np.zeros(len(logits), np.int64)
            for name, span in row.spans[::-1]:
                tokens = np.flatnonzero((starts < span.end) & (ends > span.start))
                if name in names and len(tokens):
                    tags[tokens], tags[tokens[0]] = 2 * names.index(name) + np.array([2, 1])
            due = torch.as_tensor(tags).to(logits.device)
            total = total + functional.cross_entropy(logits[:, columns], due, reduction="sum")
        for name, columns in layout.choices.items() if row.record else ():
            field, options = task.fields[name], options_of(task, name)
            texts = map(json.dumps, items_of(row.record.get(name)))
            chosen = [nearest_choice(each, field.choices) or "" for each in texts]
            own = logits[:, columns].mean(0)
            due = own.new_tensor([each in chosen if each else not chosen for each in options])
            if field.is_list:
                each = functional.binary_cross_entropy_with_logits
                total = total + each(own, due, reduction="sum")
            else:
                total = total - (own.log_softmax(0) * due).sum()
        return total


def objective_of(model: Classifier, examples: Sequence[Example]) -> Objective:
    return (
        EachField(model, examples) if isinstance(model, Extractor) else OneAnswer(model, examples)
    )


def untrained_head(task: Task, encoder: Encoder, seed: int) -> Head:
    """An extractor's, which starts by giving most tokens to no field."""
    layout = Layout(task)
    weights = np.random.RandomState(seed).randn(encoder.body.config.hidden_size, layout.width) / 100
    bias = np.zeros(layout.width)
    for names, columns in layout.layers:
        bias[columns.start] = np.log(8 * len(names))
    return Head(weights.astype(np.float32), bias)
