"""Keys that are each valid, and cannot hold together."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ftmagic.recipe.derived import lora_of, option, rows_per_update
from ftmagic.records.findings import Finding, mistake
from ftmagic.records.wording import counted

if TYPE_CHECKING:
    from ftmagic.recipe.schema import Recipe


def contradictions(recipe: "Recipe") -> list[Finding]:
    return [*_of_the_method(recipe), *_of_the_groups(recipe), *_of_the_devices(recipe)]


def _of_the_method(recipe: "Recipe") -> Iterator[Finding]:
    if recipe.method == "grpo" and not recipe.rewards:
        fix = "Define `def score(completions, **columns)`, and add `rewards: [$score]`."
        yield mistake("rewards", "GRPO learns from rewards, and there are none.", fix)
    if recipe.method != "grpo" and recipe.rewards:
        yield mistake("rewards", "Only GRPO takes `rewards`.", "Add `method: grpo`.")
    if recipe.method != "sft" and recipe.train_on != "auto":
        yield mistake("train_on", "`train_on` is for `method: sft` alone.", "Remove it.")
    if not lora_of(recipe) and recipe.quantization not in ("auto", "none"):
        message = "With `lora: none` every weight is trained, and quantized ones cannot be."
        yield mistake("quantization", message, "Remove one of the two keys.")


def _of_the_groups(recipe: "Recipe") -> Iterator[Finding]:
    if recipe.method != "grpo":
        return
    group, batch = option(recipe, "num_generations"), recipe.batch_size
    for name, least in (("num_generations", 2), ("max_completion_length", 1)):
        if type(value := option(recipe, name)) is not int or value < least:
            why = "Completions are compared with others of their prompt." * (least > 1)
            message = f"`trainer.{name}` must be a whole number from {least}."
            yield mistake(f"trainer.{name}", message, why)
            return
    if batch % group:
        yield mistake(
            "batch_size",
            f"`batch_size` counts completions, which come in groups of {group} for each prompt, "
            f"and {batch} makes no whole number of groups.",
            f"Set `batch_size: {-(-batch // group) * group}`, or change `num_generations` under "
            "`trainer`.",
        )
    weights = recipe.trainer.get("reward_weights")
    if isinstance(weights, list) and len(weights) != len(recipe.rewards):
        counts = f"{counted(len(weights), 'weight')} for {counted(len(recipe.rewards), 'reward')}"
        yield mistake("trainer.reward_weights", f"There are {counts}.", "Give one for each.")


def _of_the_devices(recipe: "Recipe") -> Iterator[Finding]:
    if recipe.devices == "all" and recipe.launcher == "spark-executors":
        fix = "Write their number, as in `devices: 4`."
        yield mistake("devices", "The executors' devices cannot be counted from here.", fix)
    if isinstance(recipe.devices, int) and recipe.devices > rows_per_update(recipe):
        rows = counted(rows_per_update(recipe), "prompt" if recipe.method == "grpo" else "row")
        yield mistake(
            "devices",
            f"An update has {rows} over all devices, so some of {recipe.devices} would get none.",
            "Raise `batch_size`, or lower `devices`.",
        )
    if recipe.strategy == "ddp" or recipe.devices == 1:
        return
    sharded = f"`strategy: {recipe.strategy}`"
    if recipe.method != "sft":
        yield mistake("strategy", f"{sharded} is for `method: sft` alone.", "Remove it.")
    elif lora_of(recipe) and recipe.quantization != "none":
        fix = "Add `quantization: none`. Or remove it: in 4 bits each device may hold the whole."
        yield mistake("strategy", f"{sharded} shards unquantized weights only.", fix)
    elif recipe.launcher == "spark-executors":
        yield mistake("strategy", f"{sharded} needs its devices on one machine.", "Remove it.")
