"""The facts about a model, read from its shapes: for planning, and for the decoder."""

import inspect
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from ftmagic.host import internals, operators
from ftmagic.models.adapters import named, with_adapters
from ftmagic.models.architecture import (
    Architecture,
    architecture_of,
    empty_architecture,
    rms_norms,
    swiglu_blocks,
    values_in,
)
from ftmagic.models.hub import ModelFiles, has_weights, reading_model, stored_as, weight_names
from ftmagic.models.libraries import cpu_misreads_4bit
from ftmagic.records.model import (
    USUAL_LAYOUT,
    Layout,
    LoraSpec,
    Model,
    TokenizerChanges,
    Tower,
    vocabulary_for,
)
from ftmagic.serving.vision import TOKEN_TYPES

_NOT_RECURRENT = {"full_attention", "sliding_attention", "chunked_attention", "moe", "mlp"}


def summarize(model: PreTrainedModel, name: str, layout: Layout = USUAL_LAYOUT) -> Model:
    """The model's facts from shapes alone, so that an empty model and a loaded one give the
    same."""
    parts = architecture_of(model, layout)
    text, layers, linears, experts = (
        parts.text_config,
        parts.layers,
        parts.quantizable,
        parts.fused_experts,
    )
    outputs = sum(getattr(module, "nf", None) or module.out_features for module in linears.values())
    named = dict(model.named_parameters())
    adapters = {key: p for key, p in named.items() if ".lora_" in key}
    widths = {key: getattr(each, "nx", None) or each.in_features for key, each in linears.items()}
    widths |= {key: each.shape[-1] for key, each in experts.items() if parts.quantizes_experts}
    return Model(
        name=name,
        layout=layout,
        architecture=type(parts.base).__name__,
        auto_class=parts.auto_class.__name__,
        family=getattr(text, "model_type", ""),
        parameters=sum(values_in(p) for key, p in named.items() if key not in adapters),
        linear_parameters=sum(values_in(module.weight) for module in linears.values()),
        expert_parameters=sum(map(torch.numel, experts.values())),
        idle_parameters=sum(map(values_in, parts.idle_parameters)),
        tower=_tower_of(parts),
        adapter_parameters=sum(p.numel() for p in adapters.values() if p.requires_grad),
        layers=len(layers),
        hidden_size=getattr(text, "hidden_size", 0),
        layer_width=outputs // max(len(layers), 1),
        vocabulary=len(getattr(parts.embeddings, "weight", ())),
        context=getattr(text, "max_position_embeddings", None),
        supports_checkpointing=getattr(model, "supports_gradient_checkpointing", False),
        misread_in_4bit=last_names(key for key in widths if cpu_misreads_4bit(widths[key])),
        largest_linear=max((values_in(module.weight) for module in linears.values()), default=0),
        has_rms_norms=operators.has_fused_rms_norm() and any(rms_norms(model)),
        has_swiglu=any(swiglu_blocks(model)),
        **traits_of(parts),
        linear_names=last_names(linears),
    )


def _tower_of(parts: Architecture) -> Tower | None:
    config = getattr(getattr(parts.base, "config", None), "vision_config", None)
    if not config or not (linears := parts.vision_linears):
        return None
    layers = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 1)
    patch = getattr(config, "patch_size", 16) ** 2 * getattr(config, "temporal_patch_size", 1)

    return Tower(
        layers=layers,
        layer_width=sum(each.out_features for each in linears.values()) // layers,
        patch_values=3 * patch,
        is_plain=sees_plainly(parts),
    )


def sees_plainly(parts: Architecture) -> bool:
    takes = inspect.signature(parts.body.forward).parameters
    return not (takes.keys() & TOKEN_TYPES or hasattr(parts.body, "get_rope_index"))


def last_names(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(path.rpartition(".")[2] for path in paths))


def traits_of(parts: Architecture) -> dict[str, Any]:
    """What the fast path and the memory plan must know of the layers."""
    text = parts.text_config
    fields = text.to_dict() if hasattr(text, "to_dict") else {}
    heads = getattr(text, "num_attention_heads", None)
    heads, key_heads = (
        each if isinstance(each, int) else 1
        for each in (heads, fields.get("num_key_value_heads", heads))
    )
    head_width = fields.get("head_dim") or getattr(text, "hidden_size", 0) // heads
    kinds = set(fields.get("layer_types") or ())
    windows = (
        fields.get(name) for name in ("sliding_window", "attention_chunk_size", "window_size")
    )
    rates = (
        rate
        for name, rate in fields.items()
        if re.search("(?<!summary_first_)(?<!classifier_)(dropout|pdrop)", name)
    )
    delta_chunk = 64 * ("linear_attention" in kinds)  # which the gated delta rule has built in
    # No kernel caps scores, although older releases of transformers name one for Gemma 2.
    attention = None if fields.get("attn_logit_softcapping") else internals.attention_of(text)
    return {
        "query_width": heads * head_width,
        "key_width": key_heads * head_width,
        "heads": heads,
        "layer_input_width": fields.get("hidden_size_per_layer_input") or 0,
        "attention": attention or "eager",
        "takes_other_attention": getattr(parts.base, "is_backend_compatible", bool)(),
        "window": None
        if kinds == {"full_attention"}
        else min((w for w in windows if isinstance(w, int) and w > 0), default=None),
        "has_dropout": any(isinstance(rate, float) and rate > 0 for rate in rates),
        "has_router": "output_router_logits" in fields,
        "is_recurrent": bool(kinds - _NOT_RECURRENT)
        or any(re.match("mamba|ssm|conv_kernel|state_size", name) for name in fields)
        or any(
            isinstance(part, torch.nn.Conv1d) for each in parts.layers for part in each.modules()
        ),
        "chunk": fields.get("chunk_size") or fields.get("mamba_chunk_size") or delta_chunk or 1,
        "caps_logits": bool(fields.get("final_logit_softcapping")),
    }


def describe_model(
    files: ModelFiles, lora: LoraSpec | None, *, needs_weights: bool = True
) -> tuple[Model, PreTrainedModel | None]:
    """The model's facts, and the empty model that they were read from, with its adapters if they
    can be attached."""
    stored = stored_as(files)
    with reading_model(files.name):
        empty = empty_architecture(files)
    summary = summarize(empty.model, files.name, files.layout)
    weights = weight_names(files) if needs_weights or has_weights(files) else []
    facts: dict[str, object] = {
        "commit": files.commit,
        "stored_as": stored,
        "tables": empty.tables,
        "quantizes_experts": empty.quantizes_experts,
        "pickled": any(name.endswith(".bin") for name in weights),
        "lacks_weights": not weights,
    }
    if stored == "mxfp4":
        facts |= {"linear_parameters": 0, "misread_in_4bit": []}
    if not lora:
        return summary.model_copy(update=facts | {"is_tuned_whole": True}), empty.model
    usual, is_tied = empty.adaptable(experts=True), len(empty.tables) == 1

    def is_matched(target: str) -> bool:
        if lora.all_linear or any(named(name, [target]) for name in usual):
            return True
        # PEFT also reaches embeddings and fused experts.
        alone = replace(lora, targets=(target,), experts=False, modules_to_save=())
        return empty_with_adapters(files, alone) is not None

    modules = dict(empty.model.named_modules())
    in_4bit = {module for each in empty.quantizable.values() for module in each.modules()}
    savable = [name for name, each in modules.items() if not in_4bit.intersection(each.modules())]
    facts |= {
        "unmatched_targets": [target for target in lora.targets if not is_matched(target)],
        "unsavable": [
            each
            for each in lora.modules_to_save
            if not any(named(name, [each]) for name in savable)
        ],
        "has_experts": bool(summary.expert_parameters)
        or len(usual) > len(empty.adaptable(experts=False)),
    }
    adapted = _with_adapters(empty, lora)
    # Without weights, a tied head's copy is not the embeddings' copy.
    tied = adapted.get_output_embeddings().parameters() if adapted and is_tied else ()
    parameters = {*adapted.parameters()} - {*tied} if adapted else ()
    facts["adapter_parameters"] = sum(p.numel() for p in parameters if p.requires_grad)
    return summary.model_copy(update=facts), adapted


def with_tokenizer_changes(model: Model, changes: TokenizerChanges) -> Model:
    vocabulary = vocabulary_for(changes.tokens, model.vocabulary)
    of_a_token = model.hidden_size * len(model.tables)
    in_the_adapter = 0 if model.is_tuned_whole else len(changes.tokens)
    changed = {
        "tokenizer_changes": changes,
        "vocabulary": vocabulary,
        "parameters": model.parameters + (vocabulary - model.vocabulary) * of_a_token,
        "adapter_parameters": model.adapter_parameters + in_the_adapter * of_a_token,
    }
    return model.model_copy(update=changed)


def empty_with_adapters(files: ModelFiles, lora: LoraSpec) -> PreTrainedModel | None:
    return _with_adapters(empty_architecture(files), lora)


def _with_adapters(empty: Architecture, lora: LoraSpec) -> PreTrainedModel | None:
    """The model with adapters as PEFT attaches them; None where it cannot, or where TRL would
    refuse the result."""
    try:
        with init_empty_weights():
            adapted = with_adapters(empty, lora)
    except ValueError:
        return None
    return None if isinstance(empty.model.get_output_embeddings(), BaseTunerLayer) else adapted


def longest_packed_row(
    model: PreTrainedModel, context: int | None, has_images: bool = False
) -> int:
    """Up to this many tokens, a row can be decoded on a `PackedCache`.

    That cache knows no window and no recurrent layer, and tells the model each token's position.
    """
    parts = architecture_of(model)
    traits, takes = traits_of(parts), inspect.signature(parts.base.forward).parameters
    is_plain = traits["takes_other_attention"] and not traits["is_recurrent"]
    if has_images and not sees_plainly(parts):
        return 0
    if not is_plain or not takes.keys() >= {"position_ids", "logits_to_keep"}:
        return 0
    # Phi's rotary frequencies change at this length, and `generate` then starts its cache anew.
    turning = getattr(parts.text_config, "original_max_position_embeddings", None)
    return int(min(filter(None, (traits["window"], context, turning)), default=sys.maxsize)) - 1


def values_per_token(model: PreTrainedModel) -> int:
    """A token's keys and values are held twice while the cache grows, beside a layer's outputs."""
    parts = architecture_of(model)
    per_layer = 2 * traits_of(parts)["key_width"]
    return int(2 * per_layer * len(parts.layers) + 24 * parts.text_config.hidden_size)
