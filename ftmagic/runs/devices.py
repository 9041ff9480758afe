"""A recipe's `devices`, held against this machine."""

import sys

from ftmagic.messages import counted, mistake, recipe_error
from ftmagic.recipe.mistakes import locate
from ftmagic.recipe.recipe import Recipe, lines_of
from ftmagic.records.events import Goal
from ftmagic.records.host import Host


def with_its_devices(recipe: Recipe, host: Host, goal: Goal) -> Recipe:
    here, asked = len(host.gpus), recipe.devices
    if sys.platform == "win32" and goal != "plan" and (here if asked == "all" else asked) > 1:
        cause = "Several devices need NCCL, which Windows lacks."
        problem = mistake("devices", cause, "Remove `devices`, or train under WSL.")
        raise recipe_error(locate([problem], lines_of(recipe)))
    if asked == "all":
        is_elsewhere = recipe.launcher == "spark-executors"
        return recipe if is_elsewhere else recipe.model_copy(update={"devices": here or 1})
    if 0 < here < asked and goal != "plan" and recipe.launcher in ("local", "spark-driver"):
        cause = f"`devices` is {asked}, and this machine shows {counted(here, 'GPU')}."
        problem = mistake("devices", cause, "Set `devices: all`.")
        raise recipe_error(locate([problem], lines_of(recipe)))
    return recipe
