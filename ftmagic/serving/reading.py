"""How an encoder reads a prompt: as one text or a pair, up to a length. This needs no torch."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer

from ftmagic.messages import Record
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import cells_of, text_of

# No token is longer, and tokenizing the rest of a huge cell would be wasted.
_CHARACTERS_A_TOKEN = 30


class Reading(Record):
    pooling: Literal["mean", "cls", "weighted"] = "mean"
    """`weighted` is MPNet's mean, in which its position bias weighs the tokens. A stock MPNet
    classifier can compute no other, and an export is to answer as the run does."""
    prompt: str = ""
    """The text that the model expects before each of its inputs."""
    max_length: int
    pair: list[str] = []
    """The two columns of a prompt that is read as a pair."""
    is_apart: bool = False
    """Whether each of the pair is embedded by itself, as in a bi-encoder."""
    precision: Literal["bf16", "fp16", "fp32"] = "fp32"

    def inputs(self, example: Example) -> list[str | tuple[str, str]]:
        """What the tokenizer gets: one text or one pair, or two texts that are read apart."""
        most = _CHARACTERS_A_TOKEN * self.max_length
        if not self.pair:
            return [self.prompt + text_of(example)[:most]]
        first, second = (text[:most] for text in cells_of(example, self.pair))
        if self.is_apart:
            return [self.prompt + first, self.prompt + second]
        return [(self.prompt + first, second)]


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    is_cut: bool


def tokenize(
    tokenizer: Tokenizer, reading: Reading, examples: Sequence[Example]
) -> list[list[Tokens]]:
    """Each example's sequences. `tokenizer` is from `limited`."""
    inputs = [each for example in examples for each in reading.inputs(example)]
    encoded = tokenizer.encode_batch(inputs)
    tokens = [Tokens(each.ids, each.type_ids, bool(each.overflowing)) for each in encoded]
    width = 1 + reading.is_apart
    return [tokens[start : start + width] for start in range(0, len(tokens), width)]


def limited(tokenizer: Any, max_length: int) -> Tokenizer:
    """A copy that cuts at that length, and reads a typed `[SEP]` as text."""
    copy = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.enable_truncation(max_length)
    copy.encode_special_tokens = True
    return copy
