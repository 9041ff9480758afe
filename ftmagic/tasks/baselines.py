"""The simplest alternatives to a tuned model, fitted on the rows that it was trained on."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from scipy import sparse
from scipy.special import expit
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import pairwise_distances_argmin
from sklearn.pipeline import make_union
from sklearn.preprocessing import StandardScaler

from ftmagic.messages import counted
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.prompts import split_prompt
from ftmagic.serving.task import Task, number_in, tags_in

_MOST_FEATURES, _LONGEST_TEXT, _MOST_COLUMNS = 50_000, 4000, 4
_THUMBNAIL = (24, 24)
_CHUNK_ROWS = 5000
# L-BFGS keeps some 30 copies of the weights of all labels, in 64 bits.
_MOST_JOINT_WEIGHTS = 2_500_000
# A row's weight is scikit-learn's `C`, a name that its version 1.10 deprecates.
_C = 20

Features = Callable[[Sequence[Example]], Any]
Head = Callable[[Any], list[Prediction]]


@dataclass
class Baseline(Predictor):
    """Features of the prompt, and a linear head for the task's kind."""

    task: Task
    training: Sequence[Example]
    features_name: ClassVar[str]

    @property
    def title(self) -> str:
        head = "ridge regression" if self.task.kind == "number" else "logistic regression"
        return f"{self.features_name} with {head}"

    @property
    def description(self) -> str:
        rows = counted(len(self.training), "training row")
        if any(each.images for each in self.training):
            rows += " and their images' pixels"
        return f"{self.title}, from {rows}"

    def features(self) -> tuple[Any, Features]:
        """Those of the training rows, and what makes those of others."""
        return _tfidf(self.training)

    def head(self, known: Any) -> Head:
        answers = [each.reference or "" for each in self.training]
        fit = {"number": _regressor, "tags": _tagger}.get(self.task.kind, _classifier)
        return fit(self.task, known, answers)

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        known, features = self.features()
        head = self.head(known)
        chunks = (examples[n : n + _CHUNK_ROWS] for n in range(0, len(examples), _CHUNK_ROWS))
        return [each for chunk in chunks for each in head(features(chunk))]


class Tfidf(Baseline):
    features_name = "TF-IDF"


class NearestAnswer(Baseline):
    @property
    def title(self) -> str:
        return "the nearest training row's answer"

    def head(self, known: Any) -> Head:
        def nearest(asked: Any) -> list[Prediction]:
            found = pairwise_distances_argmin(asked, known, metric="cosine")
            return [Prediction(self.training[index].reference or "") for index in found]

        return nearest


class Similarity(Baseline):
    """For a prompt of several columns, such as two names that may be of one product."""

    features_name = "string similarity"

    def features(self) -> tuple[Any, Features]:
        cells = [text for column in self._columns(self.training) for text in column]
        vectors = [each.fit(cells) for each in _vectorizers()]

        def measured(examples: Sequence[Example]) -> Any:
            pairs = combinations(self._columns(examples), 2)
            return np.stack([each for pair in pairs for each in _likeness(pair, vectors)], axis=1)

        scaler = StandardScaler().fit(known := measured(self.training))
        return scaler.transform(known), lambda examples: scaler.transform(measured(examples))

    def _columns(self, examples: Sequence[Example]) -> list[list[str]]:
        names = list(self.task.columns.choices[0]["prompt"])
        rows = [split_prompt(each.shown, names) or {} for each in examples]
        return [
            [str(row.get(name) or "?")[:_LONGEST_TEXT] for row in rows]
            for name in names[:_MOST_COLUMNS]
        ]


BASELINES = {"tfidf": Tfidf, "nearest": NearestAnswer, "similarity": Similarity}


def baselines_for(task: Task) -> list[type[Baseline]]:
    return [BASELINES[name] for name in task.baselines]


def _classifier(task: Task, known: Any, answers: list[str]) -> Head:
    labels, classes = np.unique(answers, return_inverse=True)
    weights = np.array([_C * task.label_weights.get(each, 1) for each in answers])
    if 1 < len(labels) <= _MOST_JOINT_WEIGHTS / known.shape[1]:
        chances = LogisticRegression(max_iter=1000).fit(known, classes, weights).predict_proba
    else:
        chances = _one_by_one(known, (classes == each for each in range(len(labels))), weights)
    return lambda asked: [
        Prediction(str(labels[row.argmax()]), float(row.max() / row.sum()))
        for row in chances(asked)
    ]


def _tagger(task: Task, known: Any, answers: list[str]) -> Head:
    due = [set(tags_in(each, task.tag_style.separator)) for each in answers]
    tags, (fewest, most) = list(task.label_counts), task.tags_a_row
    targets = (np.array([tag in each for each in due]) for tag in tags)
    chances = _one_by_one(known, targets, np.full(len(due), _C))

    def written(row: Any) -> str:
        count = np.clip((row > 0.5).sum(), min(fewest, 1), most)
        return task.tag_style.write(tags[index] for index in np.argsort(-row)[:count])

    return lambda asked: [Prediction(written(row)) for row in chances(asked)]


def _regressor(task: Task, known: Any, answers: list[str]) -> Head:
    model = Ridge().fit(known, values := [number_in(each) or 0 for each in answers])
    bounds = min(values), max(values)
    return lambda asked: [Prediction(f"{n:.6g}") for n in model.predict(asked).clip(*bounds)]


def _one_by_one(known: Any, targets: Iterator[Any], weights: Any) -> Callable[[Any], Any]:
    """A logistic regression for each label against the rest, of which only the weights stay."""
    slopes, offsets = [], []
    for target in targets:
        slope, offset = np.zeros(known.shape[1], np.float32), 10.0 if target.all() else -10.0
        if target.any() and not target.all():
            model = SGDClassifier(loss="log_loss", alpha=1 / weights.sum(), random_state=0)
            model.set_params(max_iter=10, tol=None).fit(
                known, target, sample_weight=weights / weights.mean()
            )
            slope[:], offset = model.coef_[0], model.intercept_[0]
        slopes.append(slope)
        offsets.append(offset)
    matrix = np.stack(slopes, axis=1)
    return lambda asked: expit(asked @ matrix + np.array(offsets)).clip(1e-30)


def _vectorizers() -> list[Any]:
    """TF-IDF of words, and of characters, which also serve for scripts without spaces."""
    alike = {"sublinear_tf": True, "max_features": _MOST_FEATURES, "dtype": np.float32}
    return [
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **alike),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **alike),
    ]


def _tfidf(training: Sequence[Example]) -> tuple[Any, Features]:
    vectors = make_union(*_vectorizers())
    known = vectors.fit_transform(list(map(_text, training)))

    def of_texts(examples: Sequence[Example]) -> Any:
        return vectors.transform(list(map(_text, examples)))

    if not any(each.images for each in training):
        return known, of_texts
    mean = (pixels := np.stack(list(map(_pixels, training)))).mean(0)
    scale = np.linalg.norm(pixels - mean, axis=1).mean() or 1

    def with_pixels(texts: Any, own: Any) -> Any:
        return sparse.hstack([texts, (own - mean) / scale], "csr")

    return with_pixels(known, pixels), lambda examples: with_pixels(
        of_texts(examples), np.stack(list(map(_pixels, examples)))
    )


def _likeness(pair: Sequence[list[str]], vectors: list[Any]) -> Iterator[Any]:
    """Cosines, and the words and the codes with digits that two columns share or lack."""
    for each in vectors:
        yield np.asarray(each.transform(pair[0]).multiply(each.transform(pair[1])).sum(1)).ravel()
    for pattern in (r"\w+", r"\w*\d\w*"):
        first, second = (
            [set(re.findall(pattern, re.sub(r"[-/]", "", text.casefold()))) for text in column]
            for column in pair
        )
        shared = np.array([len(a & b) for a, b in zip(first, second, strict=True)])
        for own in (first, second):
            yield shared / np.maximum(list(map(len, own)), 1)
        yield np.array([len(a ^ b) for a, b in zip(first, second, strict=True)])


def _pixels(example: Example) -> Any:
    """A thumbnail of the example's first image, as one vector."""
    image = example.images[0].open() if example.images else Image.new("RGB", _THUMBNAIL)
    return np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX), np.float32).ravel()


def _text(example: Example) -> str:
    turns = [] if isinstance(example.prompt, str) else example.prompt
    said = "\n".join(turn["content"] for turn in turns if turn["role"] != "system")
    return (said or example.shown)[-_LONGEST_TEXT:].strip() or "?"
