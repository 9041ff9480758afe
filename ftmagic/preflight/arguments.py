"""TRL's config: ftmagic's own fields, and the user's under `trainer:` checked against it."""

import dataclasses
from pathlib import Path
from typing import Any, get_origin

import trl
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers import TrainingArguments

from ftmagic.engine.distributed import sharding_fields
from ftmagic.engine.trackers import refuse_absent_trackers
from ftmagic.host.scratch import trainer_output_in
from ftmagic.messages import FtmagicError, did_you_mean
from ftmagic.models import libraries
from ftmagic.preflight.planning.scoring import steps_between_evaluations
from ftmagic.recipe.derived import method_of, trackers_of, trainer_values
from ftmagic.recipe.mistakes import our_line
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.trainer_keys import INERT_FIELDS, MICRO_BATCH_FIELD, OWNED_FIELDS
from ftmagic.recipe.writing import write_value
from ftmagic.records.facts import Device, Plan, TrainerOptions


def review_options(recipe: Recipe, device: Device, scratch: Path) -> TrainerOptions:
    unknown, invalid, valid = {}, {}, {}
    fields = _field_types(recipe)
    for _, name, value in trainer_values(recipe):
        if name in OWNED_FIELDS or (name in INERT_FIELDS and name in fields):
            continue
        if name not in fields:
            unknown[name] = _present_name(name, value) or did_you_mean(name, fields)
            continue
        try:
            valid[name] = _typed(recipe, name, value)
            alone = {name: valid[name]} if _stands_alone(name) else {}
            _config(recipe, scratch, device.kind, alone)
        except (ValueError, ImportError, RuntimeError) as error:
            invalid[name] = _reason(error)
    try:
        refuse_absent_trackers(trackers_of(recipe.tracking))
    except ValueError as error:
        raise FtmagicError(
            f"{error}.", "Or take it out of `tracking`.", id="tracker-missing"
        ) from None
    if not invalid:
        try:
            _config(recipe, scratch, device.kind, valid)
        except (ValueError, ImportError, RuntimeError) as error:
            invalid[""] = _reason(error)
    return TrainerOptions(trl_version=trl.__version__, unknown=unknown, invalid=invalid)


def build_config(
    recipe: Recipe, plan: Plan, scratch: Path, has_held_out: bool
) -> TrainingArguments:
    fields = sharding_fields(plan.strategy) | planned_fields(recipe, plan, has_held_out)
    config = _config(recipe, scratch, plan.device, fields)
    config.report_to = list(dict.fromkeys([*config.report_to, *trackers_of(recipe.tracking)]))
    return config


def planned_fields(recipe: Recipe, plan: Plan, has_held_out: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "max_steps": plan.updates,
        "learning_rate": plan.learning_rate,
        "seed": recipe.seed,
        "bf16": plan.precision == "bf16",
        "fp16": plan.precision == "fp16",
        "eval_strategy": "steps",
        "eval_steps": steps_between_evaluations(plan),
        "eval_on_start": True,
        **{
            name: _typed(recipe, name, value)
            for name, value in recipe.trainer.items()
            if name not in INERT_FIELDS
        },
    }
    if plan.warmup_updates and not fields.keys() & {"warmup_steps", "warmup_ratio"}:
        fields["warmup_steps"] = plan.warmup_updates
    if not has_held_out:
        fields = {name: value for name, value in fields.items() if not name.startswith("eval_")}
    return fields


def _present_name(name: str, value: object) -> str:
    if name == "evaluation_strategy":
        return f"Write `eval_strategy: {write_value(value, 'trainer')}`."
    line = our_line({name: value}, name)
    return f"Write `{line}` at the top level." if line else ""


def _config(
    recipe: Recipe, scratch: Path, device: str, fields: dict[str, object]
) -> TrainingArguments:
    # TRL's defaults are not relied on: it turns on bf16, checkpointing and on some GPUs padding
    # unasked, and before transformers 5 every installed tracker is reported to.
    return _config_class(recipe)(
        **{
            "output_dir": str(trainer_output_in(scratch)),
            "use_cpu": device == "cpu",
            "bf16": False,
            "report_to": "none",
            "save_strategy": "no",
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "disable_tqdm": True,
            "pad_to_multiple_of": None,
            libraries.checkpointing_field(): False,
            **libraries.with_warmup_as_read(fields),
            **method_of(recipe).config_fields(),
        }
    )


def _config_class(recipe: Recipe) -> Any:
    return getattr(trl, method_of(recipe).trl_name("Config"))


def _field_types(recipe: Recipe) -> dict[str, Any]:
    fields = dataclasses.fields(_config_class(recipe))
    return {field.name: field.type for field in fields if field.init}


def _typed(recipe: Recipe, name: str, value: object) -> Any:
    kind = float if name == "warmup_steps" else _field_types(recipe)[name]
    adapter: TypeAdapter[Any] = TypeAdapter(kind, config=ConfigDict(arbitrary_types_allowed=True))
    if value is False and name.endswith("_strategy"):
        value = "no"  # which the recipe read as a switch
    if name == "loss_type" and get_origin(kind) is list and isinstance(value, str):
        value = [value]  # as its config allows, and its type does not
    typed = adapter.validate_python(value)
    if name == MICRO_BATCH_FIELD and (type(value) is not int or value < 1):
        raise ValueError("it must be a whole number above 0")
    if name == "report_to":
        refuse_absent_trackers(typed)
    if name == "label_smoothing_factor" and typed and not libraries.smooths_labels_by_update():
        raise ValueError("before transformers 5.15 its loss depends on gradient accumulation")
    # A whole number stays one: `warmup_steps: 10` is a count, and 0.1 is a share.
    return value if type(value) is int and name.endswith("_steps") else typed


def _stands_alone(name: str) -> bool:
    """Whether the config can judge this field without the others."""
    together = ("eval_", "dataloader_", "loss_weights", "num_generations", "vllm_", "log_comp")
    return not name.startswith(together)


def _reason(error: Exception) -> str:
    text = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    text = text[:1].lower() + text[1:500].strip()
    return text if text.endswith((".", "?")) else f"{text}."
