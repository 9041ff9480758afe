"""What follows from a recipe's keys. They are no methods, since all of `Recipe` is public."""

from ftmagic.methods import METHODS
from ftmagic.methods.method import Method
from ftmagic.recipe.schema import RecipeKeys
from ftmagic.recipe.sources import Source
from ftmagic.recipe.values import seconds_in
from ftmagic.records.model import LoraSpec


def lora_of(recipe: RecipeKeys) -> LoraSpec | None:
    return None if isinstance(recipe.lora, str) else LoraSpec(**dict(recipe.lora))


def method_of(recipe: RecipeKeys) -> Method:
    has_lora = not isinstance(recipe.lora, str)
    return METHODS[recipe.method](recipe.trainer, recipe.batch_size, has_lora, len(recipe.rewards))


def eval_sources(recipe: RecipeKeys) -> tuple[Source, ...]:
    return recipe.eval_data if isinstance(recipe.eval_data, tuple) else ()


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
