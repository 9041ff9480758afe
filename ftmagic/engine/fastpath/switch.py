"""Putting techniques on a model, and taking them off again."""

from collections.abc import Collection
from functools import partial

import torch
from transformers import PreTrainedModel

from ftmagic.engine.fastpath.attention import ATTENTION
from ftmagic.engine.fastpath.lora import fusable_layers, fused_forward
from ftmagic.engine.fastpath.norms import fuse_norms
from ftmagic.engine.fastpath.swiglu import cuda_kernels, fuse_swiglu
from ftmagic.host import internals
from ftmagic.models.architecture import architecture_of
from ftmagic.models.token_rows import avoid_table_copies
from ftmagic.records.costs import Technique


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
