"""Keys that are each valid, and cannot hold together."""

from collections.abc import Iterator

from ftmagic.messages import Finding, code, counted, mistake
from ftmagic.methods import METHODS
from ftmagic.recipe.derived import is_sharded, keys_that_evaluate, lora_of, method_of
from ftmagic.recipe.schema import RecipeKeys


def contradictions(recipe: RecipeKeys) -> list[Finding]:
    method = method_of(recipe)
    return [
        *method.mistakes(),
        *_of_other_methods(recipe),
        *_of_the_weights(recipe),
        *_of_the_devices(recipe),
        *_of_the_scores(recipe),
    ]


def _of_other_methods(recipe: RecipeKeys) -> Iterator[Finding]:
    keys = {
        "rewards": recipe.rewards,
        "train_on": recipe.train_on != "auto",
        "strategy": is_sharded(recipe),
    }
    takers = {
        key: [name for name, each in METHODS.items() if key in each.own_keys]
        for key, is_set in keys.items()
        if is_set
    }
    for role in recipe.columns.by_role() if recipe.columns else ():
        takers[f"columns.{role}"] = [
            name for name, each in METHODS.items() if role in each.rows.own_roles
        ]
    for key, names in takers.items():
        if names and recipe.method not in names:
            methods = code((f"method: {name}" for name in names), "or")
            yield mistake(key, f"`{key}` is for {methods} alone.", f"Remove it, or set {methods}.")


def _of_the_weights(recipe: RecipeKeys) -> Iterator[Finding]:
    if not lora_of(recipe) and recipe.quantization not in ("auto", "none"):
        message = "With `lora: none` every weight is trained, and quantized ones cannot be."
        yield mistake("quantization", message, "Remove one of the two keys.")
    if (lora := lora_of(recipe)) and lora.experts:
        for key in (key for key in ("dropout", "use_dora") if getattr(lora, key)):
            message = f"PEFT's adapters on experts cannot have `{key}`."
            yield mistake(f"lora.{key}", message, "Remove it, or `experts`.")


def _of_the_scores(recipe: RecipeKeys) -> Iterator[Finding]:
    for key in keys_that_evaluate(recipe):
        if recipe.eval_data == "none" or recipe.trainer.get("eval_strategy") in ("no", False):
            message = f"`{key}` goes by the evaluation set, which this recipe turns off."
            yield mistake(key, message, "Remove one of the two.")
        elif is_sharded(recipe) and key in ("keep", "metrics"):
            message = f"`{key}` needs the whole model on a device, and `strategy` shards it."
            yield mistake(key, message, "Remove it, and call `evaluate()` afterwards.")
    if recipe.sweep and recipe.devices != 1:
        fix = "Sweep on a sample with `devices: 1`, and train the winner's keys on all."
        yield mistake("sweep", "A sweep runs on one device.", fix)
    swept = recipe.sweep if isinstance(recipe.sweep, dict) else {}
    if not lora_of(recipe) and any(key.startswith("lora.") for key in swept):
        yield mistake("sweep", "`sweep` varies the adapters, and `lora` is none.", "Remove one.")
    if recipe.max_steps and "epochs" in swept:
        yield mistake("sweep", "`max_steps` takes the place of `epochs`.", "Remove one.")


def _of_the_devices(recipe: RecipeKeys) -> Iterator[Finding]:
    if recipe.devices == "all" and recipe.launcher == "spark-executors":
        fix = "Write their number, as in `devices: 4`."
        yield mistake("devices", "The executors' devices cannot be counted from here.", fix)
    method = method_of(recipe)
    if isinstance(recipe.devices, int) and recipe.devices > method.rows_per_step:
        rows = counted(method.rows_per_step, method.row_noun)
        yield mistake(
            "devices",
            f"A step has {rows} over all devices, so some of {recipe.devices} would get none.",
            "Raise `batch_size`, or lower `devices`.",
        )
    if not is_sharded(recipe) or "strategy" not in method.own_keys:
        return
    sharded = f"`strategy: {recipe.strategy}`"
    if lora_of(recipe) and recipe.quantization != "none":
        fix = "Add `quantization: none`. Or remove it: in 4 bits each device may hold the whole."
        yield mistake("strategy", f"{sharded} shards unquantized weights only.", fix)
    elif recipe.launcher == "spark-executors":
        yield mistake("strategy", f"{sharded} needs its devices on one machine.", "Remove it.")
