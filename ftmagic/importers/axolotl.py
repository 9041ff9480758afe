"""An Axolotl config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftmagic.importers import common
from ftmagic.importers.common import SourceValues, hold_out, read_sources, set_sources
from ftmagic.importers.draft import Draft, lacking, refuse_if_mistyped
from ftmagic.importers.source_keys import Entry, Keys, Known, entries_of, is_count, known, reading
from ftmagic.importers.trl import translate_named_rewards
from ftmagic.messages import code

_METHODS = {None: "sft", "dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo"}
_OTHER_JOBS = {
    "reward_model": "reward modelling",
    "process_reward_model": "process reward modelling",
    "diffusion_lm": "diffusion training",
}
_DPO_FIELDS = ("loss_type", "loss_weights", "label_smoothing", "use_weighting", "ld_alpha")
_ROLES = {
    "field_messages": "messages", "field_tools": "tools", "field_system": "system",
    "field_instruction": "prompt", "field_prompt": "prompt", "field_input": "input",
    "field_output": "completion", "field_chosen": "chosen", "field_rejected": "rejected",
    "field_completion": "completion", "field_label": "label",
}  # fmt: skip
_TRACKERS = {
    "use_mlflow": "mlflow", "use_tensorboard": "tensorboard", "use_wandb": "wandb",
    "wandb_project": "wandb",
}  # fmt: skip
_RECOGNISED = ("chat_template", "sharegpt", "alpaca", "chatml", "llama3", "user_defined", "pass")


def vocabulary() -> Known:
    return known("axolotl.config")


def translate(draft: Draft, entries: Mapping[str, Entry], file: Path) -> None:
    with reading(draft, entries, vocabulary()) as keys:
        _method(keys)
        revision = keys.first("revision_of_model", "model_revision")
        common.translate_model(keys, "base_model", revision)
        _rows(keys)
        _weights(keys)
        common.translate_training(keys, "world_size")
        common.translate_checkpointing(keys)
        _trackers(keys)
        if draft.method == "dpo":
            _preferences(keys)
        for field in ("desirable_weight", "undesirable_weight") if draft.method == "kto" else ():
            keys.carry(f"kto_{field}", f"trainer.{field}")
        if draft.method != "sft":
            _under_trl(keys)


def _method(keys: Keys) -> None:
    for name, job in _OTHER_JOBS.items():
        if keys.get(name):
            raise lacking(f"{job} (`{name}`)")
    rl, adapter = keys.get("rl") and str(keys.get("rl")), keys.get("adapter")
    if (rl or None) not in _METHODS:
        refuse_if_mistyped("rl", rl, _METHODS)
        raise lacking(f"{'SimPO' if rl == 'simpo' else rl.upper()} (`rl: {rl}`)")
    if adapter not in (None, "lora", "qlora"):
        raise lacking(f"another kind of adapter (`adapter: {adapter}`)")
    keys.translate("rl", "method", _METHODS[rl or None])


def _trackers(keys: Keys) -> None:
    if asked := {name: tracker for name, tracker in _TRACKERS.items() if keys.get(name)}:
        trackers = list(dict.fromkeys(asked.values()))
        why = "wandb takes its project from `WANDB_PROJECT`." if "wandb_project" in asked else ""
        keys.translate(" ".join(asked), "tracking", trackers if trackers[1:] else trackers[0], why)


def _weights(keys: Keys) -> None:
    if not keys.has("adapter"):
        common.tune_every_weight(keys, "adapter")
        return
    targets = "lora_target_linear" if keys.get("lora_target_linear") else "lora_target_modules"
    common.translate_adapters(keys, "lora_r", targets)
    common.translate_bits(keys)
    keys.say("adapter", "translated", "Adapters are trained, as `lora` says.")


def _rows(keys: Keys) -> None:
    trained = keys.first("datasets", "pretraining_dataset")
    for name, to in ((trained, "data"), ("test_datasets", "eval_data")):
        if entry := keys.entry(name):
            items = entry.value if isinstance(entry.value, list) else [entry.value]
            sources = [
                source
                for index, item in enumerate(items)
                for source in _sources(keys.draft, item, f"{name}.{index}.", entry.place)
            ]
            keys.say(name, "translated", f"{set_sources(keys.draft, to, sources)}.")
    if not keys.has("test_datasets"):
        hold_out(keys, "val_set_size")
    if keys.draft.method != "grpo":
        why = "A longer row is cut, where Axolotl would leave it out."
        keys.translate("max_length", "max_length", keys.get("max_length"), why)
    if keys.get("train_on_inputs") and keys.draft.method == "sft":
        keys.translate("train_on_inputs", "train_on", "everything")
    keys.say("train_on_inputs", "no effect", "Only the answers are learnt here too.")
    keys.carry("default_system_message", "system")
    if keys.get("chat_template") == "chatml":
        keys.carry("chat_template", "chat_template")
    keys.carry("chat_template_kwargs", "template_options")
    keys.carry("tokens", "special_tokens")
    if is_count(keys.get("image_size")):
        keys.carry("image_size", "image_size")
    keys.say("image_size", "not supported", "`image_size` is one number: the longest side.")
    common.translate_packing(keys, "packing")
    if others := entries_of(keys.get("special_tokens"), "").keys() - {"pad_token"}:
        why = f"The model's own tokens are used, whatever {code(sorted(others))} says."
        keys.say("special_tokens", "not supported", why)
    keys.say("special_tokens", "no effect", "Padding is masked, so its token does not matter.")


def _sources(draft: Draft, item: object, at: str, place: str) -> list[SourceValues]:
    entries = entries_of({"path": item} if isinstance(item, str) else item, place)
    with reading(draft, entries, known("axolotl.dataset"), at) as keys:
        sources = read_sources(keys, keys.first("split", "train_on_split"))
        kind, columns = keys.get("type"), _columns(keys)
        if isinstance(kind, dict):
            with reading(
                draft, entries_of(kind, place), known("axolotl.type"), f"{at}type."
            ) as own:
                columns |= _columns(own)
                if own.get("system_prompt"):
                    own.carry("system_prompt", "system")
            keys.say("type", "translated", "It gives the source's `columns`.")
        elif kind in ("completion", "pretrain") or at.startswith("pretraining"):
            column = keys.first("field", "text_column")
            columns = {"text": keys.get(column) or "text"}
            keys.say(["type", column], "translated", "The rows are plain text.")
        elif str(kind).startswith(_RECOGNISED):
            why = "The shape is told from the columns, and written in the model's own template."
            keys.say("type", "auto", why)
        else:
            why = "Its code is not run. Name the `columns`, or give the rows as `$variable`."
            keys.say("type", "not supported", why)
    if draft.method == "dpo" and columns:
        columns = {"chosen": "chosen", "rejected": "rejected"} | columns
    elif "prompt" in columns and draft.method == "sft":
        columns.setdefault("completion", "output")
    return [source | ({"columns": columns} if columns else {}) for source in sources]


def _columns(keys: Keys) -> dict[str, Any]:
    keys.say([*_ROLES], "translated", "It is one of the source's `columns`.")
    return {role: keys.get(name) for name, role in _ROLES.items() if keys.get(name)}


def _preferences(keys: Keys) -> None:
    if keys.get("rl") == "ipo":
        keys.draft.note("translated", "rl", f"{keys.draft.set('trainer.loss_type', 'ipo')}.")
    for field in _DPO_FIELDS:
        keys.carry(f"dpo_{field}", f"trainer.{field}")
    keys.carry("precompute_ref_log_probs", "trainer.precompute_ref_log_probs")


def _under_trl(keys: Keys) -> None:
    keys.carry(keys.first("rl_beta", "dpo_beta"), "trainer.beta")
    entry = keys.entry("trl")
    entries = entries_of(entry.value, entry.place) if entry else {}
    groups = f"trl.{keys.draft.method}", "axolotl.trl"
    with reading(keys.draft, entries, known(*groups), "trl.") as inner:
        if keys.draft.method == "grpo":
            translate_named_rewards(inner)
            inner.carry("chat_template_kwargs", "template_options")
    keys.say("trl", "translated", "Each of its keys is listed.")
