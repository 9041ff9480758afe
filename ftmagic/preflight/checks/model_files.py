"""Whether a checkpoint can be trained, and its tokenizer and template can carry the rows."""

import re

from ftmagic.messages import code, counted
from ftmagic.preflight.planning.precision import decide_quantization
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found, harmful_rows
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Plan, Route
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_QUANTIZED_NAME = re.compile(
    r"([-_.](awq|gptq|fp8|nvfp4|int[48]|w[48]a\d+|[48]bit|dynamic))+$", re.I
)


@check("no-chat-template", "recipe")
def has_a_template(data: Data, model: Model) -> Findings:
    """Whether the tokenizer has a chat template, where the rows are conversations."""
    if data.conversations and not data.template.own:
        yield found(
            "fixed",
            f"{model.name} has no chat template, so turns are written as `User:` and "
            f"`Assistant:`, and answers end on `{data.template.stop_token}`. That template is "
            "saved with the adapter.",
            "For tools or reasoning, add `chat_template: chatml`. An instruct model usually needs "
            "fewer rows.",
        )


@check("template-rejects-roles", "recipe")
def template_accepts_the_turns(data: Data) -> Findings:
    """Whether the chat template accepts every row."""
    if folded := data.having("system_folded"):
        yield found(
            "fixed",
            "This template cannot train with a system turn, so the system prompt opens the "
            f"first user turn, in {counted(folded.count, 'row')} and in `generate`.",
        )
    if rejected := data.having("rejected"):
        yield found(
            "error",
            f"The chat template refuses {counted(rejected.count, 'row')}.",
            "Reorder or merge their turns as it asks; or add `chat_template: chatml`, which takes "
            "any order; or leave those rows out with `ignore: [template-rejects-roles]`.",
            evidence=rejected,
        )
    elif data.conversations:
        yield found("ok", "The chat template accepts every row.")


@check("template-drops-turns")
def template_keeps_the_turns(data: Data) -> Findings:
    """Whether every turn, tool call and tool list appears in what the template writes."""
    if lost := data.having("turn_lost"):
        yield found(
            "error",
            f"The chat template silently drops part of {counted(lost.count, 'row')}, so the model "
            "would never see it.",
            "Add the line `chat_template: chatml`, which carries tools and reasoning. Or leave "
            "those rows out with `ignore: [template-drops-turns]`.",
            in_code="Choose a model whose template carries it, or leave those rows out.",
            evidence=lost,
        )
    elif data.conversations:
        yield found("ok", "Every turn appears in what the template writes.")


@check("prompt-prefix-mismatch")
def prompts_match_their_use(data: Data, route: Route) -> Findings:
    """Whether an answer follows the same prompt in training as in use."""
    if differing := data.having("prompt_differs"):
        yield found(
            "error" if route == "recipe" else "warning",
            f"In {counted(differing.count, 'row')} the template writes the prompt one way before "
            "an answer, and another way when it asks for one.",
            "Reasoning models expect reasoning in each answer: add it, switch thinking off in "
            "`template_options`, or choose the model's instruct variant.",
            in_code="Reasoning models expect reasoning in each answer: add it, or give training "
            "and use the same `chat_template_kwargs`.",
            evidence=differing,
        )
    elif data.conversations:
        yield found("ok", "Prompts are written the same in training and in use.")


@check("double-bos")
def one_bos(data: Data, route: Route) -> Findings:
    """Whether any row starts with two BOS tokens."""
    if (doubled := data.having("double_bos")) and route == "recipe":
        which = "in which the BOS token is doubled"
        yield harmful_rows(data, "double_bos", which, "Remove it from their text.")
    elif doubled:
        yield found(
            "warning",
            f"The BOS token is doubled in {counted(doubled.count, 'row')}.",
            "The text already has the template's, and the tokenizer adds another. Give the trainer "
            "`messages`, or tokenize with `add_special_tokens=False`.",
            evidence=doubled,
        )
    else:
        yield found("ok", "No row starts with two BOS tokens.")


@check("special-tokens-in-text", "recipe")
def turns_hold_no_control_tokens(data: Data) -> Findings:
    """Whether the text of a turn spells one of the model's special tokens."""
    if data.having("special_in_text"):
        which = "whose text spells a special token, which the model reads as that token"
        fix = "Remove it: the template adds the tokens around each turn."
        yield harmful_rows(data, "special_in_text", which, fix)


@check("checkpoint-not-trainable", can_be_ignored=False)
def weights_can_be_trained(recipe: Recipe, model: Model) -> Findings:
    """Whether the checkpoint is GGUF, or already quantized another way than the run's."""
    asked = decide_quantization(recipe, model)
    if model.stored_as is None:
        yield found("ok", "The checkpoint holds unquantized weights.")
    elif not model.stored_in:
        original = _QUANTIZED_NAME.sub("", model.name)
        guess = f", perhaps `{original}`" if model.commit and original != model.name else ""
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
