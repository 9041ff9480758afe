"""What a classifier reads in a prompt. The features here need no neural network."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import cells_of, text_of

Matrix = Any
"""A row of numbers for each prompt: an array, or a sparse one."""
Cuts = list[str | None]
"""For each prompt that was too long to read whole, a sentence that says so."""

_MOST_FEATURES, _LONGEST_TEXT, _MOST_COLUMNS = 50_000, 10_000, 4
_WEIGHTS = "model.safetensors"
# Hashed, so that the stored model holds no word of a training row. Characters also serve for
# scripts without spaces.
_HASHING = {"n_features": 2**22, "alternate_sign": False, "norm": None, "dtype": np.float32}
_COUNTERS = (
    HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **_HASHING),
    HashingVectorizer(analyzer="char_wb", ngram_range=(2, 5), **_HASHING),
)


class Features(ABC):
    kind: ClassVar[str]

    @abstractmethod
    def of(self, examples: Sequence[Example]) -> tuple[Matrix, Cuts]: ...

    @abstractmethod
    def save(self, folder: Path) -> None: ...


@dataclass
class Tfidf(Features):
    """TF-IDF of words and word pairs, and of characters."""

    kind = "tfidf"
    arrays: dict[str, Any]
    """For each of the two counters, the hashes that are kept, and their inverse frequencies."""

    @classmethod
    def fitted(cls, examples: Sequence[Example], columns: Sequence[str]) -> tuple[Self, Matrix]:
        """The features, and those of the examples themselves."""
        counts = _counted(list(map(text_of, examples)))
        return (fitted := cls(_frequencies(counts))), sparse.hstack(fitted._weighed(counts), "csr")

    @classmethod
    def load(cls, folder: Path, columns: Sequence[str]) -> Self:
        return cls(load_file(folder / _WEIGHTS))

    def of(self, examples: Sequence[Example]) -> tuple[Matrix, Cuts]:
        texts = list(map(text_of, examples))
        return sparse.hstack(self._weighed(_counted(texts)), "csr"), _cuts(texts)

    def save(self, folder: Path) -> None:
        save_file(self.arrays, folder / _WEIGHTS)

    def _weighed(self, counts: list[Matrix]) -> list[Matrix]:
        weighed = []
        for number, each in enumerate(counts):
            kept = each[:, self.arrays[f"hashes.{number}"]]
            kept.data = (1 + np.log(kept.data)) * self.arrays[f"idf.{number}"][kept.indices]
            weighed.append(normalize(kept))
        return weighed


@dataclass
class Similarity(Tfidf):
    """How alike a prompt's columns are, such as two names that may be of one product."""

    kind = "similarity"
    columns: Sequence[str]

    @classmethod
    def fitted(cls, examples: Sequence[Example], columns: Sequence[str]) -> tuple[Self, Matrix]:
        cells = [text for each in examples for text in cells_of(each, columns)]
        fitted = cls(_frequencies(_counted(cells)), columns)
        measured = fitted.of(examples)[0]
        spread = measured.std(0)
        fitted.arrays["scales"] = 1 / np.where(spread > 0, spread, 1)
        return fitted, measured * fitted.arrays["scales"]

    @classmethod
    def load(cls, folder: Path, columns: Sequence[str]) -> Self:
        return cls(load_file(folder / _WEIGHTS), columns)

    def of(self, examples: Sequence[Example]) -> tuple[Matrix, Cuts]:
        rows = [cells_of(each, self.columns)[:_MOST_COLUMNS] for each in examples]
        columns = [(texts, self._weighed(_counted(texts))) for texts in zip(*rows, strict=True)]
        measures = [each for pair in combinations(columns, 2) for each in _likeness(*pair)]
        matrix = np.stack(measures, axis=1, dtype=np.float32) * self.arrays.get("scales", 1)
        return matrix, _cuts([max(row, key=len) for row in rows])


def _counted(texts: Sequence[str]) -> list[Matrix]:
    return [each.transform([text[-_LONGEST_TEXT:] or "?" for text in texts]) for each in _COUNTERS]


def _cuts(texts: Sequence[str]) -> Cuts:
    cut = f"Only the last {_LONGEST_TEXT:,} characters of the prompt were read."
    return [cut if len(text) > _LONGEST_TEXT else None for text in texts]


def _frequencies(counts: list[Matrix]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for number, each in enumerate(counts):
        hashes, rows = np.unique(each.indices, return_counts=True)
        kept = np.sort(np.argsort(-rows, kind="stable")[:_MOST_FEATURES])
        arrays[f"hashes.{number}"] = hashes[kept]
        arrays[f"idf.{number}"] = np.float32(np.log((1 + each.shape[0]) / (1 + rows[kept])) + 1)
    return arrays


def _likeness(*columns: tuple[Sequence[str], list[Matrix]]) -> Iterator[Any]:
    """Cosines, and the words and the codes with digits that two columns share or lack."""
    for ours, theirs in zip(columns[0][1], columns[1][1], strict=True):
        yield np.asarray(ours.multiply(theirs).sum(1)).ravel()
    for pattern in (r"\w+", r"\b(?=\w*\d)\w+"):
        first, second = (
            [set(re.findall(pattern, re.sub(r"[-/]", "", text.casefold()))) for text in texts]
            for texts, _ in columns
        )
        shared = np.array([len(a & b) for a, b in zip(first, second, strict=True)])
        for own in (first, second):
            yield shared / np.maximum(list(map(len, own)), 1)
        yield np.array([len(a ^ b) for a, b in zip(first, second, strict=True)])
