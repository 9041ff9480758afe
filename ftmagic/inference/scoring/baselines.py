"""The simplest alternatives to a tuned model, fitted on the rows that it was trained on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances_argmin
from sklearn.pipeline import make_union

from ftmagic.data.questions import Question

_MOST_FEATURES, _LONGEST_TEXT = 50_000, 4000
_THUMBNAIL = (24, 24)


def classify(training: Sequence[Question], questions: Sequence[Question]) -> list[str]:
    labels = [each.reference or "" for each in training]
    if len(set(labels)) == 1:
        return labels[:1] * len(questions)
    known, asked = _features(training, questions)
    # These weights are `C=20`, a name that scikit-learn 1.10 deprecates.
    fitted = LogisticRegression(max_iter=1000).fit(known, labels, sample_weight=[20] * len(labels))
    return list(map(str, fitted.predict(asked)))


def nearest_answers(training: Sequence[Question], questions: Sequence[Question]) -> list[str]:
    known, asked = _features(training, questions)
    nearest = pairwise_distances_argmin(asked, known, metric="cosine")
    return [training[index].reference or "" for index in nearest]


def _features(training: Sequence[Question], questions: Sequence[Question]) -> tuple[Any, Any]:
    """Of words, and of characters, which also serve for scripts without spaces."""
    alike = {"sublinear_tf": True, "max_features": _MOST_FEATURES}
    vectors = make_union(
        TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **alike),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **alike),
    )
    known, asked = ([_text(each) for each in part] for part in (training, questions))
    of_texts = vectors.fit_transform(known), vectors.transform(asked)
    if not any(each.pictures for each in training):
        return of_texts
    pixels = [np.stack(list(map(_pixels, part))) for part in (training, questions)]
    mean = pixels[0].mean(0)
    scale = np.linalg.norm(pixels[0] - mean, axis=1).mean() or 1
    both = zip(of_texts, pixels, strict=True)
    known, asked = (sparse.hstack([texts, (own - mean) / scale], "csr") for texts, own in both)
    return known, asked


def _pixels(question: Question) -> Any:
    """Of its first image."""
    image = question.pictures[0].open() if question.pictures else Image.new("RGB", _THUMBNAIL)
    return np.asarray(image.resize(_THUMBNAIL, Image.Resampling.BOX), np.float32).ravel()


def _text(question: Question) -> str:
    turns = [] if isinstance(question.prompt, str) else question.prompt
    said = "\n".join(turn["content"] for turn in turns if turn["role"] != "system")
    return (said or question.shown)[-_LONGEST_TEXT:].strip() or "?"
