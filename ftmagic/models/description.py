"""The facts about a model, read from an empty copy that has shapes and no weights."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import get_peft_model
from transformers import PretrainedConfig, PreTrainedModel

from ftmagic.host import internals
from ftmagic.models.architecture import architecture_of, kind_of, load_config, rms_norms
from ftmagic.models.hub import ModelFiles, stored_as, weight_names
from ftmagic.models.libraries import cpu_misreads_4bit
from ftmagic.models.unreadable import reading_model
from ftmagic.records.facts import LoraSpec, Model
from ftmagic.records.tokenizer import TokenizerChanges, vocabulary_for


def summarize(model: PreTrainedModel, name: str) -> Model:
    """From shapes alone, so that an empty model and a loaded one give the same."""
    parts = architecture_of(model)
    text, layers, linears = parts.text_config, parts.layers, parts.linears
    outputs = sum(getattr(module, "nf", None) or module.out_features for module in linears.values())
    named = dict(model.named_parameters())
    adapters = {key: p for key, p in named.items() if ".lora_" in key}
    return Model(
        name=name,
        architecture=type(parts.base).__name__,
        family=getattr(text, "model_type", ""),
        parameters=sum(_values(p) for key, p in named.items() if key not in adapters),
        linear_parameters=sum(_values(module.weight) for module in linears.values()),
        expert_parameters=sum(
            p.numel() for k, p in named.items() if p.dim() == 3 and "expert" in k
        ),
        adapter_parameters=sum(p.numel() for p in adapters.values() if p.requires_grad),
        layers=len(layers),
        hidden_size=getattr(text, "hidden_size", 0),
        layer_width=outputs // max(len(layers), 1),
        vocabulary=len(getattr(parts.embeddings, "weight", ())),
        context=getattr(text, "max_position_embeddings", None),
        supports_checkpointing=getattr(model, "supports_gradient_checkpointing", False),
        misread_in_4bit=last_names(
            key
            for key, module in linears.items()
            if cpu_misreads_4bit(getattr(module, "nx", None) or module.in_features)
        ),
        largest_linear=max((_values(module.weight) for module in linears.values()), default=0),
        has_rms_norms=internals.has_fused_rms_norm() and any(rms_norms(model)),
        **_traits(text),
        linear_names=last_names(linears),
    )


def last_names(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(path.rpartition(".")[2] for path in paths))


def _traits(text: PretrainedConfig) -> dict[str, Any]:
    """What the fast path and the memory plan must know of the layers, as far as a config tells."""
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
    return {
        "query_width": heads * head_width,
        "key_width": key_heads * head_width,
        "attention": internals.attention_of(text) or "eager",
        "window": None
        if kinds == {"full_attention"}
        else min((w for w in windows if isinstance(w, int) and w > 0), default=None),
        "has_dropout": any(isinstance(rate, float) and rate > 0 for rate in rates),
        "has_router": "output_router_logits" in fields,
        "is_recurrent": bool(kinds - {"full_attention", "sliding_attention", "chunked_attention"})
        or any(re.match("mamba|ssm|conv_kernel|state_size", name) for name in fields),
        "caps_logits": bool(fields.get("final_logit_softcapping")),
    }


def describe_model(
    files: ModelFiles, lora: LoraSpec | None
) -> tuple[Model, PreTrainedModel | None]:
    """Also the empty model that it was read from, with its adapters if they can be attached."""
    stored = stored_as(files)
    with reading_model(files.name):
        model = _empty_model(files)
    linears, summary = architecture_of(model).linears, summarize(model, files.name)
    from_the_files = {
        "commit": files.commit,
        "stored_as": stored,
        "tables": architecture_of(model).tables,
        "pickled": weight_names(files)[0].endswith(".bin"),
    }
    if not lora:
        return summary.model_copy(update=from_the_files | {"is_tuned_whole": True}), model

    def is_matched(target: str) -> bool:
        if lora.all_linear or any(f".{name}".endswith(f".{target}") for name in linears):
            return True
        # PEFT also reaches embeddings and fused experts.
        return empty_with_adapters(files, replace(lora, targets=(target,))) is not None

    adapted = _with_adapters(model, lora)
    parameters = adapted.parameters() if adapted else ()
    from_the_recipe = {
        "adapter_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "unmatched_targets": [target for target in lora.targets if not is_matched(target)],
    }
    return summary.model_copy(update=from_the_files | from_the_recipe), adapted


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
    return _with_adapters(_empty_model(files), lora)


def _empty_model(files: ModelFiles) -> PreTrainedModel:
    config = load_config(files.folder, files.is_trusted)
    return kind_of(config).empty(config, files.is_trusted)


def _with_adapters(empty: PreTrainedModel, lora: LoraSpec) -> PreTrainedModel | None:
    """As PEFT itself attaches them; None where it cannot, or where TRL would refuse the result."""
    head = empty.get_output_embeddings()
    try:
        with init_empty_weights():
            adapted = get_peft_model(empty, architecture_of(empty).lora_config(lora))
    except ValueError:
        return None
    return adapted if empty.get_output_embeddings() is head else None


def _values(parameter: torch.Tensor) -> int:
    """A 4-bit weight packs two into a byte."""
    state = getattr(parameter, "quant_state", None)
    return int(state.shape.numel() if state else parameter.numel())
