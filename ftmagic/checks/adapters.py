"""Whether the adapters exist and learn."""

from ftmagic.checks.registry import Findings, check, found
from ftmagic.records.facts import Model, Observed
from ftmagic.records.wording import code, did_you_mean


@check("lora-targets-unmatched", can_be_ignored=False)
def targets_match(model: Model) -> Findings:
    """Whether each LoRA target names a layer of the model."""
    for target in model.unmatched_targets:
        yield found(
            "error",
            f"`{target}` is not a layer that can take an adapter in {model.architecture}.",
            f"{did_you_mean(target, model.linear_names)} Use `targets: all-linear`, or choose "
            f"from {code(model.linear_names)}.".lstrip(),
            key="lora.targets",
        )
    if not model.unmatched_targets:
        yield found("ok", "Every LoRA target matches a layer.")


@check("gc-no-grads")
def adapters_get_gradients(observed: Observed) -> Findings:
    """Whether every adapter gets a gradient."""
    lacking, total = observed.without_gradient, observed.trainable_tensors
    if not lacking:
        yield found("ok", f"All {total} adapter tensors get a gradient.")
        return
    yield found(
        "error" if lacking.count == total else "warning",
        f"{lacking.count} of {total} adapter tensors got no gradient.",
        "Text does not pass through those layers, as in a vision tower or a rarely chosen "
        "expert. Leave them out with `lora: {targets: [...]}`.",
        evidence=lacking,
    )


@check("adapter-frozen")
def adapters_move(observed: Observed) -> Findings:
    """Whether every adapter that gets a gradient changes within two steps."""
    still, total = observed.unmoved, observed.trainable_tensors
    if observed.not_finite:
        return  # the overflow is the cause, and has its own finding
    if still.count <= observed.without_gradient.count < total:
        yield found("ok", f"{total - still.count} adapter tensors moved in two steps.")
        return
    yield found(
        "error",
        f"{still.count} of {total} adapter tensors did not change in two steps.",
        "Raise `learning_rate`, and check the optimizer's fields under `trainer`.",
        evidence=still,
        key="learning_rate",
    )
