"""Gradient checkpointing and the fast path: what can be asked for, and what really happens."""

from ftmagic.messages import listing
from ftmagic.preflight.settings.observed import agreement
from ftmagic.recipe.derived import checkpointing_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.costs import SPEEDUPS, TECHNIQUES, Comparison
from ftmagic.records.facts import Device, Observed, Plan
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer


@check("checkpointing-impossible", can_be_ignored=False)
def asked_layers_exist(recipe: Recipe, model: Model) -> Findings:
    """Whether the model can recompute the layers that were asked for."""
    asked, _ = checkpointing_of(recipe)
    if asked not in ("auto", "off", ()) and not model.supports_checkpointing:
        message = f"{model.architecture} does not support checkpointing."
        yield found("error", message, "Set `checkpointing: off`.", key="checkpointing")
    elif isinstance(asked, tuple) and (absent := [i for i in asked if i >= model.layers]):
        yield found(
            "error",
            f"This model has no layer {listing(absent, 'or')}.",
            f"Its layers are numbered 0 to {model.layers - 1}.",
            key="checkpointing",
        )


@check("offload-needs-cuda")
def offloading_has_a_gpu(recipe: Recipe, device: Device) -> Findings:
    """Whether there is a CUDA GPU to offload activations from."""
    if checkpointing_of(recipe)[1] and device.kind != "cuda":
        yield found(
            "fixed",
            f"Offloading moves activations from a CUDA GPU to the host, and {device.name} trains. "
            "Gradient checkpointing goes on without it.",
            key="checkpointing",
        )


@check("gc-silently-off", "recipe")
def planned_layers_recompute(plan: Plan, observed: Observed) -> Findings:
    """Whether the layers that should recompute do."""
    count = f"{len(observed.recomputed)} of {observed.layers} layers"
    if observed.recomputed == plan.checkpointed:
        yield found("ok", f"{count} are checkpointed, as planned.")
        return
    yield found(
        "error",
        f"{count} were checkpointed, and the plan was {len(plan.checkpointed)}.",
        "This architecture does not follow a choice of layers: set `checkpointing: on` or `off`.",
        evidence=f"planned {plan.checkpointed}, observed {observed.recomputed}",
        key="checkpointing",
    )


@check("checkpointing-impossible", can_be_ignored=False)
def options_can_run(trainer: OwnTrainer, model: Model, device: Device) -> Findings:
    """Whether the model can recompute the layers that were asked for."""
    asked = trainer.checkpointing
    if asked.will_enable and not model.supports_checkpointing:
        message = f"{model.architecture} does not support checkpointing."
        yield found("error", message, f"Pass `{asked.field}=False`.")
    elif asked.offload and device.kind == "cpu":
        yield found(
            "error",
            "Offloading moves activations from a GPU to pinned host memory, and crashes on a CPU.",
            "Remove `activation_offloading`, and `offload` from the checkpointing options.",
        )


@check("gc-silently-off")
def flagged_layers_recompute(trainer: OwnTrainer, plan: Plan, observed: Observed) -> Findings:
    """Whether the layers that should recompute do."""
    asked, count = trainer.checkpointing, f"{len(observed.recomputed)} of {observed.layers} layers"
    if not set(plan.checkpointed) - set(observed.recomputed):
        if plan.checkpointed:
            yield found("ok", f"{count} are checkpointed, as the arguments say.")
    elif not asked.will_enable:
        yield found(
            "warning",
            f"`gradient_checkpointing` reads True, but {count} are checkpointed. transformers "
            f"reads `{asked.field}`, and copies the old name only while the arguments are built.",
            f"Set `trainer.args.{asked.field} = True`.",
        )
    elif observed.without_gradient.count <= observed.trainable_tensors / 2:
        yield found(
            "warning",
            f"The flag reads on, but {count} are checkpointed, so it saves less than it should.",
            "Layers are checkpointed only in train mode, and where a gradient passes through them.",
        )


@check("gc-silently-on")
def other_layers_do_not(trainer: OwnTrainer, plan: Plan, observed: Observed) -> Findings:
    """Whether layers recompute that the arguments, or an earlier choice, had left out."""
    asked, count = trainer.checkpointing, f"{len(observed.recomputed)} of {observed.layers} layers"
    if set(observed.recomputed) - set(plan.checkpointed):
        cause = (
            f"transformers reads `{asked.field}`, which is True"
            if asked.will_enable
            else "It was switched on in the model, as `prepare_model_for_kbit_training` does, and "
            "a trainer never switches it off"
        )
        off = (
            f"set `trainer.args.{asked.field} = False`"
            if asked.will_enable
            else "call `trainer.model.gradient_checkpointing_disable()`"
        )
        yield found(
            "warning",
            f"`gradient_checkpointing` reads False, but {count} are checkpointed. {cause}.",
            f"That saves memory and costs time. To stop it, {off}.",
        )
    elif asked.on_model and len(asked.on_model) < len(observed.recomputed):
        yield found(
            "warning",
            f"{len(asked.on_model)} layers were chosen on the model, but `train()` replaces that "
            f"choice, and {count} are checkpointed.",
            f"Pass `{asked.field}=False` to keep the choice.",
        )
    else:
        yield found("ok", "No layer is checkpointed without being asked.")


@check("gc-options-ignored")
def options_are_read(trainer: OwnTrainer) -> Findings:
    """Whether checkpointing's options were assigned too late to be read."""
    if trainer.checkpointing.options_ignored:
        yield found(
            "warning",
            "`gradient_checkpointing_kwargs` was assigned after the arguments were built, and "
            "transformers no longer reads that name.",
            f"Assign `trainer.args.{trainer.checkpointing.field}_kwargs` instead.",
        )


@check("gc-function-replaced")
def torchs_own_function(trainer: OwnTrainer) -> Findings:
    """Whether another library has replaced torch's checkpoint function."""
    if trainer.checkpointing.is_active and (module := trainer.checkpointing.function_from):
        yield found(
            "warning",
            f"`{module}` has replaced torch's checkpoint function for this whole process, so "
            "`use_reentrant` may not be heeded.",
            "If this model is not meant to use it, restart the kernel and do not import it.",
        )


@check("fast-path-differs")
def gradients_are_the_stock_ones(comparison: Comparison, plan: Plan) -> Findings:
    """Whether the fast path gives the stock path's loss and gradients on this model."""
    for technique, why in comparison.refused.items():
        yield found(
            "fixed", f"Left one technique out of the fast path ({TECHNIQUES[technique]}): {why}."
        )
    if comparison.difference is not None:
        closeness = agreement(comparison.difference, plan.precision)
        yield found("ok", f"Loss and gradients are {closeness}.")


@check("speedup-failed")
def failed_speedups_are_told(failed_speedups: dict[str, str]) -> Findings:
    """Whether a speed-up failed, and the run went on without it."""
    for name, error in failed_speedups.items():
        message = f"A speed-up failed ({SPEEDUPS[name]}), so the run goes on without it."
        yield found("fixed", message, evidence=error)
