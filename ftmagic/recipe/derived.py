"""What follows from a recipe's keys. They are no methods, since all of `Recipe` is public."""

from collections.abc import Sequence

from ftmagic.methods import METHODS
from ftmagic.methods.method import Method
from ftmagic.recipe.rewards import Reward
from ftmagic.recipe.schema import RecipeKeys
from ftmagic.recipe.sources import Source
from ftmagic.recipe.values import seconds_in
from ftmagic.records.model import LoraSpec
from ftmagic.records.scores import METRIC_SCALES


def lora_of(recipe: RecipeKeys) -> LoraSpec | None:
    return None if isinstance(recipe.lora, str) else LoraSpec(**dict(recipe.lora))


def method_of(recipe: RecipeKeys) -> Method:
    about = not isinstance(recipe.lora, str), len(recipe.rewards), is_sharded(recipe)
    return METHODS[recipe.method](recipe.trainer, recipe.batch_size, *about)


def is_sharded(recipe: RecipeKeys) -> bool:
    return recipe.strategy != "ddp" and recipe.devices != 1


def eval_sources(recipe: RecipeKeys) -> tuple[Source, ...]:
    return recipe.eval_data if isinstance(recipe.eval_data, tuple) else ()


def code_under(recipe: RecipeKeys, key: str) -> list[Reward]:
    """The user's own functions or callbacks, of one of the `CODE_KEYS`."""
    listed = getattr(recipe, key)
    return [] if isinstance(listed, str) else [r for r in listed if r.label not in METRIC_SCALES]


def keys_that_evaluate(recipe: RecipeKeys) -> list[str]:
    """Those that are set, and cannot work without an evaluation set."""
    keys = {
        "metrics": isinstance(recipe.metrics, tuple),
        "keep": recipe.keep == "best",
        "patience": recipe.patience,
        "sweep": recipe.sweep,
    }
    return [key for key, is_set in keys.items() if is_set]


def trackers_of(tracking: str | Sequence[str]) -> list[str]:
    """Those that the trainer reports to. MLflow is fed by the kernel."""
    named = [tracking] if isinstance(tracking, str) else tracking
    return [each for each in named if each in ("tensorboard", "wandb")]


def checkpointing_of(recipe: RecipeKeys) -> tuple[str | tuple[int, ...], bool]:
    """`auto`, `on`, `off` or the layers; and whether their inputs are offloaded."""
    asked = recipe.checkpointing
    if isinstance(asked, str | tuple):
        return ("on", True) if asked == "offload" else (asked, False)
    return "on" if asked.layers == "all" else asked.layers, asked.offload


def save_interval(recipe: RecipeKeys) -> tuple[int | None, float | None]:
    """In steps, or else in seconds."""
    every = recipe.save_every
    return (every, None) if isinstance(every, int) else (None, seconds_in(every))
