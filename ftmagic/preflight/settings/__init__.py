"""Each setting as asked, planned and observed, in one vocabulary so that they can be compared."""

from ftmagic.methods import METHODS
from ftmagic.preflight.settings import in_recipe
from ftmagic.preflight.settings.observed import as_a_trainer_asks, as_observed, as_planned
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts


def describe_settings(recipe: Recipe | None, facts: Facts) -> dict[str, Setting]:
    """The panel's settings. Without a recipe, they are those of the user's own Trainer."""
    if recipe:
        method, asked = METHODS[recipe.method], in_recipe.as_asked(recipe, facts)
    else:
        assert facts.trainer
        method, asked = METHODS[facts.trainer.method], as_a_trainer_asks(facts.trainer, facts)
    if recipe and facts.is_classifier:
        asked = in_recipe.of_a_classifier(recipe, facts, asked)
    planned, observed = as_planned(facts), as_observed(facts)
    for name, setting in asked.items():
        seen, detail = observed.get(name, (None, ""))
        shown = {
            "planned": setting.planned or planned.get(name),
            "observed": seen,
            "detail": detail,
        }
        asked[name] = setting.model_copy(update=shown)
    return method.settings(facts) | asked
