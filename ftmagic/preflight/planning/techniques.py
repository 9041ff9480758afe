"""Which techniques of the fast path are known beforehand not to be exact here, and why."""

from collections.abc import Mapping

from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.costs import TECHNIQUES, Technique
from ftmagic.records.facts import Data, Device, Model

_OWN_LOSS = (
    "label_smoothing_factor",
    "use_liger_kernel",
    "neftune_noise_alpha",
    "padding_free",
    "use_weighting",
)


def choose_techniques(
    recipe: Recipe, device: Device, model: Model, data: Data, refused: Mapping[Technique, str]
) -> tuple[list[Technique], dict[Technique, str]]:
    """Those to use, and those left out with the reason. One that has no use here is in neither."""
    fuses_norms = device.kind == "cuda" and model.has_rms_norms
    useful = [each for each in TECHNIQUES if each != "fused_norms" or fuses_norms]
    against = with_dependents({**_obstacles(recipe, model, data), **refused})
    left_out = {each: why for each, why in against.items() if each in useful}
    return [each for each in useful if each not in left_out], left_out


def _obstacles(recipe: Recipe, model: Model, data: Data) -> dict[Technique, str]:
    if recipe.fast_path == "off":
        return dict.fromkeys(TECHNIQUES, "as asked")
    if recipe.trainer.get("torch_compile"):
        return dict.fromkeys(TECHNIQUES, "`torch_compile` is set")
    if recipe.strategy != "ddp" and recipe.devices != 1:
        return dict.fromkeys(TECHNIQUES, "the model is sharded")
    found: dict[Technique, str] = {}
    method, lora = method_of(recipe), lora_of(recipe)
    drops = method.has_dropout
    rate = drops and lora and lora.dropout
    if not lora:
        found |= dict.fromkeys(
            ("fused_lora", "fused_norms", "labelled_head"), "every weight is trained"
        )
    if recipe.trainer.get("use_liger_kernel"):
        found["fused_norms"] = "`use_liger_kernel` is left to TRL"
    if recipe.quantization == "8bit":
        found |= dict.fromkeys(("fused_lora", "packing"), "8-bit products round by the batch")
    if rate:
        found["fused_lora"] = "the adapters have dropout"
    if rate or (drops and model.has_dropout):
        found["shared_prefix"] = "dropout must differ from row to row"
    if model.window and min(data.longest, data.max_length) > model.window:
        found["packing"] = f"rows are longer than the sliding window of {model.window:,}"
    if model.attention != "sdpa":
        found["packing"] = "this model has attention of its own"
    if model.is_recurrent:
        found["packing"] = "recurrent layers would carry one row into the next"
    field = next((name for name in _OWN_LOSS if recipe.trainer.get(name)), None)
    if field or model.has_router:
        why = f"`{field}` is left to TRL" if field else "the router's loss is left to TRL"
        found |= {"labelled_head": why, "packing": why}
    return with_dependents(found | method.stock_only())


def with_dependents(left_out: dict[Technique, str]) -> dict[Technique, str]:
    return left_out | ({"shared_prefix": left_out["packing"]} if "packing" in left_out else {})
