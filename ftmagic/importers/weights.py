"""The model, how its frozen weights are stored, and its adapters."""

import re
from typing import Any

from ftmagic.importers.draft import Draft
from ftmagic.importers.source_keys import Keys, is_plain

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
    """From `load_in_4bit` and `load_in_8bit`."""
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
