"""Whether a checkpoint can be trained, known before it is downloaded."""

from ftmagic.preflight.planning.decide import decide_quantization
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Device, Model, Plan
from ftmagic.records.trainer import OwnTrainer
from ftmagic.records.wording import code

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


@check("4bit-misread")
def widths_suit_the_cpu(
    model: Model, device: Device, plan: Plan | None = None, trainer: OwnTrainer | None = None
) -> Findings:
    """Whether bitsandbytes unpacks 4-bit layers of this model's widths rightly on this CPU."""
    is_4bit = trainer.quantized_compute if trainer else plan and plan.quantization == "4bit"
    if is_4bit and device.kind == "cpu" and model.misread_in_4bit:
        yield found(
            "error",
            f"On this CPU, bitsandbytes unpacks {code(model.misread_in_4bit)} wrongly, since their "
            "inputs are no multiple of 64 wide. The adapter would be trained on other weights.",
            "Set `quantization: none`, or train on a GPU.",
            in_code="Load the model without 4-bit quantization, or train on a GPU.",
            key="quantization",
        )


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
