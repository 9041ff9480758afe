"""Where gradient accumulation changes what is learnt, beyond rounding."""

from ftmagic.preflight.planning.precision import decide_quantization
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.model import Model


def accumulation_effects(recipe: Recipe, model: Model) -> list[str]:
    lora = lora_of(recipe)
    causes = {
        "8-bit layers scale by the batch": decide_quantization(recipe, model) == "8bit",
        "dropout draws other masks": model.has_dropout or (lora and lora.dropout),
        "NEFTune draws other noise": recipe.trainer.get("neftune_noise_alpha"),
        "the router's balancing loss is taken over each micro-batch": model.has_router,
    }
    return [*method_of(recipe).accumulation_effects(), *(c for c, holds in causes.items() if holds)]
