"""Recomputation: what can be asked for, and what really happens."""

from ftmagic.checks.registry import Findings, check, found
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Model, Observed, Plan
from ftmagic.records.wording import listing


@check("checkpointing-impossible", can_be_ignored=False)
def asked_layers_exist(recipe: Recipe, model: Model) -> Findings:
    """Whether the model can recompute the layers that were asked for."""
    asked = recipe.checkpointing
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


@check("gc-silently-off")
def planned_layers_recompute(plan: Plan, observed: Observed) -> Findings:
    """Whether the layers that recompute are the planned ones."""
    count = f"{len(observed.recomputed)} of {observed.layers} layers"
    if observed.recomputed == plan.checkpointed:
        yield found("ok", f"{count} recompute, as planned.")
        return
    yield found(
        "error",
        f"{count} recomputed, and the plan was {len(plan.checkpointed)}.",
        "This architecture does not follow a choice of layers: set `checkpointing: on` or `off`.",
        evidence=f"planned {plan.checkpointed}, observed {observed.recomputed}",
        key="checkpointing",
    )
