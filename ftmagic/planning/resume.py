"""The plan of a resumed run: the stored one, wherever it still fits."""

from ftmagic.planning.decide import decide
from ftmagic.planning.precision import can_run
from ftmagic.recipe.schema import Recipe
from ftmagic.records.facts import Data, Device, Model, Plan


def plan_again(
    recipe: Recipe, device: Device, model: Model, data: Data, stored: Plan, is_asked_alike: bool
) -> tuple[Plan, str | None]:
    """The plan, and why it is not the stored one. Another split would round differently."""
    keeps_precision = can_run(stored.precision, device) or recipe.precision != "auto"
    if not is_asked_alike:
        why = "the recipe asks for another"
    elif not keeps_precision:
        why = f"this device does not run {stored.precision}"
    elif stored.device != device.torch_name:
        why = f"the stored one was for {stored.device}"
    elif stored.memory.predicted_bytes > device.free_bytes:
        why = "the stored one no longer fits"
    else:
        memory = stored.memory.model_copy(update={"limit_bytes": device.free_bytes})
        reasons = stored.reasons | dict.fromkeys(
            ("precision", "checkpointing"), "as this run began"
        )
        return stored.model_copy(update={"memory": memory, "reasons": reasons}), None
    # What `auto` chose then is part of the experiment now.
    kept = {"learning_rate": stored.learning_rate, "precision": stored.precision}
    if not keeps_precision:
        del kept["precision"]
    plan = decide(recipe.model_copy(update=kept), device, model, data)
    reasons = plan.reasons | ({"precision": "as this run began"} if keeps_precision else {})
    return plan.model_copy(update={"reasons": reasons}), why
