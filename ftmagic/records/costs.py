"""What memory and time are predicted from."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal

from ftmagic.messages import Record

Technique = Literal[
    "fused_lora",
    "fused_norms",
    "fused_swiglu",
    "labelled_head",
    "packing",
    "varlen_attention",
    "shared_prefix",
    "image_features",
]

TECHNIQUES: dict[Technique, str] = {
    "fused_lora": "fused LoRA",
    "fused_norms": "fused RMSNorm",
    "fused_swiglu": "fused SwiGLU",
    "labelled_head": "logits only at labels",
    "packing": "no padding",
    "varlen_attention": "varlen attention",
    "shared_prefix": "a shared prefix once",
    "image_features": "each image's features once",
}
TRITON_HEAD = "triton_head"
SPEEDUPS: dict[str, str] = dict([*TECHNIQUES.items(), (TRITON_HEAD, "TRL's Triton head")])
ON_PACKED_ROWS: tuple[Technique, ...] = ("varlen_attention", "shared_prefix")
IN_THE_LAYERS: tuple[Technique, ...] = ("fused_lora", "fused_norms", "fused_swiglu")
"""The techniques that change what a traced layer keeps."""


BLOCK_TOKENS = 256
"""Packed rows share a call of attention up to this, which wastes less than a call each would."""
_TILE_TOKENS = {"cpu": 128}
_TILE_TOKENS_ELSEWHERE = 512
_SLICE_LOGITS = {"cpu": 2**23}
_SLICE_LOGITS_ELSEWHERE = 2**26


class Terms(Record):
    """Bytes, as they grow with a micro-batch."""

    fixed: int = 0
    per_token: int = 0
    per_pair: int = 0
    """The bytes for each token, and each other that it could attend to."""
    per_chunk: int = 0
    """The bytes for each chunk in a recurrent layer, which works through each row a chunk at a
    time."""

    def at(self, tokens: int, reach: int, chunks: int = 0) -> int:
        by_tokens = tokens * (self.per_token + reach * self.per_pair)
        return self.fixed + by_tokens + chunks * self.per_chunk


class LayerCost(Record):
    """The memory of one layer, from a pass over tensors that have shapes and no values."""

    kept: Terms
    """What the layer holds from its forward pass to its backward pass."""
    peaks: list[Terms]
    """Whichever is the largest is the most that it holds at once."""
    attends: bool = True


class StepShape(Record):
    lengths: list[int]
    trained: list[int]
    prefix: int = 0
    """The tokens at the start that its rows could share."""
    pairs: list[tuple[int, int, int]] = []
    """Where rows are pairs: the tokens that the two share, and the whole length of each."""
    groups: list[tuple[int, int]] = []
    """Where rows answer several prompts: each row's prompt by number, and the tokens it shares."""

    def start_of(self, position: int) -> tuple[int, int]:
        """Rows with the same start compute its tokens once in a micro-batch."""
        return self.groups[position] if self.groups else (0, self.prefix)

    def saved_in(self, positions: Sequence[int]) -> int:
        starts = Counter(map(self.start_of, positions))
        return sum(tokens * (rows - 1) for (_, tokens), rows in starts.items())

    def as_computed(self, techniques: Collection[Technique]) -> "StepShape":
        shares = "shared_prefix" in techniques
        lengths = [
            first + second - alike * shares if "packing" in techniques else 2 * max(first, second)
            for alike, first, second in self.pairs
        ]
        shared = {"prefix": self.prefix * shares, "groups": self.groups * shares}
        return self.model_copy(update={"lengths": lengths or self.lengths} | shared)


class Comparison(Record):
    """The fast path against the stock one, on the user's model."""

    difference: float | None = None
    """The largest, relative, in the loss or in a kind of tensor, with the techniques kept."""
    refused: dict[Technique, str] = {}


class Timing(Record):
    """The trial step's time under other choices of techniques."""

    device: str
    gain: float | None
    """Stock TRL's time over that of the techniques kept. None where stock TRL does not run."""
    slower: dict[Technique, str] = {}


def tile_tokens(device: str) -> int:
    """The queries that attend at once where attention is computed as matrix products."""
    return _TILE_TOKENS.get(device, _TILE_TOKENS_ELSEWHERE)


def head_slice_tokens(vocabulary: int, device: str) -> int:
    return max(_SLICE_LOGITS.get(device, _SLICE_LOGITS_ELSEWHERE) // vocabulary, 1)
