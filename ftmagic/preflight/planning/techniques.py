"""Which techniques of the fast path, and which gradient accumulation, would not be exact here."""

from collections.abc import Mapping

from ftmagic.preflight.planning.precision import decide_quantization
from ftmagic.recipe.derived import is_sharded, lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.costs import IN_THE_LAYERS, ON_PACKED_ROWS, TECHNIQUES, Technique
from ftmagic.records.data import Data
from ftmagic.records.facts import Device
from ftmagic.records.model import Model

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
    """The techniques to use, and those left out with the reason.

    One that has no use here is in neither.
    """
    on_cuda = {
        "fused_norms": model.has_rms_norms,
        "fused_swiglu": model.has_swiglu,
        "varlen_attention": model.attention == "sdpa" and not model.has_dropout,
    }
    useful = [t for t in TECHNIQUES if t not in on_cuda or (on_cuda[t] and device.kind == "cuda")]
    if not data.images:
        useful.remove("image_features")
    against = with_dependents({**_obstacles(recipe, model, data), **refused})
    if model.has_router and "labelled_head" in against:
        against.setdefault("shared_prefix", "TRL's loss for the router would count it once")
    left_out = {each: why for each, why in against.items() if each in useful}
    return [each for each in useful if each not in left_out], left_out


def _obstacles(recipe: Recipe, model: Model, data: Data) -> dict[Technique, str]:
    if recipe.fast_path == "off":
        return dict.fromkeys(TECHNIQUES, "as asked")
    if recipe.trainer.get("torch_compile"):
        return dict.fromkeys(TECHNIQUES, "`torch_compile` is set")
    if is_sharded(recipe):
        return dict.fromkeys(TECHNIQUES, "the model is sharded")
    found: dict[Technique, str] = {}
    method, lora = method_of(recipe), lora_of(recipe)
    drops = method.has_dropout
    rate = drops and lora and lora.dropout
    if not lora:
        found |= dict.fromkeys((*IN_THE_LAYERS, "labelled_head"), "every weight is trained")
    if recipe.trainer.get("use_liger_kernel"):
        found |= dict.fromkeys(("fused_norms", "fused_swiglu"), "`use_liger_kernel` is left to TRL")
    if lora and lora.use_dora:
        found["fused_lora"] = "DoRA is left to PEFT"
    if lora and any(map(lora.trains, ("lm_head", *model.tables[-1:]))):
        found["labelled_head"] = "the head is trained"
    if decide_quantization(recipe, model) == "8bit":
        found |= dict.fromkeys(("fused_lora", "packing"), "8-bit products round by the batch")
    if rate:
        found["fused_lora"] = "the adapters have dropout"
    if rate or (drops and model.has_dropout):
        found["shared_prefix"] = "dropout must differ from row to row"
    if model.attention != "sdpa" and (model.has_dropout or not model.takes_other_attention):
        found["packing"] = "this model has attention of its own"
    if model.is_recurrent:
        found["packing"] = "recurrent layers would carry one row into the next"
    if data.images and model.tower and not model.tower.is_plain:
        found["packing"] = "this model gives an image's tokens a mask or positions of their own"
    if lora and lora.vision:
        found["image_features"] = "the tower is trained"
    if field := next((name for name in _OWN_LOSS if recipe.trainer.get(name)), None):
        found |= dict.fromkeys(("labelled_head", "packing"), f"`{field}` is left to TRL")
    return with_dependents(found | method.stock_only())


def with_dependents(left_out: dict[Technique, str]) -> dict[Technique, str]:
    if "packing" not in left_out:
        return left_out
    return left_out | dict.fromkeys(ON_PACKED_ROWS, left_out["packing"])


def accumulation_effects(recipe: Recipe, model: Model) -> list[str]:
    lora = lora_of(recipe)
    causes = {
        "8-bit layers scale by the batch": decide_quantization(recipe, model) == "8bit",
        "dropout draws other masks": model.has_dropout or (lora and lora.dropout),
        "NEFTune draws other noise": recipe.trainer.get("neftune_noise_alpha"),
        "the router's balancing loss is taken over each micro-batch": model.has_router,
    }
    return [*method_of(recipe).accumulation_effects(), *(c for c, holds in causes.items() if holds)]
