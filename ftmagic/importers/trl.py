"""TRL's own keys: those of its configs, and a YAML file for its command."""

import re
from collections.abc import Mapping
from pathlib import Path

from ftmagic.importers import common
from ftmagic.importers.common import (
    hold_out,
    learn_as_trl_does,
    read_sources,
    set_sources,
    sources_of,
)
from ftmagic.importers.draft import Draft, lacking
from ftmagic.importers.source_keys import Entry, Keys, Known, entries_of, known, reading
from ftmagic.methods import METHODS

LACKING = {
    "orpo": "ORPO", "cpo": "CPO", "ppo": "PPO", "rloo": "RLOO", "gkd": "GKD",
    "bco": "BCO", "xpo": "XPO", "prm": "process reward modelling", "reward": "reward modelling",
    "onlinedpo": "online DPO", "nashmd": "Nash-MD", "distillation": "distillation",
}  # fmt: skip
_SIGNS = {
    "grpo": ("reward_funcs", "num_generations", "use_vllm"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "cpo": ("cpo_alpha", "simpo_gamma"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "max_prompt_length", "precompute_ref_log_probs", "label_smoothing"),
    "sft": ("packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss"),
}


def groups_of(method: str) -> tuple[str, ...]:
    return "transformers.TrainingArguments", "trl.every", f"trl.{method}"


def vocabulary() -> Known:
    return known(*groups_of("sft"), "trl.dpo", "trl.kto", "trl.grpo", "trl.command")


def translate(draft: Draft, entries: Mapping[str, Entry], file: Path) -> None:
    method = draft.options.method or _method_of(entries, file)
    guess = "" if draft.options.method else " It is a guess, which `--method` overrides."
    why = f"The command names it, and not the file.{guess}"
    draft.note("translated", f"trl {method}", f"{draft.set('method', method)}. {why}")
    with reading(draft, entries, known(*groups_of(method), "trl.command")) as keys:
        common.translate_model(keys, "model_name_or_path", "model_revision")
        _rows(keys)
        if keys.get("use_peft"):
            common.translate_adapters(keys, "lora_r", "lora_target_modules")
            common.translate_bits(keys, "use_bnb_nested_quant")
            keys.say("use_peft", "translated", "Adapters are trained, as `lora` says.")
        else:
            common.tune_every_weight(keys, "use_peft")
        if method == "grpo":
            translate_named_rewards(keys)
        keys.say("model_init_kwargs", "no effect", "TRL's command overwrites it.")
        common.translate_checkpointing(keys)
        translate_config(keys, "num_processes")


def translate_config(keys: Keys, devices_key: str = "") -> None:
    """What a script and the command have in common. The rows must have been translated."""
    common.translate_training(keys, devices_key)
    draft = keys.draft
    if draft.method == "grpo":
        keys.carry("chat_template_kwargs", "template_options")
        return
    length = keys.first("max_length", "max_seq_length")
    if keys.has(length) or not (draft.get("max_length") or keys.is_emptied(length)):
        keys.carry(length, "max_length")
    if draft.method in ("dpo", "kto"):
        keys.carry("loss_type", "trainer.loss_type")
        return
    keys.carry("chat_template_path", "chat_template")
    common.translate_packing(keys, "packing")
    if not (draft.get("columns") or draft.has_images) and keys.has("dataset_text_field"):
        keys.translate("dataset_text_field", "columns", {"text": keys.get("dataset_text_field")})
    if keys.get("assistant_only_loss") or keys.get("completion_only_loss"):
        keys.translate("assistant_only_loss completion_only_loss", "train_on", "answers")
    elif keys.get("completion_only_loss") is False:
        keys.translate("completion_only_loss", "train_on", "everything")
    elif not draft.get("train_on"):
        learn_as_trl_does(draft)


def translate_named_rewards(keys: Keys) -> None:
    """`module.function`, or a function of `trl.rewards` by its name alone."""
    names = keys.get("reward_funcs")
    if not names:
        keys.draft.leave_open("rewards", "The source names no reward function.")
        return
    parts = (str(each).rpartition(".") for each in (names if type(names) is list else [names]))
    labels = [f"{module or 'trl.rewards'}:{name}" for module, _, name in parts]
    keys.translate("reward_funcs", "rewards", labels)


def _method_of(entries: Mapping[str, Entry], file: Path) -> str:
    output = entries["output_dir"].value if "output_dir" in entries else ""
    words = re.findall("[a-z]+", f"{file.stem} {Path(str(output)).name}".lower())
    by_name = [word for word in words if word in (*METHODS, *LACKING)]
    by_keys = [method for method, signs in _SIGNS.items() if entries.keys() & set(signs)]
    # Several methods share DPO's keys, and RLOO has GRPO's.
    is_shared = by_keys[:1] == ["dpo"] or (by_keys[:1] == ["grpo"] and "rloo" in by_name)
    named = [each for each in by_name if each != "sft"] if is_shared else []
    method = next(iter(named or by_keys or by_name), "sft")
    if method in LACKING:
        raise lacking(f"{LACKING[method]}, by its name or its keys (`--method` overrides that)")
    return method


def _rows(keys: Keys) -> None:
    draft = keys.draft
    if entry := keys.entry("datasets"):
        sources = []
        for index, item in enumerate(entry.value if type(entry.value) is list else [entry.value]):
            entries = entries_of(item, entry.place)
            with reading(draft, entries, known("trl.dataset"), f"datasets.{index}.") as each:
                sources += read_sources(each)
        keys.say("datasets", "translated", f"{set_sources(draft, 'data', sources)}.")
        hold_out(keys, "test_split_size")
        return
    schedule = keys.get(keys.first("eval_strategy", "evaluation_strategy"))
    splits = {"data": "dataset_train_split"}
    if schedule not in (None, False, "no"):
        splits["eval_data"] = "dataset_test_split"
    else:
        keys.translate("eval_strategy", "eval_data", "none")
    for to, split in splits.items():
        path, config = keys.get("dataset_name"), keys.get("dataset_config")
        if found := sources_of(path, config, keys.get(split), None):
            line = set_sources(draft, to, found)
            keys.say(["dataset_name", "dataset_config", split], "translated", f"{line}.")
        elif keys.has("dataset_name"):
            keys.leave_open("dataset_name", to, "A Hub id is `owner/name`, and a split is whole.")
