"""The fields under `trainer:`."""

from ftmagic.recipe.derived import method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.trainer_keys import INERT_FIELDS, OWNED_FIELDS
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import TrainerOptions


@check("trainer-field", can_be_ignored=False)
def fields_are_valid(recipe: Recipe, options: TrainerOptions) -> Findings:
    """Whether each field under `trainer` exists in the installed TRL, and is the user's to set."""
    config = f"`{method_of(recipe).trl_name('Config')}` in TRL {options.trl_version}"
    for name in recipe.trainer:
        key = f"trainer.{name}"
        if name in OWNED_FIELDS:
            yield found("error", f"`{key}` is set by ftmagic.", OWNED_FIELDS[name], key=key)
        elif name in options.unknown:
            fix = options.unknown[name] or "Remove it, or look up its present name."
            yield found("error", f"`{name}` is not a field of {config}.", fix, key=key)
        elif name in options.invalid:
            message = f"`{key}` is refused: {options.invalid[name]}"
            yield found("error", message, "Correct it, or remove it.", key=key)
    if reason := options.invalid.get(""):
        message = f"{config} refuses the fields under `trainer`: {reason}"
        yield found("error", message, "Correct them, or remove them.", key="trainer")


@check("trainer-field-inert")
def fields_take_effect(recipe: Recipe, data: Data) -> Findings:
    """Whether each field under `trainer` has an effect."""
    for name in recipe.trainer:
        reason = INERT_FIELDS.get(name)
        if name.startswith("eval_") and not data.eval_rows:
            reason = "there is no evaluation set"
        if reason:
            key = f"trainer.{name}"
            yield found("warning", f"`{key}` has no effect: {reason}.", "Remove it.", key=key)
