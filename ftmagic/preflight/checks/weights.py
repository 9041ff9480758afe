"""Whether a checkpoint can be trained, known before it is downloaded."""

import re

from ftmagic.messages import code
from ftmagic.preflight.planning.precision import decide_quantization
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Device, Plan
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_QUANTIZED_NAME = re.compile(
    r"([-_.](awq|gptq|fp8|nvfp4|int[48]|w[48]a\d+|[48]bit|dynamic))+$", re.I
)


@check("checkpoint-not-trainable", can_be_ignored=False)
def weights_can_be_trained(recipe: Recipe, model: Model) -> Findings:
    """Whether the checkpoint is GGUF, or already quantized another way than the run's."""
    asked = decide_quantization(recipe, model)
    if model.stored_as is None:
        yield found("ok", "The checkpoint holds unquantized weights.")
    elif not model.stored_in:
        original = _QUANTIZED_NAME.sub("", model.name)
        guess = f", perhaps `{original}`" * bool(model.commit and original != model.name)
        yield found(
            "error",
            f"`{model.name}` is already quantized, as {model.stored_as}. That cannot be undone, "
            "and saving it again does not convert it.",
            f"Name the 16-bit model that it was made from{guess}. It is quantized as it loads.",
            key="model",
        )
    elif asked == model.stored_in:
        yield found("ok", f"The checkpoint is in {model.stored_as}, and is trained as it is.")
    elif (model.stored_as, asked) == ("mxfp4", "none"):
        yield found("ok", "The checkpoint's MXFP4 weights are unpacked as they load.")
    else:
        yield found(
            "error",
            f"`{model.name}` is stored in {model.stored_in[0]} bits.",
            f"Set `quantization: {model.stored_in}`, or name the model that it was made from.",
            key="quantization",
        )


@check("model-unusable", "recipe")
def weights_are_there(model: Model) -> Findings:
    """Whether a model that is only planned for has weights."""
    if model.lacks_weights:
        message = f"`{model.name}` has no weights, so this plan is from its config alone."
        yield found("warning", message, "To train, give a model with `model.safetensors`.")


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
