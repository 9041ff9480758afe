"""The simplest alternatives to a tuned model, fitted on the rows that it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin
from sklearn.pipeline import make_union

from ftmagic.messages import counted
from ftmagic.serving.predictor import Example, Prediction, Predictor

_MOST_FEATURES, _LONGEST_TEXT = 50_000, 4000
_THUMBNAIL = (24, 24)


@dataclass
class Baseline(Predictor):
    training: Sequence[Example]
    title: ClassVar[str]

    @property
    def description(self) -> str:
        rows = counted(len(self.training), "training row")
        if any(each.images for each in self.training):
            rows += " and their images' pixels"
        return f"{self.title}, from {rows}"


class TfidfClassifier(Baseline):
    title = "TF-IDF with logistic regression"

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        labels = [each.reference or "" for each in self.training]
        if len(set(labels)) == 1:
            return [Prediction(labels[0], 1.0)] * len(examples)
        known, asked = _features(self.training, examples)
        # These weights are `C=20`, a name that scikit-learn 1.10 deprecates.
        model = LogisticRegression(max_iter=1000).fit(known, labels, [20] * len(labels))
        return [
            Prediction(str(model.classes_[row.argmax()]), float(row.max()))
            for row in model.predict_proba(asked)
        ]


class NearestAnswer(Baseline):
    title = "the nearest training row's answer"

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        known, asked = _features(self.training, examples)
        nearest = pairwise_distances_argmin(asked, known, metric="cosine")
        return [Prediction(self.training[index].reference or "") for index in nearest]


BASELINES: dict[str, type[Baseline]] = {"tfidf": TfidfClassifier, "nearest": NearestAnswer}


def _features(training: Sequence[Example], examples: Sequence[Example]) -> tuple[Any, Any]:
    """TF-IDF of words, and of characters, which also serve for scripts without spaces."""
    alike = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
    vectors = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **alike),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **alike),
    )
    known, asked = ([_text(each) for each in part] for part in (training, examples))
    of_texts = vectors.fit_transform(known), vectors.transform(asked)
    if not any(each.images for each in training):
        return of_texts
    pixels = [np.stack(list(map(_pixels, part))) for part in (training, examples)]
    mean = pixels[0].mean(0)
    scale = np.linalg.norm(pixels[0] - mean, axis=1).mean() or 1
    both = zip(of_texts, pixels, strict=True)
    known, asked = (sparse.hstack([texts, (own - mean) / scale], "csr") for texts, own in both)
    return known, asked


def _pixels(example: Example) -> Any:
    """A thumbnail of the example's first image, as one vector."""
    image = example.images[0].open() if example.images else Image.new("RGB", _THUMBNAIL)
    return np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX), np.float32).ravel()


def _text(example: Example) -> str:
    turns = [] if isinstance(example.prompt, str) else example.prompt
    said = "\n".join(turn["content"] for turn in turns if turn["role"] != "system")
    return (said or example.shown)[-_LONGEST_TEXT:].strip() or "?"
