"""Where the adapters go, as PEFT's config."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ftmagic.host import internals
from ftmagic.models.architecture import Architecture, Flat
from ftmagic.models.embeddings import show_the_heads_bias
from ftmagic.records.model import LoraSpec

# What an expert's layers were called while each expert was a module of its own.
_OF_AN_EXPERT = ("gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3")


def with_adapters(
    parts: Architecture, lora: LoraSpec, token_ids: Sequence[int] = (), commit: str | None = None
) -> PreTrainedModel:
    """Experts that are in 4 bits already are found by their parametrizations."""
    fields = lora_fields(parts, lora, token_ids)
    adapted = get_peft_model(parts.model, LoraConfig(**fields), revision=commit)
    if _expert_weights(parts) and not isinstance(parts, Flat):
        # PEFT shortens them to names that it would take for the experts' when it loads them.
        adapted.peft_config["default"].target_modules = fields["target_modules"]
    show_the_heads_bias(adapted)
    return adapted


@contextmanager
def second_adapter_alike(model: Any) -> Iterator[None]:
    """Around TRL's copying of the adapter for a reference, so that the copy has the same layers."""
    if not (config := getattr(model, "peft_config", {}).get("default")):
        yield
        return
    modules, parameters = config.target_modules, config.target_parameters
    # PEFT looks for packed weights by their path under the first adapter.
    config.target_parameters = parameters and list(parameters) + [
        f"{path}.{name}"
        for path, module in model.get_base_model().named_modules()
        if path.endswith(".base_layer")
        for name in getattr(module, "parametrizations", ())
    ]
    try:
        with internals.lora_targets_as_written():
            yield
    finally:
        for each in model.peft_config.values():
            each.target_modules, each.target_parameters = modules, parameters


def lora_fields(parts: Architecture, lora: LoraSpec, token_ids: Sequence[int]) -> dict[str, Any]:
    """The fields of PEFT's config, without those that keep PEFT's default."""
    tables = [name for name in parts.tables if not lora.trains(name)]
    is_tied = len(parts.tables) == 1
    shares_a_table = is_tied and (not tables or lora.trains("lm_head"))
    trains_rows = token_ids and tables and not shares_a_table
    modules, parameters = _targets(parts, lora)
    optional = {
        "target_parameters": parameters,
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
        "modules_to_save": list(lora.modules_to_save),
        "ensure_weight_tying": shares_a_table,
        "trainable_token_indices": trains_rows and {name: list(token_ids) for name in tables},
        # GPT-2 stores its weights transposed, unless 4-bit loading has replaced those layers.
        "fan_in_fan_out": any(isinstance(each, Conv1D) for each in parts.linears.values()),
    }
    return {
        "task_type": "CAUSAL_LM",
        "r": lora.r,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": modules,
    } | {name: value for name, value in optional.items() if value}


def named(path: str, names: Iterable[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _targets(parts: Architecture, lora: LoraSpec) -> tuple[str | list[str], list[str]]:
    """The modules, and the weights of fused experts."""
    as_written = "all-linear" if lora.all_linear else list(lora.targets)
    linears, fused = parts.linears, _expert_weights(parts)
    usual = parts.adaptable(experts=lora.experts) | (parts.vision_linears if lora.vision else {})
    if isinstance(parts, Flat) or (usual.keys() == linears.keys() and not fused):
        return as_written, []
    if lora.all_linear:
        return list(usual), fused * lora.experts
    modules, on_experts = list[str](), lora.experts
    for target in lora.targets:
        # A name that the language model has means its layers. Any other is asked for by name.
        found = [name for name in usual if named(name, [target])]
        if not found and fused and target in _OF_AN_EXPERT:
            on_experts = True
        else:
            modules += found or [name for name in linears if named(name, [target])] or [target]
    return modules, fused * on_experts


def _expert_weights(parts: Architecture) -> list[str]:
    packed = [
        f"{path}.{name}"
        for path, module in parts.model.named_modules()
        if "Experts" in type(module).__name__
        for name in getattr(module, "parametrizations", ())
    ]
    return sorted([*parts.fused_experts, *packed])
