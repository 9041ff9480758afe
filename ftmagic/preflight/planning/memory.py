"""The peak of tensor memory in a run, by component, from shapes and one traced layer."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from ftmagic.records.costs import (
    BLOCK_TOKENS,
    LayerCost,
    Technique,
    Terms,
    head_slice_tokens,
    tile_tokens,
)
from ftmagic.records.data import Images
from ftmagic.records.facts import Strategy
from ftmagic.records.model import Model, Precision, Quantization

# Four bits, plus an 8-bit scale for each block of 64, plus that scale's own.
_NF4_BYTES = 0.516
_MXFP4_BYTES = 0.5 + 1 / 32
# A layer keeps about three values for each output of its linear maps, with LoRA on all of them.
_KEPT_PER_OUTPUT = 3
ADAMW_BYTES = 8
# The values that each kind of optimizer keeps for a weight, by a part of its name under `optim`.
_STATES = {"ademamix": 3, "adam": 2, "schedule_free_sgd": 1, "sgd": 0}
_LOW_RANK = re.compile("galore|apollo|lomo|grok|anyprecision")

_FP32 = 4
# TRL's head works in tiles of this many tokens and entries. Without Triton, it copies them.
_TILE_TOKENS, _TILE_ENTRIES, _TILE_COPIES = 4096, 32_768, 7
_SMOOTHED_COPIES = _COPIES_OF_SCORES = 4
# Gemma 4 keeps each layer's own input, its norm's and its gradient, in fp32.
_OF_A_LAYER_INPUT = 3 * _FP32
# In outputs of a layer's linear maps: what a tower holds at once, and keeps for each layer.
_IN_A_TOWER, _KEPT_IN_A_TOWER = 1.2, 1.7
_ALL = ("weights", "adapters", "gradients", "optimizer")
_SHARDED = {"ddp": (), "zero2": ("gradients", "optimizer"), "zero3": _ALL, "fsdp": _ALL}
_STATES |= dict.fromkeys(("lion", "rmsprop", "adagrad"), 1)


def optimizer_bytes(optim: str, rank: int | None = None) -> float | None:
    """The optimizer's bytes for each trained weight in fp32, where that is known.

    `rank` is that of the adapters.
    """
    if optim == "adafactor":  # a value for each row and each column
        return 4 / rank if rank else 0
    states = next((count for name, count in _STATES.items() if name in optim), None)
    if states is None or _LOW_RANK.search(optim):
        return None
    # Quantized states have a scale in fp32 for each block of 256, or in 4 bits of 128.
    return states * (1 + 4 / 256 if "8bit" in optim else 0.5 + 4 / 128 if "4bit" in optim else 4)


def resident_bytes(
    model: Model, precision: Precision, quantization: Quantization, state_bytes: float
) -> dict[str, int]:
    """What is held for the whole run, whatever the batch."""
    width = 4 if model.is_tuned_whole else bytes_per_value(precision)
    packs_experts = quantization == "4bit" and model.quantizes_experts
    quantized = model.linear_parameters + model.expert_parameters * packs_experts
    in_4bit = _MXFP4_BYTES if model.stored_as == "mxfp4" else _NF4_BYTES
    each = {"4bit": in_4bit, "8bit": 1}.get(quantization, width)
    return {
        "weights": round(quantized * each + (model.parameters - quantized) * width),
        "adapters": model.adapter_parameters * 4,
        "gradients": model.trained_parameters * 4,
        "optimizer": round(model.trained_parameters * state_bytes),
    }


def rough_layer_cost(model: Model, precision: Precision) -> LayerCost:
    width = bytes_per_value(precision)
    # Autocast keeps a 16-bit copy of each weight that is trained.
    copies = model.linear_parameters // max(model.layers, 1) * (width % 4) * model.is_tuned_whole
    kept = Terms(fixed=copies, per_token=model.layer_width * _KEPT_PER_OUTPUT * width)
    return LayerCost(kept=kept, peaks=[kept])


def bytes_per_value(precision: Precision) -> int:
    return 4 if precision == "fp32" else 2


@dataclass(frozen=True)
class MicroBatch:
    tokens: int
    """The micro-batch's tokens, as computed."""
    rows: int
    longest: int
    labelled: int
    prefix: int = 0


@dataclass(frozen=True)
class Footprint:
    model: Model
    device: str
    precision: Precision
    quantization: Quantization
    techniques: Collection[Technique]
    all_logits: bool = False
    processes: int = 1
    strategy: Strategy = "ddp"
    beside: dict[str, int] = field(default_factory=dict)
    """What else is held all along, such as a reference."""
    least_sampled: int = 0
    """What sampling takes at its leanest. It and a step take turns."""
    state_bytes: float = ADAMW_BYTES
    """What the optimizer keeps for each trained weight."""
    images: Images | None = None
    adapts_tower: bool = False

    def by_component(
        self, batch: MicroBatch, checkpointed: Collection[int], offload: bool
    ) -> dict[str, int]:
        """The bytes at the worst moment: in the head, in one layer's backward pass, or in
        sampling."""
        activations, logits, in_a_layer = self.moments(batch, checkpointed, offload)
        step = (activations, logits) if activations + logits > in_a_layer else (in_a_layer, 0)
        if self.least_sampled > sum(step):
            return self.resident | {"activations": 0, "logits": 0, "sampling": self.least_sampled}
        of_the_tower = self._tower(batch, bool(checkpointed), sum(step))
        return self.resident | {"activations": step[0], "logits": step[1]} | of_the_tower

    def _tower(self, batch: MicroBatch, is_checkpointed: bool, step: int) -> dict[str, int]:
        """The vision tower's bytes, by a rule.

        A frozen one has let go before the first layer, so only an excess counts.
        """
        if not (images := self.images) or not (tower := self.model.tower):
            return {}
        count = 1 if "image_features" in self.techniques else batch.tokens / images.most_tokens
        values, width = max(count, 1) * images.most_values, bytes_per_value(self.precision)
        layer = values / tower.patch_values * tower.layer_width * width
        if not self.adapts_tower:
            return {"vision tower": max(round(values * _FP32 + _IN_A_TOWER * layer) - step, 0)}
        layers = 2 + tower.layers / 9 if is_checkpointed else _KEPT_IN_A_TOWER * tower.layers
        return {"vision tower": round(values * _FP32 + layers * layer)}

    def moments(
        self, batch: MicroBatch, checkpointed: Collection[int], offload: bool
    ) -> tuple[int, int, int]:
        """The activations and the logits in the head, and the most in a layer's backward pass."""
        model, width = self.model, bytes_per_value(self.precision)
        costs = model.layer_costs or [rough_layer_cost(model, self.precision)]
        by_kind = [self._layer(batch, cost) for cost in costs]
        kinds = model.layer_kinds if model.layer_costs else [0] * model.layers
        states = batch.tokens * model.hidden_size
        has_masks = "packing" in self.techniques and self._is_windowed(batch)
        has_masks &= not self._is_varlen(batch)
        below = in_a_layer = (
            has_masks * (model.attention == "sdpa") * batch.tokens * batch.longest * width
        )
        below += batch.tokens * model.layers * model.layer_input_width * _OF_A_LAYER_INPUT
        # An 8-bit layer holds on to its input where checkpointing does not see it.
        inputs = 3 * model.hidden_size + model.largest_linear // max(model.hidden_size, 1)
        outside = (self.quantization == "8bit") * batch.tokens * inputs * width
        for layer, kind in enumerate(kinds):
            kept, busiest = by_kind[kind]
            recomputes = layer in checkpointed
            # Its input is held beside what it recomputes, unless in fp32 that is the same tensor.
            in_a_layer = max(
                in_a_layer, below + busiest + recomputes * (width < _FP32) * states * width
            )
            stream = _FP32 if model.is_tuned_whole else width
            below += (not offload) * states * stream + outside if recomputes else kept
        # The last norm keeps its input in fp32, and the hidden states and their gradient are there.
        return below + states * (_FP32 + 2 * width), self._logits(batch), in_a_layer

    @property
    def resident(self) -> dict[str, int]:
        model = self.model
        held = resident_bytes(model, self.precision, self.quantization, self.state_bytes)
        sharded = {name: held[name] // self.processes for name in _SHARDED[self.strategy]}
        if "weights" in sharded:
            # The embeddings and two layers are whole at a time: one in use, and one on its way.
            linear = model.linear_parameters
            whole = model.parameters - linear + 2 * linear // model.layers
            sharded["weights"] += whole * bytes_per_value(self.precision)
        if "weights" in sharded and "reference" in self.beside:
            sharded["reference"] = self.beside["reference"] // self.processes
        return held | self.beside | sharded

    def _layer(self, batch: MicroBatch, cost: LayerCost) -> tuple[int, int]:
        """What one keeps for its backward pass, and the most that it holds."""
        model, width = self.model, bytes_per_value(self.precision)
        extra, reach, in_a_tile = self._attention(batch) if cost.attends else (0, 0, 0)
        sizes = batch.tokens, reach, batch.rows * -(-batch.longest // model.chunk)
        dequantized = model.largest_linear * width * (self.quantization != "none")
        kept, busiest = cost.kept.at(*sizes), max(peak.at(*sizes) for peak in cost.peaks)
        # By the attention's turn in the backward pass, the layer's other half has let go.
        return kept + extra, max(busiest + dequantized, kept // 2 + in_a_tile) + extra

    def _attention(self, batch: MicroBatch) -> tuple[int, int, int]:
        """What it keeps beyond the trace, the keys that it keeps a score for, and a tile's scores.

        The trace is of one row, so with no mask, and with keys that are not repeated.
        """
        model, width = self.model, bytes_per_value(self.precision)
        packs, reach, is_sdpa = (
            "packing" in self.techniques,
            batch.longest,
            model.attention == "sdpa",
        )
        is_slow = self.device == "cpu" and self.precision == "bf16" and not model.has_dropout
        is_varlen = self._is_varlen(batch)
        spares_copies = batch.prefix > 0 and self.device != "cpu" and not is_varlen
        if packs and (is_slow or spares_copies or not is_sdpa):
            tile = min(tile_tokens(self.device), batch.tokens)
            scores = model.heads * tile * max(reach, tile) * width
            return 0, reach, scores * _COPIES_OF_SCORES * (spares_copies or not is_sdpa)
        repeats = (
            self.device != "cpu" and not is_varlen
            if packs
            else is_sdpa and (batch.rows > 1 or self.device == "cuda")
        )
        extra = repeats * 2 * (model.query_width - model.key_width)
        if packs and batch.rows > 1 and not is_varlen:
            reach = max(reach, min(batch.tokens, BLOCK_TOKENS + batch.prefix))
            # Joining the blocks copies their results, and a prefix is joined to a block's keys.
            extra += model.query_width * (batch.prefix > 0 or batch.tokens > BLOCK_TOKENS)
            extra += 2 * model.key_width * (batch.prefix > 0)
        elif not packs and batch.rows > 1 and is_sdpa:
            extra += batch.longest
        if self.device == "cuda" and is_sdpa:
            reach = 0  # with dropout a CPU keeps every score, and CUDA's kernels do not
        return extra * batch.tokens * width, reach, 0

    def _is_varlen(self, batch: MicroBatch) -> bool:
        """A window needs FlashAttention, which every card has that trains in bf16."""
        takes_a_window = self.precision == "bf16" and not batch.prefix
        is_possible = takes_a_window or not self._is_windowed(batch)
        return "varlen_attention" in self.techniques and is_possible

    def _is_windowed(self, batch: MicroBatch) -> bool:
        return batch.longest > (self.model.window or batch.longest)

    def _logits(self, batch: MicroBatch) -> int:
        entries, width = self.model.vocabulary, bytes_per_value(self.precision)
        if self.all_logits:
            return batch.tokens * entries * _FP32 * _SMOOTHED_COPIES
        added, hidden = len(self.model.tokenizer_changes.tokens), self.model.hidden_size
        if "labelled_head" in self.techniques:
            tokens = min(batch.labelled, head_slice_tokens(entries, self.device))
            of_added = added and batch.labelled * (2 * added + hidden) * width
            of_a_logit = _FP32 * (1 + self.model.caps_logits) + width % _FP32
            return tokens * entries * of_a_logit + of_added
        # For added tokens PEFT copies the head, and that copy gets a whole gradient.
        of_a_weight = _FP32 if self.model.is_tuned_whole else bool(added) * (_FP32 + 2 * width)
        of_the_head = entries * hidden * of_a_weight
        if self.device == "cuda":
            return min(batch.labelled, _TILE_TOKENS) * _TILE_ENTRIES * width + of_the_head
        copies = min(entries, _TILE_ENTRIES) * _FP32 * _TILE_COPIES
        return min(batch.tokens, _TILE_TOKENS) * (_TILE_ENTRIES * width + copies) + of_the_head
