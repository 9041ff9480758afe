"""A LLaMA-Factory config."""

import math
from collections.abc import Mapping
from pathlib import Path

from ftmagic.importers import training, weights
from ftmagic.importers.draft import Draft, lacking, refuse_if_mistyped
from ftmagic.importers.known import Known, known
from ftmagic.importers.llamafactory_rows import names_in, translate_rows
from ftmagic.importers.source_keys import Entry, Keys, is_count, reading
from ftmagic.messages import FtmagicError

_LACKING = {
    "rm": "reward modelling", "ppo": "PPO", "orpo": "ORPO", "simpo": "SimPO",
    "kto_pair": "paired KTO", "freeze": "freeze tuning", "oft": "OFT",
}  # fmt: skip
_KTO_FIELDS = {
    "pref_beta": "beta",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
}
_HAS = {
    "stage": ("sft", "pt", "dpo", "kto"),
    "finetuning_type": ("lora", "full"),
    "pref_loss": ("sigmoid", "hinge", "ipo"),
}


def vocabulary() -> Known:
    arguments = "transformers.TrainingArguments", "transformers.Seq2SeqTrainingArguments"
    return known(*arguments, "llamafactory.config")


def translate(draft: Draft, entries: Mapping[str, Entry], file: Path) -> None:
    with reading(draft, entries, vocabulary()) as keys:
        _refuse_other_jobs(keys)
        keys.translate("stage", "method", "sft" if keys.get("stage") == "pt" else keys.get("stage"))
        weights.translate_model(keys, "model_name_or_path", "model_revision")
        translate_rows(keys, file)
        _what_is_learnt(keys)
        _weights(keys)
        training.translate_training(keys, "ray_num_workers")
        _checkpointing(keys)
        _images(keys)


def _images(keys: Keys) -> None:
    if is_count(pixels := keys.get("image_max_pixels")):
        keys.translate("image_max_pixels", "image_size", math.isqrt(pixels))
    if keys.get("freeze_vision_tower") is False and keys.draft.get("lora") != "none":
        keys.translate("freeze_vision_tower", "lora.vision", True)
    keys.say("freeze_vision_tower", "auto", "The tower is frozen, unless `lora.vision` is set.")


def _refuse_other_jobs(keys: Keys) -> None:
    for name, choices in _HAS.items():
        value = keys.get(name)
        if value not in choices and (name != "pref_loss" or keys.get("stage") == "dpo"):
            refuse_if_mistyped(name, value, choices)
            raise lacking(f"{_LACKING.get(str(value), 'something')} (`{name}: {value}`)")
    if keys.get("do_train") is False or (keys.has("export_dir") and not keys.has("dataset")):
        raise FtmagicError(
            "This config evaluates or exports a model, and does not train one.",
            "Import the one that has `do_train: true`.",
            id="import-refused",
        )


def _what_is_learnt(keys: Keys) -> None:
    keys.carry("cutoff_len", "max_length")
    keys.carry("default_system", "system")
    if keys.get("template") == "chatml":
        keys.carry("template", "chat_template")
    adding = ("add_special_tokens", "new_special_tokens", "add_tokens")
    if tokens := [token for name in adding if keys.has(name) for token in names_in(keys.get(name))]:
        keys.translate(" ".join(adding), "special_tokens", tokens)
    keys.say("resize_vocab", "auto", "The embeddings grow where added tokens need it.")
    keys.carry("enable_thinking", "template_options.enable_thinking")
    for name in ("packing", "neat_packing"):
        training.translate_packing(keys, name)
    if keys.get("stage") == "pt" and not keys.has("packing"):
        why = "Pretraining packs by default. Here each text is a row, and is cut at `max_length`."
        keys.draft.note("not supported", "packing", why)
    if keys.draft.method == "dpo":
        _preferences(keys)
    elif keys.draft.method == "kto":
        for theirs, ours in _KTO_FIELDS.items():
            keys.carry(theirs, f"trainer.{ours}")
        if keys.get("pref_ftx"):
            keys.say("pref_ftx", "not supported", "KTO's loss has no supervised term here.")
    elif keys.get("train_on_prompt"):
        keys.translate("train_on_prompt", "train_on", "everything")
    elif keys.get("mask_history"):
        keys.translate("mask_history", "train_on", "last_answer")


def _preferences(keys: Keys) -> None:
    keys.carry("pref_beta", "trainer.beta")
    keys.carry("dpo_label_smoothing", "trainer.label_smoothing")
    keys.carry("ld_alpha", "trainer.ld_alpha")
    if weight := keys.get("pref_ftx"):
        keys.translate("pref_ftx", "trainer.loss_weights", [1.0, weight])
        keys.translate("pref_loss", "trainer.loss_type", [keys.get("pref_loss"), "sft"])
    elif keys.has("pref_loss"):
        keys.carry("pref_loss", "trainer.loss_type")


def _weights(keys: Keys) -> None:
    if keys.get("finetuning_type") == "full":
        weights.tune_every_weight(keys, "finetuning_type")
        return
    weights.translate_adapters(keys, "lora_rank", "lora_target")
    keys.say("finetuning_type", "translated", "Adapters are trained, as `lora` says.")
    if not keys.has("lora_alpha") and is_count(rank := keys.get("lora_rank")):
        keys.translate("lora_alpha", "lora.alpha", 2 * rank, "Twice the rank.")
    bits = keys.get("quantization_bit")
    if bits not in (None, 4, 8):
        keys.say("quantization_bit", "not supported", "There are 4 bits and 8. It takes 4.")
    stored = "none" if bits is None else "8bit" if bits == 8 else "4bit"
    keys.translate("quantization_bit", "quantization", stored)
    if bits and keys.get("quantization_method") in ("bnb", "bitsandbytes"):
        keys.say("quantization_method", "carried", "bitsandbytes quantizes here too.")
    elif bits:
        keys.say("quantization_method", "not supported", "bitsandbytes quantizes here.")
    if stored == "4bit":
        weights.note_4bit_kind(keys, "quantization_type", "double_quantization")


def _checkpointing(keys: Keys) -> None:
    switch = "disable_gradient_checkpointing"
    why = f"LLaMA-Factory checkpoints unless `{switch}` is set, whatever this says."
    keys.say("gradient_checkpointing activation_checkpointing", "no effect", why)
    if keys.get(switch):
        keys.translate(switch, "checkpointing", "off")
    elif keys.get("use_unsloth_gc"):
        keys.translate(f"use_unsloth_gc {switch}", "checkpointing", "offload")
    else:
        keys.translate(switch, "checkpointing", "on", "`auto` would checkpoint only what it must.")
