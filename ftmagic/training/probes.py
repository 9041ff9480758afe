"""Hooks that watch a model while it runs. They read; they change nothing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ftmagic.training.architecture import decoder_layers, linear_layers
from ftmagic.training.device import dtype_name


@dataclass
class Sightings:
    layers: int
    recomputed: set[int] = field(default_factory=set)
    reentrant: bool = False
    compute_dtypes: set[str] = field(default_factory=set)
    autocast: str | None = None
    input_shape: tuple[int, ...] = (0, 0)
    in_forward: bool = False


@contextmanager
def watching(model: Any) -> Iterator[Sightings]:
    layers = decoder_layers(model)
    seen = Sightings(len(layers))

    def set_in_forward(value: bool, *_: Any) -> None:
        seen.in_forward = value

    # A layer recomputes if one of its children runs after the model's forward pass has returned.
    # A hook on the layer itself would miss it: transformers 5 checkpoints inside that call.
    def on_child(index: int, *_: Any) -> None:
        if not seen.in_forward:
            seen.recomputed.add(index)
        elif not torch.is_grad_enabled():
            seen.reentrant = True  # only that kind runs its first pass without a graph

    def on_linear(module: Any, inputs: Any, output: torch.Tensor) -> None:
        # A 4-bit layer multiplies in its own dtype, then casts back to its input's.
        seen.compute_dtypes.add(dtype_name(getattr(module, "compute_dtype", None) or output.dtype))
        if torch.is_autocast_enabled(output.device.type):
            seen.autocast = dtype_name(torch.get_autocast_dtype(output.device.type))

    def on_tokens(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        seen.input_shape = tuple(inputs[0].shape)

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(partial(set_in_forward, True)))
        hooks.enter_context(model.register_forward_hook(partial(set_in_forward, False)))
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(on_tokens))
        for index, layer in enumerate(layers):
            for child in layer.children():
                hooks.enter_context(child.register_forward_pre_hook(partial(on_child, index)))
        for name, linear in linear_layers(model).items():
            # A mixture's router computes in fp32 by design.
            if not name.endswith((".gate", ".router")) and ".lora_" not in name:
                hooks.enter_context(linear.register_forward_hook(on_linear))
        yield seen


def stored_bytes(model: torch.nn.Module) -> dict[str, int]:
    """The frozen weights' bytes, by storage type."""
    totals: Counter[str] = Counter()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            kind = getattr(parameter, "quant_type", None) or dtype_name(parameter.dtype)
            totals[kind] += parameter.numel() * parameter.element_size()
    return dict(totals.most_common())
