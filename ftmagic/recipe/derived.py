"""What follows from a recipe's keys. They are no methods, since all of `Recipe` is public."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ftmagic.recipe.methods import METHODS
from ftmagic.recipe.values import seconds_in
from ftmagic.records.facts import LoraSpec

if TYPE_CHECKING:
    from ftmagic.recipe.schema import Recipe
    from ftmagic.recipe.sources import Source


def lora_of(recipe: Recipe) -> LoraSpec | None:
    return None if isinstance(recipe.lora, str) else LoraSpec(**dict(recipe.lora))


def rows_per_update(recipe: Recipe) -> int:
    """In GRPO a row is a prompt, and gives a group of completions."""
    group = option(recipe, "num_generations") if recipe.method == "grpo" else 1
    return max(recipe.batch_size // group, 1) if type(group) is int and group > 0 else 1


def option(recipe: Recipe, name: str) -> Any:
    """A field under `trainer`, or ftmagic's default for it."""
    return recipe.trainer.get(name, METHODS[recipe.method].defaults.get(name))


def eval_sources(recipe: Recipe) -> tuple[Source, ...]:
    return recipe.eval_data if isinstance(recipe.eval_data, tuple) else ()


def recomputation(recipe: Recipe) -> tuple[str | tuple[int, ...], bool]:
    """`auto`, `on`, `off` or the layers; and whether their inputs are offloaded."""
    asked = recipe.checkpointing
    if isinstance(asked, str | tuple):
        return ("on", True) if asked == "offload" else (asked, False)
    return "on" if asked.layers == "all" else asked.layers, asked.offload


def save_interval(recipe: Recipe) -> tuple[int | None, float | None]:
    """In updates, or else in seconds."""
    every = recipe.save_every
    return (every, None) if isinstance(every, int) else (None, seconds_in(every))
