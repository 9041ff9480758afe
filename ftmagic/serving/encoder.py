"""An encoder's pooled states as a classifier's features, read in batches without padding."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer

from ftmagic.serving.features import Cuts, Features, Matrix
from ftmagic.serving.predictor import Example
from ftmagic.serving.reading import Reading, Tokens, limited, tokenize

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SETTINGS_FILE = "encoder.json"
# A CPU is fastest while a batch stays in its cache.
_TOKENS_ON_CPU, _TOKENS_ON_GPU = 1024, 16_384
_MOST_PADDING = 1.25


def like_lengths(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """The positions in batches, longest first, each with little padding."""
    batch: list[int] = []
    for position in sorted(range(len(lengths)), key=lambda n: -lengths[n]):
        width, count = lengths[batch[0]] if batch else 0, len(batch) + 1
        is_padded = width > _MOST_PADDING * lengths[position] and 4 * count * width > most_tokens
        if batch and (count * width > most_tokens or is_padded):
            yield batch
            batch = []
        batch.append(position)
    if batch:
        yield batch


@dataclass
class Encoder(Features):
    kind = "encoder"
    body: Any
    tokenizer: Any
    reading: Reading

    @classmethod
    def load(cls, folder: Path, *, is_trusted: bool = False, is_exact: bool = False) -> "Encoder":
        """A saved encoder, ready to predict on the best device here."""
        reading = Reading.model_validate_json((folder / _SETTINGS_FILE).read_bytes())
        reading = reading.model_copy(update={"precision": "fp32"}) if is_exact else reading
        trust = {"trust_remote_code": is_trusted}
        # On a GPU, transformers would download kernels from the Hub, and run them.
        body = AutoModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False, **trust)
        encoder = cls(body, AutoTokenizer.from_pretrained(folder, **trust), reading)
        return encoder.placed("cuda" if torch.cuda.is_available() and not is_exact else "cpu")

    def placed(self, device: str) -> "Encoder":
        """The encoder for predicting, in its precision where the device runs that natively."""
        self.body.to(device).eval().requires_grad_(False)
        if self.body.device.type == "cpu" and self._dtype != torch.float32:
            self.body.to(self._dtype)  # which spares autocast's copies
        return self

    def save(self, folder: Path) -> None:
        self.body.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        (folder / _SETTINGS_FILE).write_text(self.reading.model_dump_json(), "utf-8")

    def tokens(self, examples: Sequence[Example]) -> list[list[Tokens]]:
        return tokenize(self._limited, self.reading, examples)

    @torch.no_grad()
    def of(self, examples: Sequence[Example]) -> tuple[Matrix, Cuts]:
        rows = self.tokens(examples)
        sequences = [each for row in rows for each in row]
        pooled = torch.empty(len(sequences), self.body.config.hidden_size)
        for batch in like_lengths([len(each.ids) for each in sequences], self.batch_tokens):
            pooled[batch] = self.pooled([sequences[n] for n in batch]).cpu()
        cut = f"The prompt was cut at {self.reading.max_length:,} tokens."
        cuts = [cut if any(each.is_cut for each in row) else None for row in rows]
        return self.of_pooled(pooled).numpy(), cuts

    def pooled(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        with self._autocast():
            return pooled_states(self.body, self.reading.pooling, **self.collated(sequences))

    def states(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        with self._autocast():
            states: torch.Tensor = self.body(**self.collated(sequences))[0]
        return states.float()

    @property
    def batch_tokens(self) -> int:
        return _TOKENS_ON_CPU if self.body.device.type == "cpu" else _TOKENS_ON_GPU

    def of_pooled(self, pooled: torch.Tensor) -> torch.Tensor:
        """The features of rows, from the pooled states of their sequences in order."""
        if not self.reading.is_apart:
            return pooled
        first, second = pooled[0::2], pooled[1::2]
        product = first * second
        # The weights make the head's penalty prefer the cosine, and then the differences.
        parts = 3 * product.sum(1, keepdim=True), (first - second).abs(), 10 * product
        return torch.cat([*parts, first / 3, second / 3], 1)

    def collated(self, sequences: Sequence[Tokens]) -> dict[str, torch.Tensor]:
        shape = len(sequences), max(len(each.ids) for each in sequences)
        ids, types, mask = np.zeros((3, *shape), np.int64)
        ids[:] = self.tokenizer.pad_token_id or 0
        for row, each in enumerate(sequences):
            length = len(each.ids)
            ids[row, :length], types[row, :length], mask[row, :length] = each.ids, each.type_ids, 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        inputs |= {"token_type_ids": types} if self.takes_types else {}
        return {name: torch.from_numpy(it).to(self.body.device) for name, it in inputs.items()}

    @cached_property
    def takes_types(self) -> bool:
        is_given = "token_type_ids" in self.tokenizer.model_input_names
        return is_given and getattr(self.body.config, "type_vocab_size", 0) > 1

    @cached_property
    def _limited(self) -> Tokenizer:
        return limited(self.tokenizer, self.reading.max_length)

    @property
    def _dtype(self) -> torch.dtype:
        asked, device = self.reading.precision, self.body.device
        if device.type == "cuda":
            is_native = asked == "fp16" or torch.cuda.get_device_capability(device)[0] >= 8
        else:
            is_native = asked == "bf16" and (device.type != "cpu" or _cpu_has_bf16())
        return DTYPES[asked] if is_native else torch.float32

    def _autocast(self) -> AbstractContextManager[object]:
        if (dtype := self._dtype) == self.body.dtype:
            return nullcontext()
        return torch.autocast(self.body.device.type, dtype)


def pooled_states(body: Any, pooling: str, **inputs: torch.Tensor) -> torch.Tensor:
    """In fp32, centred and of unit length, as a layer norm in an export makes them."""
    states, mask = body(**inputs)[0].float(), inputs["attention_mask"].unsqueeze(-1)
    if pooling == "cls":
        pooled = states[:, 0]
    elif pooling == "weighted":
        bias = body.encoder.compute_position_bias(states[:1])[:, :, 0].float().transpose(1, 2)
        weights = bias.masked_fill(mask == 0, -torch.inf).softmax(1).unsqueeze(-1)
        pooled = (states.unflatten(-1, (bias.shape[-1], -1)) * weights).sum(1).flatten(1)
    else:
        pooled = (states * mask).sum(1) / mask.sum(1)
    width: int = body.config.hidden_size
    return torch.nn.functional.layer_norm(pooled, [width], eps=1e-12) / math.sqrt(width)


def _cpu_has_bf16() -> bool:
    flags: Any = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()
