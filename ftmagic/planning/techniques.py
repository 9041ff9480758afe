"""Which techniques of the fast path are known beforehand not to be exact here, and why."""

from ftmagic.recipe.schema import Recipe
from ftmagic.records.costs import TECHNIQUES, Technique
from ftmagic.records.facts import Data, Model

_OWN_LOSS = ("label_smoothing_factor", "use_liger_kernel", "neftune_noise_alpha", "padding_free")


def obstacles(recipe: Recipe, model: Model, data: Data) -> dict[Technique, str]:
    if recipe.fast_path == "off":
        return dict.fromkeys(TECHNIQUES, "as asked")
    if recipe.trainer.get("torch_compile"):
        return dict.fromkeys(TECHNIQUES, "`torch_compile` is set")
    found: dict[Technique, str] = {}
    if recipe.lora.dropout:
        found["fused_lora"] = "the adapters have dropout"
    if recipe.lora.dropout or model.has_dropout:
        found["shared_prefix"] = "dropout must differ from row to row"
    if model.window and min(data.longest, data.max_length) > model.window:
        found["packing"] = f"rows are longer than the sliding window of {model.window:,}"
    if model.attention != "sdpa":
        found["packing"] = "this model has attention of its own"
    if model.is_recurrent:
        found["packing"] = "recurrent layers would carry one row into the next"
    field = next((name for name in _OWN_LOSS if recipe.trainer.get(name)), None)
    field = field or ("loss_type" if recipe.trainer.get("loss_type", "nll") != "nll" else None)
    if field or model.has_router:
        why = f"`{field}` is left to TRL" if field else "the router's loss is left to TRL"
        found |= {"labelled_head": why, "packing": why}
    return with_dependents(found)


def with_dependents(left_out: dict[Technique, str]) -> dict[Technique, str]:
    return left_out | ({"shared_prefix": left_out["packing"]} if "packing" in left_out else {})
