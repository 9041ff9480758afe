"""What all the tools have in common: sources of rows, the model, and TrainingArguments."""

import re
from math import prod
from typing import Any

from ftmagic.data.guessing import peek
from ftmagic.importers.draft import Draft
from ftmagic.importers.source_keys import Keys, is_count, is_plain
from ftmagic.messages import FtmagicError, counted
from ftmagic.methods import DEFAULT_METHOD
from ftmagic.recipe.parser import FILL_IN
from ftmagic.recipe.sources import Source, matching_paths, source_kind

_BUILDERS = ("json", "csv", "parquet", "text")
_SPLIT = re.compile(r"(\w+)(?:\[0?:([1-9]\d{0,8})\])?")

SourceValues = dict[str, Any]

_EMBEDDINGS = ("embed_tokens", "lm_head")
_VARIANTS = {
    "use_rslora": "use_rslora peft_use_rslora",
    "use_dora": "use_dora peft_use_dora",
    "modules_to_save": "modules_to_save lora_modules_to_save additional_target",
}
# PEFT chooses by the architecture, of which an import has only the model's name.
_PEFT_TARGETS = {
    r"gpt-?2|starcoder(?!2)": ["c_attn"],
    r"falcon(?!3)|bloom|pythia|neox|chatglm|dolly": ["query_key_value"],
    r"phi-?[12]": ["q_proj", "v_proj", "fc1", "fc2"],
    r"mpt-": ["Wqkv"],
    r"": ["q_proj", "v_proj"],
}

_SAME_AS_ADAMW = (
    "adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit",
)  # fmt: skip
_IN_8_BITS = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
_NEED_NO_PACKAGE = ("adafactor", "sgd", "adagrad", "rmsprop", "lion_8bit", "lion_32bit")
_SCHEDULES_OF_AXOLOTL = ("one_cycle", "rex", "log_sweep")


def sources_of(
    path: object, name: object, split: object, files: object
) -> list[SourceValues] | None:
    """None where a recipe's `data` cannot say the same."""
    if not isinstance(path, str) or not (part := _SPLIT.fullmatch(str(split or "train"))):
        return None
    limit = {"limit": int(part[2])} if part[2] else {}
    if files is None:
        if source_kind(path) != "hub":
            is_a_path = "/" in path or "." in path or matching_paths(path)
            return [{"source": path, **limit}] if is_a_path and "://" not in path else None
        chosen = {"config": name, "split": part[1] != "train" and part[1]}
        return [{"source": path, **{key: each for key, each in chosen.items() if each}, **limit}]
    files = files.get(part[1]) if isinstance(files, dict) else files
    listed = files if isinstance(files, list) else [files]
    are_local = all(isinstance(each, str) and "://" not in each for each in listed)
    if path not in _BUILDERS or not are_local or (limit and len(listed) > 1):
        return None
    return [{"source": each, **limit} for each in listed]


def read_sources(keys: Keys, split: str = "split") -> list[SourceValues]:
    """The sources of an item under `datasets`."""
    sources = sources_of(*map(keys.get, ("path", "name", split, "data_files")))
    used = ["path", "name", split, "data_files"]
    if sources is None:
        keys.say("path", "to fill in", "Load these rows yourself, and give them as `$variable`.")
    keys.say(used, "translated", "It is part of the source.")
    return sources or [{"source": FILL_IN}]


def set_sources(draft: Draft, key: str, sources: list[SourceValues]) -> str:
    """Set the recipe's sources in their shortest form. Returns the line as a note shows it."""
    for name in (each["source"] for each in sources):
        is_a_file = isinstance(name, str) and name != FILL_IN and source_kind(name) == "files"
        if is_a_file and not matching_paths(name):
            draft.note(
                "to fill in", key, f"There is no `{name}` here. Copy it, or name other rows."
            )
    short = [each["source"] if len(each) == 1 else each for each in sources]
    return draft.set(key, short[0] if len(short) == 1 else short)


def hold_out(keys: Keys, name: str) -> None:
    """A share or a count. Without either the source holds nothing out, where ftmagic would."""
    size = keys.get(name)
    if isinstance(size, float) and size >= 1 and size.is_integer():
        size = int(size)
    keys.translate(name, "eval_data", size or "none")


def learn_as_trl_does(draft: Draft) -> None:
    """TRL learns every token of a conversation, and only the completion of a prompt."""
    data = draft.get("data")
    first = data[0] if isinstance(data, list) else data
    first = first if isinstance(first, dict) else {"source": first}
    if "text" in (roles := draft.get("columns") or _local_roles(first["source"]) or ()):
        return
    if "messages" in roles:
        why = "TRL also learns the user's turns. Remove the line to learn the answers alone."
        draft.note(
            "default", "assistant_only_loss", f"{draft.set('train_on', 'everything')}. {why}"
        )
    elif not roles:
        draft.note(
            "auto",
            "assistant_only_loss",
            "The answers are learnt. If the rows are `messages`, TRL learnt the user's turns too, "
            "which is `train_on: everything`.",
        )


def _local_roles(name: object) -> dict[str, str] | None:
    if not isinstance(name, str) or not name or source_kind(name) != "files":
        return None
    try:
        return peek(Source(source=name), {}, DEFAULT_METHOD.rows).recognised
    except FtmagicError:  # which the run will report
        return None


def translate_model(keys: Keys, name: str, revision: str) -> None:
    keys.carry(name, "model")
    if keys.get(revision) not in (None, "main"):
        keys.translate(revision, "revision", str(keys.get(revision)))
    keys.say(revision, "no effect", "`main` is the default.")
    refuse_remote_code(keys)


def refuse_remote_code(keys: Keys) -> None:
    if keys.get("trust_remote_code"):
        why = "An import never turns it on. If the model needs its own code, the panel says so."
        keys.say("trust_remote_code", "auto", why)
    keys.say("trust_remote_code", "no effect", "It is off here too.")


def translate_bits(keys: Keys, double: str = "bnb_4bit_use_double_quant") -> None:
    """Set the quantization from `load_in_4bit` and `load_in_8bit`."""
    bits = "8bit" if keys.get("load_in_8bit") else "4bit" if keys.get("load_in_4bit") else "none"
    keys.translate("load_in_4bit load_in_8bit", "quantization", bits)
    if bits == "4bit":
        note_4bit_kind(keys, "bnb_4bit_quant_type", double)


def note_4bit_kind(keys: Keys, kind: str, double: str) -> None:
    if keys.get(kind) not in (None, "nf4"):
        keys.say(kind, "not supported", why := "4 bits are NF4 here.")
        if not keys.has(kind):
            keys.draft.note("not supported", kind, f"Left out, it is FP4. {why}")
    keys.say(kind, "carried", "4 bits are NF4 here too.")
    if keys.get(double):
        keys.say(double, "carried", "The scales are quantized here too.")
    keys.say(double, "auto", "The scales are quantized too, which saves 0.4 bits a weight.")


def translate_adapters(keys: Keys, rank: str, targets: str) -> None:
    keys.draft.values["lora"] = {}
    keys.carry(rank, "lora.r")
    keys.carry("lora_alpha", "lora.alpha")
    keys.carry("lora_dropout", "lora.dropout")
    _targets(keys, targets)
    for ours, spellings in _VARIANTS.items():
        name = keys.first(*spellings.split())
        if keys.get(name):
            keys.carry(name, f"lora.{ours}")
        keys.say(name, "no effect", "It is off here too.")


def tune_every_weight(keys: Keys, name: str) -> None:
    keys.translate(name, "lora", "none", "Every weight is trained.")


def settle_weights(draft: Draft) -> None:
    """Leave out what goes without saying."""
    if draft.get("lora") == {}:
        del draft.values["lora"]
    if draft.get("lora") == "none" and draft.get("quantization") == "none":
        del draft.values["quantization"]
        draft.notes = [
            each for each in draft.notes if each.remark != "`quantization: none`." or each.value
        ]


def _targets(keys: Keys, name: str) -> None:
    value: Any = keys.get(name)
    if value is None:
        model = str(keys.draft.get("model")).rstrip("/").rpartition("/")[2].lower()
        usual = next(names for sign, names in _PEFT_TARGETS.items() if re.search(sign, model))
        keys.translate(name, "lora.targets", usual, "PEFT's choice, going by the model's name.")
        return
    listed = value if isinstance(value, list) else re.split(r"\s*,\s*", str(value))
    if value is True or listed in (["all"], ["all-linear"]) or not is_plain(value):
        if keys.has(name):
            keys.translate(name, "lora.targets", "all-linear")
    elif not all(re.fullmatch(r"[\w.]+", str(each)) for each in listed):
        keys.leave_open(name, "lora.targets", "It is a pattern, and a recipe takes names.")
    else:
        layers = [each for each in listed if each not in _EMBEDDINGS]
        if layers != listed:
            why = "The other layers are carried over. For these there is `lora.modules_to_save`."
            keys.say(name, "not supported", why)
        keys.translate(name, "lora.targets", layers)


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
    keys.say(
        [*names[1:], *([devices_key] if is_in_source else [])],
        "translated",
        "A factor of `batch_size`.",
    )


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
