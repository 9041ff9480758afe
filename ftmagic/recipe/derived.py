"""What follows from a recipe's keys, and which keys cannot hold together."""

from collections.abc import Iterator, Sequence

from pydantic import JsonValue

from ftmagic.messages import Finding, code, counted, mistake
from ftmagic.methods import METHODS
from ftmagic.methods.method import Method
from ftmagic.recipe.schema import RecipeKeys
from ftmagic.recipe.sources import ByColumn, Source
from ftmagic.recipe.values import Reward, seconds_in
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.records.model import LoraSpec
from ftmagic.records.scores import FEWEST_ROWS, METRIC_SCALES

DECODER_BATCH_SIZE = 8
_OF_DECODERS = (
    "method", "lora", "quantization", "chat_template", "special_tokens", "template_options",
    "train_on", "long_rows", "image_size", "rewards", "callbacks", "devices", "strategy",
    "launcher",
)  # fmt: skip
_OF_TUNING = ("sweep", "patience", "epochs", "max_steps", "learning_rate", "batch_size", "trainer")
_ENCODERS_FIELDS = ("warmup_steps", "lr_scheduler_type", "weight_decay", "max_grad_norm")


def model_of(recipe: RecipeKeys) -> str:
    """The one model that the recipe names, or `auto` where one is yet to be chosen."""
    return recipe.model if isinstance(recipe.model, str) else AUTO


def batch_size_of(recipe: RecipeKeys) -> int:
    """A decoder's."""
    return DECODER_BATCH_SIZE if recipe.batch_size == "auto" else recipe.batch_size


def keys_for_decoders(recipe: RecipeKeys) -> list[str]:
    """The keys that are set, and that no classifier can follow."""
    keys = [key for key in _stated(recipe, _OF_DECODERS) if getattr(recipe, key) != "none"]
    keys += [f"trainer.{name}" for name in recipe.trainer if name not in _ENCODERS_FIELDS]
    swept = recipe.sweep if isinstance(recipe.sweep, dict) else ()
    taken = (*_OF_TUNING, *(f"trainer.{name}" for name in _ENCODERS_FIELDS))
    keys += ["sweep"] if any(key not in taken for key in swept) else []
    keys += ["checkpointing"] if recipe.checkpointing not in ("auto", "on", "off") else []
    return keys + (["tracking"] if trackers_of(recipe.tracking) else [])


def _stated(recipe: RecipeKeys, keys: Sequence[str]) -> list[str]:
    return [key for key in keys if getattr(recipe, key) != RecipeKeys.model_fields[key].default]


def trainer_values(recipe: RecipeKeys) -> list[tuple[str, str, JsonValue]]:
    """Each field of `trainer` with each value that it gets, and the key that sets it."""
    swept = recipe.sweep if isinstance(recipe.sweep, dict) else {}
    return [(f"trainer.{name}", name, value) for name, value in recipe.trainer.items()] + [
        ("sweep", path.removeprefix("trainer."), value)
        for path, values in swept.items()
        if path.startswith("trainer.")
        for value in values
    ]


def lora_of(recipe: RecipeKeys) -> LoraSpec | None:
    return None if isinstance(recipe.lora, str) else LoraSpec(**dict(recipe.lora))


def method_of(recipe: RecipeKeys) -> Method:
    about = not isinstance(recipe.lora, str), len(recipe.rewards), is_sharded(recipe)
    return METHODS[recipe.method](recipe.trainer, batch_size_of(recipe), *about)


def is_sharded(recipe: RecipeKeys) -> bool:
    return recipe.strategy != "ddp" and recipe.devices != 1


def eval_sources(recipe: RecipeKeys) -> tuple[Source, ...]:
    return recipe.eval_data if isinstance(recipe.eval_data, tuple) else ()


def split_columns(recipe: RecipeKeys) -> dict[str, str]:
    """The column that decides the evaluation set, if one does, as `group` or `latest`."""
    asked = recipe.eval_data
    return (
        asked.model_dump(exclude={"size"}, exclude_none=True) if isinstance(asked, ByColumn) else {}
    )


def code_under(recipe: RecipeKeys, key: str) -> list[Reward]:
    """The user's own functions or callbacks, of one of the `CODE_KEYS`."""
    listed = getattr(recipe, key)
    return [] if isinstance(listed, str) else [r for r in listed if r.label not in METRIC_SCALES]


def keys_that_evaluate(recipe: RecipeKeys) -> list[str]:
    """The keys that are set, and cannot work without an evaluation set."""
    keys = {
        "metrics": isinstance(recipe.metrics, tuple),
        "keep": recipe.keep == "best",
        "patience": recipe.patience,
        "sweep": recipe.sweep,
    }
    return [key for key, is_set in keys.items() if is_set]


def chooses_by_evaluation(recipe: RecipeKeys, eval_rows: int) -> bool:
    """Whether evaluation rows choose the run's weights, its length or its candidate."""
    if recipe.trainer.get("eval_strategy") in ("no", False):
        return False
    can_keep = recipe.keep == "auto" and eval_rows >= 2 * FEWEST_ROWS and not is_sharded(recipe)
    can_keep |= model_of(recipe) == AUTO and eval_rows >= 2 * FEWEST_ROWS
    return bool(can_keep or recipe.keep == "best" or recipe.patience or recipe.sweep)


def trackers_of(tracking: str | Sequence[str]) -> list[str]:
    """The trackers that the trainer reports to. MLflow is fed by the kernel."""
    named = [tracking] if isinstance(tracking, str) else tracking
    return [each for each in named if each in ("tensorboard", "wandb")]


def checkpointing_of(recipe: RecipeKeys) -> tuple[str | tuple[int, ...], bool]:
    """`auto`, `on`, `off` or the layers; and whether their inputs are offloaded."""
    asked = recipe.checkpointing
    if isinstance(asked, str | tuple):
        return ("on", True) if asked == "offload" else (asked, False)
    return "on" if asked.layers == "all" else asked.layers, asked.offload


def is_save_due(recipe: RecipeKeys, step: int, unsaved_seconds: float) -> bool:
    if isinstance(every := recipe.save_every, int):
        return step % every == 0
    return bool((seconds := seconds_in(every)) and unsaved_seconds >= seconds)


def contradictions(recipe: RecipeKeys) -> list[Finding]:
    method = method_of(recipe)
    return [
        *method.mistakes(),
        *_of_the_choice(recipe),
        *_of_other_methods(recipe),
        *_of_the_answers(recipe),
        *_of_the_weights(recipe),
        *_of_the_devices(recipe),
        *_of_the_scores(recipe),
    ]


def _of_the_choice(recipe: RecipeKeys) -> Iterator[Finding]:
    if (model := model_of(recipe)) != AUTO:
        if recipe.budget != "auto":
            message = "`budget` limits the choice of a model, and `model` names one."
            yield mistake("budget", message, "Remove it. `max_steps` limits one model's training.")
        for key in _stated(recipe, _OF_TUNING) if ModelName.of(model).is_cheap else ():
            yield mistake(
                key, f"`{model}` takes no steps, so `{key}` does not apply.", "Remove it."
            )
        return
    for key in _stated(recipe, ["revision"]):
        yield mistake(key, "`revision` is of one model, and none is named.", "Name the `model`.")
    for key in _stated(recipe, ["sweep", "devices", "method"]) if recipe.model != AUTO else ():
        message = f"`{key}` cannot be combined with a list of models."
        yield mistake(key, message, "Find the model first, and then name it alone.")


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


def _of_the_answers(recipe: RecipeKeys) -> Iterator[Finding]:
    if recipe.labels != "auto" and recipe.answers not in ("auto", "label", "tags"):
        message = f"`labels` lists labels or tags, and `answers` is `{recipe.answers}`."
        yield mistake("labels", message, "Remove one of the two.")
    if not method_of(recipe).is_supervised:
        for key in _stated(recipe, ["labels", "teacher", "corrections"]):
            message = (
                f"`{key}` is for rows with one answer, unlike those of `method: {recipe.method}`."
            )
            yield mistake(key, message, "Remove one of the two.")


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
