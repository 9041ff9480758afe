"""Where the split of an update into micro-batches changes what is learnt, beyond rounding."""

from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Model

_MIXING_LOSSES = ("aot", "aot_unpaired", "sft")


def split_effects(recipe: Recipe, model: Model) -> list[str]:
    lora, losses = lora_of(recipe), recipe.trainer.get("loss_type")
    causes = {
        "sampling draws other completions": recipe.method == "grpo",
        "8-bit layers scale by the batch": recipe.quantization == "8bit",
        "dropout draws other masks": model.has_dropout or (lora and lora.dropout),
        "NEFTune draws other noise": recipe.trainer.get("neftune_noise_alpha"),
        "the router's balancing loss is taken over each micro-batch": model.has_router,
        "this loss mixes the pairs of a micro-batch": any(
            each in _MIXING_LOSSES for each in (losses if isinstance(losses, list) else [losses])
        ),
    }
    return [cause for cause, holds in causes.items() if holds]
