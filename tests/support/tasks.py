"""Tasks that are decided from answers alone, with no table and no run."""

from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.serving.predictor import Example
from ftmagic.serving.turns import message
from ftmagic.tasks.kinds import infer_task


def asked(references):
    return [
        Example([message("user", f"question {number}")], reference)
        for number, reference in enumerate(references)
    ]


def task_of(examples, earlier=None, **keys):
    recipe = PartialRecipe(**keys)
    return infer_task(recipe, [], examples, is_chat=True, earlier=earlier)
