"""What all the tools take from TrainingArguments: the batch, the rate, the optimizer."""

from math import prod

from ftmagic.importers.source_keys import Keys, is_count, is_plain
from ftmagic.messages import counted

_SAME_AS_ADAMW = (
    "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit",
)  # fmt: skip
_IN_8_BITS = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_NEED_NO_PACKAGE = ("adafactor", "sgd", "adagrad", "rmsprop", "lion_8bit", "lion_32bit")
_SCHEDULES_OF_AXOLOTL = ("one_cycle", "rex", "log_sweep")


def translate_training(keys: Keys, devices_key: str = "") -> None:
    _batch(keys, devices_key)
    _length_of_the_run(keys)
    keys.carry("learning_rate", "learning_rate")
    keys.carry("seed", "seed")
    _schedule(keys)
    _optimizer(keys)
    _kept_weights(keys)
    trackers = keys.get("report_to")
    listed = trackers if isinstance(trackers, list) else [trackers]
    if known := [each for each in ("mlflow", "tensorboard", "wandb") if each in listed]:
        keys.translate("report_to", "tracking", known if len(known) > 1 else known[0])
    keys.say("report_to", "auto", "Runs are tracked in MLflow, where the host has one.")


def translate_checkpointing(keys: Keys) -> None:
    """Left out, it stays on `auto`: whether it is on changes nothing that is learnt."""
    name = keys.first("activation_checkpointing", "gradient_checkpointing")
    if keys.get("activation_offloading") or keys.get(name) in (
        "offload",
        "offload_disk",
        "unsloth",
    ):
        keys.translate(f"{name} activation_offloading", "checkpointing", "offload")
    elif not is_plain(keys.get(name)):
        keys.say(name, "auto", "As few layers are checkpointed as fit.")
    elif keys.has(name):
        keys.translate(name, "checkpointing", "on" if keys.get(name) else "off")


def translate_packing(keys: Keys, name: str) -> None:
    if keys.get(name):
        keys.say(
            name,
            "not supported",
            "`batch_size` now counts single rows, so there are more and smaller steps. For the "
            "same tokens in each, multiply it by the rows that fit in `max_length`.",
        )
    keys.say(name, "no effect", "Rows are not packed.")


def _batch(keys: Keys, devices_key: str) -> None:
    if keys.draft.is_open("batch_size"):
        return
    stated = keys.draft.options.devices
    is_in_source = not stated and is_count(keys.get(devices_key))
    devices = keys.get(devices_key) if is_in_source else stated or 1
    names = [
        keys.first("per_device_train_batch_size", "per_gpu_train_batch_size"),
        "gradient_accumulation_steps",
    ]
    if keys.has("batch_size") and not keys.has(names[1]):  # Axolotl's, for one device
        keys.say(
            names[0], "auto", "Gradient accumulation takes the largest micro-batches that fit."
        )
        names = ["batch_size"]
    if odd := [name for name in names if not is_count(keys.get(name))]:
        why = "It is no whole number above 0." if is_plain(keys.get(odd[0])) else ""
        keys.leave_open(odd[0], "batch_size", why)
        keys.say(names, "translated", "It is a factor of `batch_size`.")
        return
    factors: list[int] = [*map(keys.get, names)]
    group, why = keys.get("num_generations"), ""
    if keys.draft.tool == "Unsloth" and is_count(group) and prod(factors) * devices % group:
        factors[0], why = group, "Unsloth raises the first factor to `num_generations`. "
    total = prod(factors) * devices
    why += f"That is {' × '.join(map(str, factors))} × {counted(devices, 'device')}"
    why += "." if stated or is_in_source else ", as assumed. For more, give `--devices`."
    keys.draft.set("batch_size", total)
    if not any(map(keys.has, names)):
        keys.draft.note("default", names[0], f"`batch_size: {total}`. {why}")
    split = " The micro-batch is left to the plan."
    keys.say(names[0], "translated", f"`batch_size: {total}`. {why}{split}")
    keys.say([*names[1:], *[devices_key] * is_in_source], "translated", "A factor of `batch_size`.")


def _length_of_the_run(keys: Keys) -> None:
    steps = keys.get("max_steps")
    if is_count(steps) or not is_plain(steps):
        keys.carry("max_steps", "max_steps")
        keys.say("num_train_epochs", "no effect", "`max_steps` takes its place.")
    else:
        keys.carry("num_train_epochs", "epochs")


def _schedule(keys: Keys) -> None:
    schedule = keys.get("lr_scheduler_type")
    if schedule in _SCHEDULES_OF_AXOLOTL:
        keys.say("lr_scheduler_type", "not supported", "The rate falls linearly instead.")
    if schedule == "constant":
        keys.say("warmup_steps warmup_ratio", "no effect", "A `constant` rate has no warm-up.")
    elif keys.get("warmup_steps") or (keys.has("warmup_steps") and not keys.has("warmup_ratio")):
        keys.carry("warmup_steps", "trainer.warmup_steps")
        keys.say("warmup_ratio", "no effect", "`warmup_steps` takes its place.")
    elif share := keys.get("warmup_ratio"):
        why = "Below 1, that is a share of the run."
        keys.translate("warmup_ratio", "trainer.warmup_steps", share, why)
    else:
        keys.translate("warmup_steps warmup_ratio", "trainer.warmup_steps", 0)


def _kept_weights(keys: Keys) -> None:
    patience = keys.first("early_stopping_patience", "early_stopping_steps")
    keys.carry(patience, "patience")
    if keys.get("load_best_model_at_end") or keys.draft.get("patience"):
        keys.say("load_best_model_at_end", "auto", "The run ends with the best by its main metric.")
    elif keys.draft.get("eval_data") != "none":
        keys.translate("load_best_model_at_end", "keep", "last")
    keys.say("load_best_model_at_end", "no effect", "There are no evaluation rows.")


def _optimizer(keys: Keys) -> None:
    name = "adafactor" if keys.get("adafactor") is True else "optim"
    optimizer = name if name == "adafactor" else keys.get(name)
    if optimizer is None or optimizer in _SAME_AS_ADAMW:
        keys.say(name, "auto", "AdamW gives the same steps, in the form that this device has.")
    elif optimizer in _IN_8_BITS:
        keys.translate(name, "trainer.optim", "adamw_8bit")
    elif optimizer in _NEED_NO_PACKAGE or not is_plain(optimizer):
        keys.translate(name, "trainer.optim", optimizer)
    else:
        why = "AdamW trains. If transformers has this one here, set `optim` under `trainer`."
        keys.say(name, "not supported", why)
