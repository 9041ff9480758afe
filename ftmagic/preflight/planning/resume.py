"""The plan of a resumed run: the stored one, wherever it still fits."""

from ftmagic.preflight.planning.decide import decide, memory_limit
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.costs import Timing
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Plan
from ftmagic.records.model import Model


def as_begun(recipe: Recipe, device: Device, stored: Plan) -> Recipe:
    """What `auto` chose then is part of the experiment now."""
    kept: dict[str, object] = {"learning_rate": stored.learning_rate, "max_steps": stored.updates}
    kept["trainer"] = recipe.trainer | {"warmup_steps": stored.warmup_updates}
    if can_run(stored.precision, device):
        kept["precision"] = stored.precision
    return recipe.model_copy(update=kept)


def timing_on(device: Device, stored: Plan | None) -> Timing | None:
    return (
        stored.timing if stored and stored.timing and stored.timing.device == device.name else None
    )


def decide_as_timed(
    recipe: Recipe, device: Device, model: Model, data: Data, stored: Plan | None, continues: bool
) -> Plan:
    """What was slower on a device of this kind stays out."""
    timing = timing_on(device, stored) if recipe.fast_path != "off" else None
    plan = decide(recipe, device, model, data, timing.slower if timing else {}, continues=continues)
    return plan.model_copy(update={"timing": timing})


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
    elif stored.device.partition(":")[0] != device.kind:  # each rank has an index of its own
        why = f"the stored one was for {stored.device}"
    elif stored.memory.predicted_bytes > limit:
        why = "the stored one no longer fits"
    else:
        memory = stored.memory.model_copy(update={"limit_bytes": limit})
        reasons = stored.reasons | dict.fromkeys(
            ("precision", "checkpointing"), "as this run began"
        )
        own = {"memory": memory, "reasons": reasons, "device": device.torch_name}
        return stored.model_copy(update=own), None
    begun, continues = as_begun(recipe, device, stored), stored.reference == "start"
    plan = decide_as_timed(begun, device, model, data, stored, continues)
    reasons = plan.reasons | ({"precision": "as this run began"} if keeps_precision else {})
    return plan.model_copy(update={"reasons": reasons}), why
