"""The plan of a classifier: an encoder's steps, rate and memory, and the time that it takes."""

import math

from ftmagic.messages import counted, size
from ftmagic.preflight.planning.decide import (
    USABLE_SHARE,
    decide_precision,
    memory_limit,
    warmup_steps,
)
from ftmagic.preflight.planning.memory import bytes_per_value
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Memory, Plan
from ftmagic.records.model import Model
from ftmagic.records.scores import Answers, Scoring, scale_of

_SMALL_BATCH, _LARGE_BATCH, _MANY_ROWS = 16, 32, 1500
_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS, _ENOUGH_STEPS = 3, 6, 200, 4000
_FOR_EXTRACTION = 400, 40
_NARROW_WIDTH, _NARROW_RATE, _FALL_WITH_WIDTH = 384, 1.5e-4, 1.3
_TOKENS_ON_CPU, _TOKENS_ON_GPU = 2048, 16_384


def steps_of(recipe: Recipe, data: Data) -> tuple[int, int, int]:
    """The rows of a step, the steps of an epoch, and those of the run."""
    usual = _LARGE_BATCH if data.rows >= _MANY_ROWS else _SMALL_BATCH
    batch_size = usual if recipe.batch_size == "auto" else recipe.batch_size
    per_epoch = max(math.ceil(data.rows / batch_size), 1)
    fewest, most = _FOR_EXTRACTION if data.for_extraction else (_FEWEST_STEPS, _MOST_EPOCHS)
    epochs = min(max(math.ceil(fewest / per_epoch), _USUAL_EPOCHS), most)
    epochs = min(epochs, math.ceil(_ENOUGH_STEPS / per_epoch))
    asked = epochs if recipe.epochs == "auto" else recipe.epochs
    return batch_size, per_epoch, recipe.max_steps or math.ceil(round(asked * per_epoch, 6))


def encoder_rate(recipe: Recipe, model: Model) -> float:
    if recipe.learning_rate != "auto":
        return recipe.learning_rate
    narrowness = min(_NARROW_WIDTH / max(model.hidden_size, 1), 1)
    return float(f"{_NARROW_RATE * narrowness**_FALL_WITH_WIDTH:.2g}")


def plan_classifier(
    recipe: Recipe, device: Device, model: Model, data: Data, most_tokens: float = math.inf
) -> Plan:
    """A frozen or linear model takes no steps. `most_tokens` is what running out has taught."""
    precision, why = decide_precision(recipe, device, model)
    is_tuned, limit = model.kind == "encoder", memory_limit(recipe, device)
    batch_size, per_epoch, steps = steps_of(recipe, data)
    trained = model.trained_parameters * is_tuned
    held = {"weights": 4 * model.parameters, "gradients": 4 * trained, "optimizer": 8 * trained}
    longest = min(data.longest, data.max_length)
    # A token keeps each linear map's input and output, and its attention to the others.
    scores = 3 * model.heads * longest
    of_a_layer = bytes_per_value(precision) * (3 * model.layer_width + scores)
    room = USABLE_SHARE * limit - sum(held.values())
    is_needed = of_a_layer * model.layers * longest > room and model.supports_checkpointing
    is_on = is_tuned and (
        is_needed if recipe.checkpointing == "auto" else recipe.checkpointing == "on"
    )
    kept = of_a_layer + 4 * model.hidden_size * model.layers if is_on else of_a_layer * model.layers
    usual = _TOKENS_ON_CPU if device.kind == "cpu" else _TOKENS_ON_GPU
    fitting = min(usual, most_tokens, room / max(kept, 1), 2 * batch_size * longest)
    tokens = max(int(fitting), longest)
    checkpointing = "a step fits without it, so gradient checkpointing would only cost time"
    if is_on:
        checkpointing = (
            f"without it the longest row needs {size(of_a_layer * model.layers * longest)}"
        )
    return Plan(
        device="cpu" if model.kind == "linear" else device.torch_name,
        precision=precision,
        quantization="none",
        checkpointed=list(range(model.layers)) if is_on else [],
        learning_rate=encoder_rate(recipe, model),
        batch_size=batch_size,
        updates=steps * is_tuned,
        updates_per_epoch=per_epoch,
        warmup_updates=warmup_steps(recipe, steps),
        micro_batch_tokens=tokens,
        micro_batch_rows=batch_size,
        tokens_per_update=data.tokens // per_epoch,
        memory=Memory(
            by_component=held | {"activations": tokens * kept * is_tuned}, limit_bytes=limit
        ),
        reasons={
            "precision": why,
            "checkpointing": checkpointing if recipe.checkpointing == "auto" else "as asked",
            "batch_size": f"rows of like length, up to {counted(tokens, 'token')} at a time",
        },
    )


def scoring_of_a_classifier(
    recipe: Recipe, model: Model, data: Data, answers: Answers | None
) -> Scoring:
    if not data.eval_rows:
        return Scoring(reason="there is no evaluation set to choose by")
    main = answers.metrics[0] if answers and answers.metrics else None
    reason = f"by the evaluation {main or 'loss'}"
    if recipe.keep == "auto" and not recipe.patience and main:
        reason = f"the last step, unless an earlier one is clearly better {reason}"
    why_not = {
        "as asked": recipe.keep == "last",
        "too few evaluation rows to choose by": recipe.keep == "auto"
        and not data.validation_numbers,
    }
    obstacle = next((why for why, holds in why_not.items() if holds), "")
    return Scoring(
        metric=main or "loss",
        is_share=bool(main and scale_of(main).is_share),
        rows=data.watched_rows * bool(main),
        test_rows=data.test_rows * bool(main),
        every=1,
        keeps_best=model.kind == "encoder" and not obstacle,
        reason=obstacle or reason,
    )
