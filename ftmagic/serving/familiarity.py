"""Whether a row is like the training rows at all, by its wording and its image.

A classifier can be sure of a row about anything, so this does not ask the model.
"""

import base64
import re
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
from PIL import Image

from ftmagic.messages import Record
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import text_of

_GRAM_BYTES, _HASH_BITS, _LONGEST_TEXT = 5, 23, 2000
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_THUMBNAIL, _MOST_CENTRES, _MOST_IMAGES = (8, 8), 32, 1000
# Rows from a template leave no gram unknown, and one new word must not make a row a stranger.
_STRICTEST = 0.8
_TURNED_AWAY = 0.01
"""The share of rows like the training rows that the limits are set to lose."""


class Familiarity(Record):
    """It keeps only what several training rows share, so an export gives no row away."""

    known: str
    """A bit for each hashed character n-gram that two training rows have, zipped, in base64."""
    least_known: float
    """The share of a row's n-grams that must be known."""
    centres: list[list[float]] = []
    """The means of clusters of the training images' thumbnails."""
    farthest: float = 0

    @classmethod
    def of(cls, training: Sequence[Example]) -> Self:
        different = list({each.key: each for each in training}.values())
        grams = list(map(_grams, different))
        rows = np.bincount(np.concatenate(grams), minlength=2**_HASH_BITS)
        # Each training row is judged by the others, as a new row is by all.
        shares = [(rows[each] > 2).mean() for each in grams if len(each)] or [0]
        return cls(
            known=base64.b64encode(zlib.compress(np.packbits(rows > 1).tobytes())).decode(),
            least_known=min(float(np.quantile(shares, _TURNED_AWAY)), _STRICTEST),
            **_clusters([each for each in different if each.images][:_MOST_IMAGES]),
        )

    def knows(self, example: Example) -> bool:
        if len(grams := _grams(example)) and _bits(self.known)[grams].mean() < self.least_known:
            return False
        if not (self.centres and example.images):
            return True
        return bool(_distances(self.centres, thumbnail(example, _THUMBNAIL)).min() <= self.farthest)


@lru_cache(2)
def _bits(packed: str) -> Any:
    return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8))


def thumbnail(example: Example, size: tuple[int, int]) -> Any:
    """The pixels of the example's first image at that size, as one vector."""
    image = example.images[0].open() if example.images else Image.new("RGB", size)
    return np.asarray(image.resize(size, Image.Resampling.BOX), np.float32).ravel()


def _grams(example: Example) -> Any:
    """N-grams of bytes, which are shorter in scripts that say more with a character."""
    text = re.sub(r"\d", "0", text_of(example)[-_LONGEST_TEXT:].casefold())
    words = re.findall(r"\w+", text) or ([] if example.images else text.split())
    if not words:
        return np.empty(0, np.intp)
    padded = f" {' '.join(words)} ".encode(errors="replace").ljust(_GRAM_BYTES)
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(padded, np.uint8), _GRAM_BYTES)
    numbers = windows @ 256 ** np.arange(_GRAM_BYTES, dtype=np.uint64)
    return np.unique(numbers * _GOLDEN_RATIO >> np.uint64(64 - _HASH_BITS)).astype(np.intp)


def _clusters(examples: Sequence[Example]) -> dict[str, Any]:
    """Half of the images make the clusters, and the others tell how far off a new one may be."""
    if not (count := min(len(examples) // 10, _MOST_CENTRES)):
        return {}
    from sklearn.cluster import KMeans  # which an export does not need

    pixels = np.stack([thumbnail(each, _THUMBNAIL) for each in examples])
    centres = KMeans(count, random_state=0).fit(pixels[::2]).cluster_centers_.round().tolist()
    nearest = [_distances(centres, each).min() for each in pixels[1::2]]
    return {"centres": centres, "farthest": float(np.quantile(nearest, 1 - _TURNED_AWAY))}


def _distances(centres: list[list[float]], pixels: Any) -> Any:
    return np.linalg.norm(np.subtract(centres, pixels), axis=1)
