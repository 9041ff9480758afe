"""What a method holds beside the step: a reference, and what sampling takes."""

from ftmagic.preflight.planning.memory import bytes_per_value
from ftmagic.recipe.derived import lora_of, option
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Data, Device, Model, Precision, Reference

# Sampling holds a token's logits, their scaled copy, the odds and the noise, all in fp32.
_LOGIT_BYTES = 16


def reference_of(recipe: Recipe, *, continues: bool) -> Reference | None:
    """What the tuned model is kept near to. `continues` is for a run that starts from another."""
    if recipe.method == "sft" or not option(recipe, "beta"):
        return None
    if recipe.method == "dpo" and (
        option(recipe, "precompute_ref_log_probs") or not lora_of(recipe)
    ):
        return "precomputed"
    return "model" if not lora_of(recipe) else "start" if continues else "base"


def held_beside(
    recipe: Recipe, reference: Reference | None, model: Model, device: Device
) -> dict[str, int]:
    is_copied = reference == "model" or (reference not in (None, "base") and lora_of(recipe))
    held = {"reference": 4 * model.trained_parameters} if is_copied else {}
    share = option(recipe, "vllm_gpu_memory_utilization")
    if option(recipe, "use_vllm") and option(recipe, "vllm_mode") == "colocate":
        held["vLLM"] = round(share * device.total_bytes) if isinstance(share, float) else 0
    return held


def sampling_bytes(recipe: Recipe, model: Model, data: Data, precision: Precision) -> int:
    """For one completion: its keys and values, and a layer's work on its prompt."""
    if recipe.method != "grpo" or option(recipe, "use_vllm"):
        return 0
    prompt, width = min(data.longest, data.max_length), bytes_per_value(precision)
    tokens: int = prompt + option(recipe, "max_completion_length")
    # The cache grows by copying, one layer at a time.
    cache = 2 * (model.layers + 1) * (model.key_width or model.hidden_size) * tokens
    return (cache + prompt * 2 * model.layer_width) * width + model.vocabulary * _LOGIT_BYTES
