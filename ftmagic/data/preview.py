"""What the panel shows of the rows: their lengths, and a few as the model sees them."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.tokens import Tokenized
from ftmagic.records.data import Histogram, Piece, Preview
from ftmagic.records.examples import NO_LOSS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_BINS = 24
_PIECE_CHARACTERS = 360
_PIECES = 48
_REPEATS = re.compile(r"(<[^<>]+>|\[\w+\])\1{3,}")


def histogram(lengths: NDArray[np.int32]) -> Histogram:
    first, spread = int(lengths.min()), int(lengths.max() - lengths.min()) + 1
    width = -(-spread // _BINS)
    return Histogram(
        first=first, width=width, counts=np.bincount((lengths - first) // width).tolist()
    )


def preview(
    example: Tokenized,
    origin: str,
    tokenizer: "PreTrainedTokenizerBase",
    controls: Mapping[int, str],
) -> Preview:
    def kind(position: int) -> tuple[bool, bool]:
        return example.labels[position] != NO_LOSS, example.ids[position] in controls

    pieces = []
    for (trained, special), positions in groupby(range(len(example.ids)), kind):
        ids = [example.ids[position] for position in positions]
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        pieces.append(
            Piece(
                text=_elided(_REPEATS.sub(_counted, text) if special else text),
                trained=trained,
                special=special,
            )
        )
    if len(pieces) > _PIECES:
        gap = Piece(text="\n[… more turns …]\n", trained=False, special=False)
        pieces = [*pieces[: _PIECES // 2], gap, *pieces[-_PIECES // 2 :]]
    cut = example.cut_tokens
    return Preview(origin=origin, tokens=len(example.ids), cut_tokens=cut, pieces=pieces)


def _counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]}×{len(repeats[0]) // len(repeats[1])}"


def _elided(text: str) -> str:
    if len(text) <= _PIECE_CHARACTERS + 40:
        return text
    half = _PIECE_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
