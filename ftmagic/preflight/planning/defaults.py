"""What `auto` makes of the length of a run, its learning rate and its warm-up."""

import math

from ftmagic.engine.schedule import Schedule
from ftmagic.recipe.derived import lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.model import Model

_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS, _ENOUGH_STEPS = 3, 6, 60, 2000
_STEPS_PER_WARMUP_STEP = 10


def total_steps(recipe: Recipe, rows: int) -> int:
    per_epoch = Schedule(rows, method_of(recipe).rows_per_step, recipe.seed).updates_per_epoch
    epochs = _usual_epochs(recipe, per_epoch) if recipe.epochs == "auto" else recipe.epochs
    # Rounded first, or 1.1 epochs of 10 steps would be 12.
    return recipe.max_steps or max(1, math.ceil(round(epochs * per_epoch, 6)))


def _usual_epochs(recipe: Recipe, per_epoch: int) -> int:
    if not per_epoch:
        return _USUAL_EPOCHS
    if per_epoch * _USUAL_EPOCHS < _FEWEST_STEPS and method_of(recipe).is_supervised:
        return min(math.ceil(_FEWEST_STEPS / per_epoch), _MOST_EPOCHS)
    return min(math.ceil(_ENOUGH_STEPS / per_epoch), _USUAL_EPOCHS)


def learning_rate(recipe: Recipe, model: Model, steps: int) -> float:
    if recipe.learning_rate != "auto":
        return recipe.learning_rate
    # The first steps move the model by the rate times alpha, whatever the rank.
    alpha = lora.alpha * math.sqrt(lora.r) ** lora.use_rslora if (lora := lora_of(recipe)) else 1
    return method_of(recipe).usual_rate(model.hidden_size, steps, alpha)


def warmup_steps(recipe: Recipe, steps: int) -> int:
    fields = recipe.trainer
    asked = fields.get("warmup_steps", fields.get("warmup_ratio"))
    if fields.get("lr_scheduler_type") == "constant":
        return 0
    if asked is None:
        return steps // _STEPS_PER_WARMUP_STEP
    if not isinstance(asked, int | float) or not 0 < asked < math.inf:
        return 0
    return math.ceil(asked * steps) if asked < 1 else int(asked)
