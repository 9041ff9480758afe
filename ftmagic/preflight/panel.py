"""All that the panel says of a recipe, from the facts that are known so far."""

from collections.abc import Mapping

from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.settings import describe_settings
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.records.events import Preflight
from ftmagic.records.facts import Facts


def preflight_of(recipe: Recipe, facts: Facts, lines: Mapping[str, int] | None = None) -> Preflight:
    """`lines` has the keys' places in the cell, for a recipe that was not read from it here."""
    findings = locate(run_checks(facts, recipe), lines or lines_of(recipe))
    return Preflight(facts=facts, settings=describe_settings(recipe, facts), findings=findings)
