"""Switching gradient checkpointing and the fast path's techniques on and off on a model."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from ftmagic.engine.fastpath.attention import ATTENTION
from ftmagic.engine.fastpath.fused import cuda_kernels, fuse_norms, fuse_swiglu
from ftmagic.engine.fastpath.lora import fusable_layers, fused_forward
from ftmagic.host import internals
from ftmagic.models.architecture import architecture_of
from ftmagic.models.embeddings import avoid_table_copies
from ftmagic.records.costs import Technique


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


def use_techniques(
    model: PreTrainedModel, techniques: Collection[Technique], own_attention: str | None = "sdpa"
) -> None:
    """`model` is the one under any adapters. The other techniques lie in how it is called."""
    for layer in fusable_layers(model):
        vars(layer).pop("forward", None)
        if "fused_lora" in techniques:
            layer.forward = partial(fused_forward, layer)
    fuse_norms(model, torch.nn.functional.rms_norm if "fused_norms" in techniques else None)
    fuse_swiglu(model, cuda_kernels() if "fused_swiglu" in techniques else None)
    avoid_table_copies(model, on="labelled_head" in techniques)
    parts, packs = architecture_of(model), "packing" in techniques
    if packs != (internals.attention_of(parts.text_config) == ATTENTION):
        parts.language.set_attn_implementation(ATTENTION if packs else own_attention)
