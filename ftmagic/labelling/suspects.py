"""Ranking rows by how likely their answer is wrong, with models that did not see them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors

from ftmagic.messages import FtmagicError
from ftmagic.serving.features import Matrix, Tfidf
from ftmagic.serving.predictor import Example, Prediction
from ftmagic.serving.prompts import text_of
from ftmagic.serving.schemas import parsed
from ftmagic.serving.task import TagStyle, Task, items_of, number_in, tags_in
from ftmagic.tasks.baselines import BASELINES
from ftmagic.tasks.heads import HeadFitter, name_examples

_CHANCES_KEPT = 9


@dataclass(frozen=True)
class Suspect:
    example: Example
    suggestion: str = ""
    doubt: float = 0
    """From 0 to 1."""
    chances: Mapping[str, float] = field(default_factory=dict)
    """The likeliest labels or tags, the likeliest first."""


def ranked_suspects(
    task: Task, examples: Sequence[Example], hub_endpoint: str | None
) -> list[Suspect]:
    """`examples` have different prompts, and their answers as the task writes them."""
    if len({each.group or each.key[:200] for each in examples}) < 2:
        return [Suspect(each, each.reference or "") for each in examples]
    if task.kind in ("label", "tags", "number"):
        judge = {"label": _of_a_label, "tags": _of_tags, "number": _of_a_number}[task.kind]
        found = judge(task, examples, _unseen(task, examples, hub_endpoint))
    elif task.fields:
        found = _of_records(task, examples, hub_endpoint)
    else:
        found = _of_texts(examples)
    return sorted(found, key=lambda each: -each.doubt)


def _unseen(task: Task, examples: Sequence[Example], hub_endpoint: str | None) -> list[Prediction]:
    has_images = any(each.images for each in examples)
    fitted = [*examples, *([] if has_images else name_examples(task))]
    return HeadFitter(task, _features(task, fitted, hub_endpoint), fitted).out_of_fold()


def _features(task: Task, examples: Sequence[Example], hub_endpoint: str | None) -> Matrix:
    """The rows' embeddings, or their TF-IDF where there are images or no embedder is at hand."""
    if not any(each.images for each in examples):
        try:
            known = BASELINES["embeddings"](task, examples, hub_endpoint).features()[0]
        except FtmagicError:
            pass
        else:
            if len(task.joined_columns) != 2:
                return known
            alike = BASELINES["similarity"](task, examples).features()[0]
            return np.hstack([known, alike])
    return BASELINES["tfidf"](task, examples).features()[0]


def likeliest(chances: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(chances.items(), key=lambda each: -each[1])[:_CHANCES_KEPT])


def _of_a_label(task: Task, examples: Sequence[Example], unseen: list[Prediction]) -> list[Suspect]:
    """A row is doubted by how unlikely its own label is, which finds more than the margin does."""
    found = []
    for example, guess in zip(examples, unseen, strict=True):
        chances = guess.probabilities or {}
        doubt = 1 - chances.get(example.reference or "", 0)
        found.append(Suspect(example, guess.text or "", doubt, likeliest(chances)))
    return found


def _tag_doubts(task: Task, example: Example, guess: Prediction) -> dict[str, float]:
    """For each tag, the probability that the row has it wrongly, or wrongly lacks it."""
    given = tags_in(example.reference or "", task.tag_style.separator)
    return {tag: abs((tag in given) - n) for tag, n in (guess.probabilities or {}).items()}


def _of_tags(task: Task, examples: Sequence[Example], unseen: list[Prediction]) -> list[Suspect]:
    return [
        Suspect(
            example,
            guess.text or "",
            max(_tag_doubts(task, example, guess).values(), default=0),
            likeliest(guess.probabilities or {}),
        )
        for example, guess in zip(examples, unseen, strict=True)
    ]


def _of_a_number(
    task: Task, examples: Sequence[Example], unseen: list[Prediction]
) -> list[Suspect]:
    """The doubt is one half where a row is off by three times the mean error."""
    given = np.array([number_in(each.reference or "") or 0 for each in examples])
    guessed = np.array([number_in(each.text or "") or 0 for each in unseen])
    errors = np.abs(given - guessed)
    doubts = errors / (errors + (3 * errors.mean() or 1))

    def written(number: float) -> str:
        nearest = min(task.label_counts, key=lambda it: abs(float(it) - number), default=None)
        return nearest or (f"{number:.3g}" if abs(number) < 1000 else f"{number:.0f}")

    return list(map(Suspect, examples, map(written, guessed), doubts.tolist()))


def _of_records(task: Task, examples: Sequence[Example], hub_endpoint: str | None) -> list[Suspect]:
    """A record is judged as tags: its choices, and which of its other fields are filled. A copied
    value that is not in the text is wrong for certain."""
    style = TagStyle(quote='"')
    records: list[Any] = [parsed(each.reference or "") for each in examples]
    records = [each if isinstance(each, dict) else {} for each in records]
    tags = [_as_tags(task, each) for each in records]
    known = dict.fromkeys(sorted({tag for each in tags for tag in each}), 1)
    tagging = replace(task, kind="tags", label_counts=known, tag_style=style, tags_a_row=(0, 0))
    tagged = [
        replace(it, reference=style.write(own)) for it, own in zip(examples, tags, strict=True)
    ]
    unseen = HeadFitter(tagging, _features(tagging, tagged, hub_endpoint), tagged).out_of_fold()
    found = []
    for example, as_tags, record, guess in zip(examples, tagged, records, unseen, strict=True):
        doubts, suggested = _tag_doubts(tagging, as_tags, guess), dict(record)
        for tag in sorted((tag for tag in doubts if doubts[tag] > 0.5), key=doubts.__getitem__):
            key, *value = json.loads(tag)
            if value and (guess.probabilities or {})[tag] > 0.5:
                suggested[key] = value[0]
            elif tag in _as_tags(task, suggested):
                suggested[key] = None
        strays = _not_in_the_text(task, example, record)
        text = json.dumps(suggested | dict.fromkeys(strays), ensure_ascii=False)
        found.append(Suspect(example, text, 1 if strays else max(doubts.values(), default=0)))
    return found


def _as_tags(task: Task, record: Mapping[str, Any]) -> list[str]:
    return [
        json.dumps([key, record[key]] if field.kind == "choice" and not field.is_list else [key])
        for key, field in task.fields.items()
        if items_of(record.get(key))
    ]


def _not_in_the_text(task: Task, example: Example, record: Mapping[str, Any]) -> list[str]:
    text = text_of(example).casefold()
    return [
        key
        for key, field in task.fields.items()
        if field.kind == "copied"
        and any(str(each).casefold() not in text for each in items_of(record.get(key)))
    ]


def _of_texts(examples: Sequence[Example]) -> list[Suspect]:
    """A row is doubted where the nearest other prompt is much like its own, and that answer not."""
    prompts = Tfidf.fitted(examples, ())[1]
    answers = Tfidf.fitted([Example(each.reference or "") for each in examples], ())[1]
    distances, nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(prompts).kneighbors()
    lengths = np.asarray(answers.multiply(answers).sum(1)).ravel() ** 0.5
    products = np.asarray(answers.multiply(answers[nearest[:, 0]]).sum(1)).ravel()
    alike = products / np.maximum(lengths * lengths[nearest[:, 0]], 1e-9)
    doubts = np.clip((1 - distances[:, 0]) * (1 - alike), 0, 1)
    others = [examples[number].reference or "" for number in nearest[:, 0]]
    return list(map(Suspect, examples, others, doubts.tolist()))
