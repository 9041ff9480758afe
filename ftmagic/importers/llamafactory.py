"""A LLaMA-Factory config, with the data sets that its `dataset_info.json` defines."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftmagic.importers import common
from ftmagic.importers.common import SourceValues, hold_out, set_sources
from ftmagic.importers.draft import Draft, lacking, refuse_if_mistyped
from ftmagic.importers.files import read_bytes
from ftmagic.importers.source_keys import Entry, Keys, Known, entries_of, is_count, known, reading
from ftmagic.messages import FtmagicError, code, did_you_mean
from ftmagic.recipe.parser import FILL_IN
from ftmagic.serving.turns import ROLES

_INFO = "dataset_info.json"
_ROLES = {
    "prompt": "prompt", "query": "input", "response": "completion", "history": "history",
    "messages": "messages", "system": "system", "tools": "tools", "chosen": "chosen",
    "rejected": "rejected", "kto_tag": "label", "images": "image",
}  # fmt: skip
_FIELDS_OF_TURNS = ("role", "content", "from", "value")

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


def translate_rows(keys: Keys, config: Path) -> None:
    info = _find_info(str(keys.get("dataset_dir")), config)
    defined = _read_info(info) if info else {}
    for name, to in (("dataset", "data"), ("eval_dataset", "eval_data")):
        if keys.has(name):
            sources = [
                _source(keys, name, each, info, defined) for each in names_in(keys.get(name))
            ]
            keys.say(name, "translated", f"{set_sources(keys.draft, to, sources)}.")
    if not keys.has("eval_dataset"):
        hold_out(keys, "val_size")
    keys.say("dataset_dir", "translated", f"Names are looked up in `{info or _INFO}`.")
    keys.say("max_samples", "translated", "It is each source's `limit`.")


def names_in(value: object) -> list[str]:
    return [str(each).strip() for each in (value if type(value) is list else str(value).split(","))]


def _find_info(folder: str, config: Path) -> Path | None:
    """LLaMA-Factory runs from its own root, which is some way above the config."""
    roots = [Path(), *config.absolute().parents]
    places = [
        *(root / os.path.expanduser(folder) / _INFO for root in roots),
        config.with_name(_INFO),
    ]
    return next(filter(os.path.isfile, places), None)


def _read_info(path: Path) -> dict[str, Any]:
    try:
        defined = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FtmagicError(f"`{path}` is not valid JSON: {error}.", "Mend it.") from None
    return defined if isinstance(defined, dict) else {}


def _source(
    keys: Keys, key: str, name: str, info: Path | None, defined: dict[str, object]
) -> SourceValues:
    if keys.get("dataset_dir") == "ONLINE":
        source: SourceValues = {"source": name}
    elif info and name in defined:
        entries = entries_of(defined[name], _INFO)
        with reading(keys.draft, entries, known("llamafactory.dataset"), f"{name}.") as described:
            source = _described(described, info.parent, is_text=keys.get("stage") == "pt")
    else:
        cause = (
            f"`{info}` does not define `{name}`. {did_you_mean(name, defined)}".strip()
            if info
            else f"No `{_INFO}` is in `{keys.get('dataset_dir')}` or beside the config."
        )
        keys.say(key, "to fill in", f"{cause} Name the file or the Hub id.")
        return {"source": FILL_IN}
    if is_count(most := keys.get("max_samples")):
        sample = source.get("sample", 0)
        source |= {"sample": min(sample, most)} if is_count(sample) else {"limit": most}
    return source


def _described(keys: Keys, folder: Path, *, is_text: bool) -> SourceValues:
    if keys.has("hf_hub_url"):
        chosen = {"source": "hf_hub_url", "config": "subset", "split": "split"}
        source = {ours: str(keys.get(name)) for ours, name in chosen.items() if keys.has(name)}
        keys.say([*chosen.values()], "translated", "It is part of the source.")
    elif keys.has("file_name"):
        path = os.path.abspath(folder / str(keys.get("file_name")))
        is_near = Path(path).is_relative_to(Path.cwd())
        source = {"source": f"./{os.path.relpath(path)}" if is_near else path}
        keys.say("file_name", "translated", "It is the source.")
    else:
        source = {"source": FILL_IN}
        keys.draft.note("to fill in", "data", "A data set is neither a file nor on the Hub.")
    more: SourceValues = {"sample": keys.get("num_samples")} if keys.has("num_samples") else {}
    keys.say("num_samples", "translated", "It is the source's `sample`, which repeats no row.")
    if columns := _columns(keys, is_text):
        more["columns"] = columns
    _tags(keys)
    return source | more


def _columns(keys: Keys, is_text: bool) -> dict[str, Any]:
    named = {name: each.value for name, each in entries_of(keys.get("columns"), "").items()}
    if others := [name for name in named if name not in _ROLES]:
        keys.say("columns", "not supported", f"Rows are trained on without {code(others)}.")
    keys.say("columns", "translated", "They are the source's `columns`.")
    if is_text:
        return {"text": named.get("prompt", "instruction")}
    return {_ROLES[name]: column for name, column in named.items() if name in _ROLES and column}


def _tags(keys: Keys) -> None:
    tags = (str(each.value).lower() for each in entries_of(keys.get("tags"), "").values())
    if others := [tag for tag in tags if tag not in (*ROLES, *_FIELDS_OF_TURNS)]:
        why = f"Rename {code(others)} in the rows, to `role`, `content`, `user` and `assistant`."
        keys.say("tags", "not supported", why)
    keys.say("tags", "no effect", "Turns are read in this spelling.")


def vocabulary() -> Known:
    arguments = "transformers.TrainingArguments", "transformers.Seq2SeqTrainingArguments"
    return known(*arguments, "llamafactory.config")


def translate(draft: Draft, entries: Mapping[str, Entry], file: Path) -> None:
    with reading(draft, entries, vocabulary()) as keys:
        _refuse_other_jobs(keys)
        keys.translate("stage", "method", "sft" if keys.get("stage") == "pt" else keys.get("stage"))
        common.translate_model(keys, "model_name_or_path", "model_revision")
        translate_rows(keys, file)
        _what_is_learnt(keys)
        _weights(keys)
        common.translate_training(keys, "ray_num_workers")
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
        common.translate_packing(keys, name)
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
        common.tune_every_weight(keys, "finetuning_type")
        return
    common.translate_adapters(keys, "lora_rank", "lora_target")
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
        common.note_4bit_kind(keys, "quantization_type", "double_quantization")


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
