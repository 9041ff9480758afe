"""Which prompts are nearly the same, by MinHash over their words."""

import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

Links = NDArray[np.intp]
"""Pairs of positions, in two rows."""

_LEAST_ALIKE = 0.75
"""The share of their words that two near-duplicates have in common, by Jaccard's measure."""
_HASHES, _BAND = 64, 4
_CHUNK_ROWS, _LONGEST_TEXT = 2000, 4000
# In the scripts of East Asia, which have no spaces, a character stands for a word.
_WORD = re.compile(r"[^\W\u3040-\ud7af]+|\w")


def near_duplicates(texts: Iterable[str]) -> Links:
    """Enough pairs to connect each set of near-duplicates. It holds 128 bytes for each text."""
    signatures = np.concatenate([np.zeros((0, _HASHES), np.uint16), *_signatures(iter(texts))])
    has_words, links = np.flatnonzero(signatures.any(1)), [np.zeros((2, 0), np.intp)]
    for start in range(0, _HASHES, _BAND):
        band = np.ascontiguousarray(signatures[has_words, start : start + _BAND]).view(np.uint64)
        order = np.argsort(band[:, 0], kind="stable")
        is_same = band[order[1:], 0] == band[order[:-1], 0]
        first, second = has_words[order[:-1][is_same]], has_words[order[1:][is_same]]
        is_alike = (signatures[first] == signatures[second]).mean(1) >= _LEAST_ALIKE
        links.append(np.stack([first[is_alike], second[is_alike]]))
    return np.concatenate(links, axis=1)


def _signatures(texts: Iterator[str]) -> Iterator[NDArray[np.uint16]]:
    factors = np.random.RandomState(0).randint(2**62, size=(_HASHES, 1), dtype=np.uint64) * 2 + 1
    template: set[str] | None = None
    while chunk := list(islice(texts, _CHUNK_ROWS)):
        words = [set(_WORD.findall(text[-_LONGEST_TEXT:].casefold())) for text in chunk]
        if template is None:  # what nearly every prompt says would make them all alike
            counts = Counter(chain.from_iterable(words))
            template = {word for word, count in counts.items() if count > 0.9 * len(words)}
        own = [[zlib.crc32(word.encode()) for word in each - template] for each in words]
        sizes, signatures = np.array(list(map(len, own))), np.zeros((len(own), _HASHES), np.uint16)
        hashes = np.fromiter(chain.from_iterable(own), np.uint64)
        starts = (sizes.cumsum() - sizes)[sizes > 0]
        for column, factor in enumerate(factors if len(starts) else ()):
            signatures[sizes > 0, column] = np.minimum.reduceat(hashes * factor, starts) >> 32
        yield signatures
