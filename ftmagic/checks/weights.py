"""Whether a checkpoint can be trained, known before it is downloaded."""

from ftmagic.checks.registry import Findings, check, found
from ftmagic.planning.decide import decide_quantization
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Model

TRAINABLE_AS_STORED = "bitsandbytes nf4"


@check("checkpoint-not-trainable", can_be_ignored=False)
def weights_can_be_trained(recipe: Recipe, model: Model) -> Findings:
    """Whether the checkpoint is GGUF, or already quantized another way than the run's."""
    if model.stored_as is None:
        yield found("ok", "The checkpoint holds unquantized weights.")
    elif model.stored_as != TRAINABLE_AS_STORED:
        yield found(
            "error",
            f"`{model.name}` is already quantized, as {model.stored_as}. That cannot be undone, "
            "and saving it again does not convert it.",
            "Name the 16-bit model that it was made from. It is quantized as it loads.",
            key="model",
        )
    elif decide_quantization(recipe) != "4bit":
        fix = "Set `quantization: 4bit`, or name the 16-bit model that it was made from."
        yield found("error", f"`{model.name}` is stored in 4 bits.", fix, key="quantization")
    else:
        yield found("ok", "The checkpoint is already NF4, and is trained as it is.")


@check("pickle-weights", "recipe")
def weights_are_safetensors(model: Model) -> Findings:
    """Whether the weights come only as pickle files."""
    if model.pickled:
        yield found(
            "warning",
            f"`{model.name}` has its weights only as pickle files, a format that can carry code. "
            "torch is told to read nothing but tensors from them.",
            "Prefer a copy or a `revision` with `model.safetensors`.",
            key="model",
        )
