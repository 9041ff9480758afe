"""The simplest alternatives to a tuned model, fitted on the rows that it was trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise_distances_argmin

from ftmagic.messages import counted
from ftmagic.records.ladder import ENGLISH_EMBEDDER, MULTILINGUAL_EMBEDDER
from ftmagic.serving import features
from ftmagic.serving.familiarity import thumbnail
from ftmagic.serving.features import Matrix
from ftmagic.serving.predictor import Example, Prediction, Predictor
from ftmagic.serving.task import Task
from ftmagic.tasks.heads import HeadFitter
from ftmagic.tasks.language import languages_of

_THUMBNAIL = (24, 24)
_CHUNK_ROWS = 5000

FeaturesOf = Callable[[Sequence[Example]], Matrix]


@dataclass
class Baseline(Predictor):
    """Features of the prompt, and a linear head for the task's kind."""

    task: Task
    training: Sequence[Example]
    hub_endpoint: str | None = None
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

    def features(self) -> tuple[Matrix, FeaturesOf]:
        """Those of the training rows, and what makes those of others."""
        texts, known = features.Tfidf.fitted(self.training, ())
        if not any(each.images for each in self.training):
            return known, lambda examples: texts.of(examples)[0]
        mean = (pixels := _pixels(self.training)).mean(0)
        scale = np.linalg.norm(pixels - mean, axis=1).mean() or 1

        def with_pixels(of_texts: Matrix, own: Matrix) -> Matrix:
            return sparse.hstack([of_texts, (own - mean) / scale], "csr")

        return with_pixels(known, pixels), lambda examples: with_pixels(
            texts.of(examples)[0], _pixels(examples)
        )

    def head(self, known: Matrix) -> Callable[[Matrix], list[Prediction]]:
        head = HeadFitter(self.task, known, self.training).fit()
        return lambda asked: head.predictions(self.task, head.logits(asked))

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        known, features_of = self.features()
        head = self.head(known)
        chunks = (examples[n : n + _CHUNK_ROWS] for n in range(0, len(examples), _CHUNK_ROWS))
        return [each for chunk in chunks for each in head(features_of(chunk))]


class Tfidf(Baseline):
    features_name = "TF-IDF"


class NearestAnswer(Baseline):
    @property
    def title(self) -> str:
        return "the nearest training row's answer"

    def head(self, known: Matrix) -> Callable[[Matrix], list[Prediction]]:
        def nearest(asked: Matrix) -> list[Prediction]:
            found = pairwise_distances_argmin(asked, known, metric="cosine")
            return [Prediction(self.training[index].reference or "") for index in found]

        return nearest


class Similarity(Baseline):
    features_name = "string similarity"

    def features(self) -> tuple[Matrix, FeaturesOf]:
        fitted, known = features.Similarity.fitted(self.training, self.task.joined_columns)
        return known, lambda examples: fitted.of(examples)[0]


@dataclass
class Embeddings(Baseline):
    """A small frozen embedder. It raises `FtmagicError` where that cannot be fetched."""

    features_name = "frozen MiniLM"
    embedder: str = field(init=False)

    def __post_init__(self) -> None:
        is_english = languages_of(self.training)[0]
        self.embedder = ENGLISH_EMBEDDER if is_english else MULTILINGUAL_EMBEDDER

    @property
    def description(self) -> str:
        return f"{super().description}, embedded by `{self.embedder}`"

    def features(self) -> tuple[Matrix, FeaturesOf]:
        from ftmagic.models.encoders import fetch_embedder  # which imports torch

        encoder = fetch_embedder(self.embedder, self.hub_endpoint)
        return encoder.of(self.training)[0], lambda examples: encoder.of(examples)[0]


BASELINES: dict[str, type[Baseline]] = {
    "tfidf": Tfidf,
    "nearest": NearestAnswer,
    "similarity": Similarity,
    "embeddings": Embeddings,
}


def _pixels(examples: Sequence[Example]) -> Any:
    return np.stack([thumbnail(each, _THUMBNAIL) for each in examples])
