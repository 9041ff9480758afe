"""Putting techniques on a model, and taking them off again."""

from collections.abc import Collection
from functools import partial
from typing import Any

from ftmagic.engine.fastpath.attention import ATTENTION
from ftmagic.engine.fastpath.lora import fusable_layers, fused_forward
from ftmagic.engine.fastpath.norms import fusable_norms, fused_norm_of
from ftmagic.host import internals
from ftmagic.records.costs import Technique


def use_techniques(model: Any, techniques: Collection[Technique]) -> None:
    """`model` is the one under any adapters. The other two techniques lie in how it is called."""
    for layer in fusable_layers(model):
        vars(layer).pop("forward", None)
        if "fused_lora" in techniques:
            layer.forward = partial(fused_forward, layer)
    for norm in fusable_norms(model):
        if isinstance(vars(norm).get("forward"), partial):  # and not Liger's, which is a method
            del norm.forward
        if "fused_norms" in techniques:
            norm.forward = fused_norm_of(norm)
    is_packed = internals.attention_of(model.config.get_text_config()) == ATTENTION
    if ("packing" in techniques) != is_packed:
        model.set_attn_implementation(ATTENTION if "packing" in techniques else "sdpa")
