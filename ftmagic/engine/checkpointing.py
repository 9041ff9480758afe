"""Gradient checkpointing for a choice of layers, with their inputs offloaded if need be."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from ftmagic.host import internals
from ftmagic.models.architecture import architecture_of


@contextmanager
def checkpointing_hidden(model: PreTrainedModel) -> Iterator[None]:
    """Around a pass without gradients, TRL switches it off and then on again for every layer."""
    chosen = [each for each in model.modules() if getattr(each, "gradient_checkpointing", False)]
    for module in chosen:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module in chosen:
            module.gradient_checkpointing = True


def checkpoint_layers(
    model: PreTrainedModel, chosen: Sequence[int], *, offload: bool = False
) -> None:
    """Set on the model itself: the trainer's own switch would overwrite a choice of layers."""
    if chosen:
        enable_checkpointing(model, offload=offload)
    for index, layer in enumerate(architecture_of(model).layers):
        for module in layer.modules() if index not in chosen else ():
            if getattr(module, "gradient_checkpointing", False):
                module.gradient_checkpointing = False  # type: ignore[assignment]


def enable_checkpointing(model: PreTrainedModel, *, offload: bool = False) -> None:
    # Always spelt out: where the key is missing, torch falls back to the reentrant kind.
    options = {"use_reentrant": False}
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=options)
    else:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
    # Version 4 has no option for this.
    for module in model.modules() if offload else ():
        if function := internals.checkpoint_function(module):
            internals.set_checkpoint_function(module, partial(_offloading, function))


def _offloading(checkpoint: Callable[..., object], *arguments: object, **options: object) -> object:
    """All that a checkpoint saves outside itself is its layer's input."""
    with torch.autograd.graph.save_on_cpu(pin_memory=torch.cuda.is_available()):
        return checkpoint(*arguments, **options)
