"""The plan of a resumed run: the stored one, wherever it still fits."""

from ftmagic.preflight.planning.decide import decide, memory_limit
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Plan
from ftmagic.records.model import Model


def as_begun(recipe: Recipe, device: Device, stored: Plan) -> Recipe:
    """What `auto` chose then is part of the experiment now."""
    kept: dict[str, object] = {"learning_rate": stored.learning_rate}
    if can_run(stored.precision, device):
        kept["precision"] = stored.precision
    return recipe.model_copy(update=kept)


def plan_again(
    recipe: Recipe, device: Device, model: Model, data: Data, stored: Plan, is_asked_alike: bool
) -> tuple[Plan, str | None]:
    """The plan, and why it is not the stored one. Another split would round differently."""
    keeps_precision = can_run(stored.precision, device) or recipe.precision != "auto"
    limit = memory_limit(recipe, device)
    if not is_asked_alike:
        why = "the recipe asks for another"
    elif not keeps_precision:
        why = f"this device does not run {stored.precision}"
    elif stored.device != device.torch_name:
        why = f"the stored one was for {stored.device}"
    elif stored.memory.predicted_bytes > limit:
        why = "the stored one no longer fits"
    else:
        memory = stored.memory.model_copy(update={"limit_bytes": limit})
        reasons = stored.reasons | dict.fromkeys(
            ("precision", "checkpointing"), "as this run began"
        )
        return stored.model_copy(update={"memory": memory, "reasons": reasons}), None
    plan = decide(
        as_begun(recipe, device, stored), device, model, data, continues=stored.reference == "start"
    )
    reasons = plan.reasons | ({"precision": "as this run began"} if keeps_precision else {})
    return plan.model_copy(update={"reasons": reasons}), why
