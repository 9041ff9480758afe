"""A script's model, from the trainer back to where it was loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

from ftmagic.importers import common
from ftmagic.importers.draft import Draft, lacking
from ftmagic.importers.python.values import Call, Part, is_call, is_unsloths, name_of
from ftmagic.importers.source_keys import Entry, Keys, entries_of, known, reading

_PASSING_IT_ON = ("to", "cuda", "half", "bfloat16", "float", "train", "eval", "merge_and_unload")
_PREPARING = ("prepare_model_for_kbit_training", "prepare_model_for_int8_training")
_OTHER_KINDS = ("Seq2Seq", "Classification", "Whisper", "T5", "Bart")
_NAME = "pretrained_model_name_or_path"
_ADAPTER_FIRST = "Merge that adapter into its base, and give the result as `model`."


def translate_model(trainer: Keys, calls: Sequence[Call]) -> None:
    draft, entry = trainer.draft, trainer.entry("model") or Entry(None)
    chain = _chain(draft, entry.value)
    loader = chain[-1] if is_call(chain[-1], "from_pretrained") else None
    if loader and any(kind in name_of(loader.owner) for kind in _OTHER_KINDS):
        raise lacking(f"another kind of model than a causal one (`{name_of(loader.owner)}`)")
    if loader and name_of(loader.owner).startswith("AutoPeft"):
        draft.note("not supported", name_of(loader.owner), _ADAPTER_FIRST)
    entries = _loading(trainer, loader, entry)
    groups = [
        "transformers.from_pretrained",
        *(["unsloth.from_pretrained"] if is_unsloths(loader) else []),
    ]
    with reading(draft, entries, known(*groups)) as keys:
        common.translate_model(keys, keys.first(_NAME, "model_name"), "revision")
        adapting = next((each for each in chain if is_call(each, "get_peft_model")), None)
        if not keys.get("full_finetuning") and _adapters(trainer, adapting, calls):
            _bits(keys)
        elif isinstance(chain[-1], str) or loader:
            common.tune_every_weight(keys, "full_finetuning")
        else:
            draft.leave_open("lora", "How the model is made is known only when the script runs.")
        if is_unsloths(loader) and draft.method != "grpo":
            keys.carry("max_seq_length", "max_length")
        _recomputing(keys)
    trainer.say(
        "model model_init_kwargs quantization_config", "translated", "Its parts are listed."
    )
    trainer.say("ref_model", "no effect", "The reference is the model that the run begins with.")
    common.refuse_remote_code(trainer)
    _checkpointing(trainer, chain, calls)


def _chain(draft: Draft, model: Any) -> list[Any]:
    """The model, and each thing that it was made from."""
    chain = [model]
    while True:
        if (isinstance(model, Part) and model.key == 0) or is_call(model, *_PASSING_IT_ON):
            model = model.owner
        elif is_call(model, "get_peft_model", *_PREPARING):
            model = model.value("model")
        elif is_call(model, "setup_chat_format", "clone_chat_template"):
            draft.note("not supported", model.name, "Name the template as `chat_template`.")
            model = model.value("model")
        elif is_call(model, "from_pretrained") and name_of(model.owner).startswith("PeftModel"):
            draft.note("not supported", name_of(model.owner), _ADAPTER_FIRST)
            model = model.value("model")
        else:
            return chain
        chain.append(model)


def _loading(trainer: Keys, loader: Call | None, model: Entry) -> dict[str, Entry]:
    if loader:
        return loader.entries("model_name" if is_unsloths(loader) else _NAME)
    entries = {_NAME: model}
    if options := trainer.entry("model_init_kwargs"):
        entries |= entries_of(options.value, options.place)
    if quantization := trainer.entry("quantization_config"):
        entries["quantization_config"] = quantization
    return entries


def _adapters(trainer: Keys, adapting: Call | None, calls: Sequence[Call]) -> bool:
    added = [each.value("adapter_config") for each in calls if each.name == "add_adapter"]
    config = trainer.get("peft_config") or next(iter(added), None)
    groups = ["peft.LoraConfig"]
    if adapting and is_unsloths(adapting):
        entries: Mapping[str, Entry] = adapting.entries("model", "r", "target_modules")
        groups.append("unsloth.get_peft_model")
    elif not (config := adapting.value("model", "peft_config") if adapting else config):
        return False
    elif is_call(config, "LoraConfig"):
        entries = config.entries()
    elif isinstance(config, Call) and config.name.endswith("Config"):
        raise lacking(f"another kind of adapter (`{config.name}`)")
    else:
        trainer.draft.leave_open("lora", "The adapters are known only when the script runs.")
        entries = {}
        groups.clear()
    if groups:
        with reading(trainer.draft, entries, known(*groups)) as keys:
            common.translate_adapters(keys, "r", "target_modules")
            keys.say("model", "translated", "It gets the adapters.")
            _tower(keys, adapting)
            _recomputing(keys)
    trainer.say("peft_config", "translated", "Its parts are listed.")
    return True


def _tower(keys: Keys, adapting: Call | None) -> None:
    """Unsloth's class for vision adapts it, and every linear layer, unless it is told otherwise."""
    name, sees = "finetune_vision_layers", keys.draft.has_images
    if sees and adapting and is_unsloths(adapting) and keys.get(name) is not False:
        keys.draft.note("translated", name, f"{keys.draft.set('lora.vision', True)}.")
        keys.say(name, "translated", "The vision tower gets adapters.")
    if sees and adapting and is_unsloths(adapting) and not keys.has("target_modules"):
        keys.draft.set("lora.targets", "all-linear")
    keys.say(name, "no effect", "The tower stays frozen." if sees else "No row holds an image.")


def _bits(keys: Keys) -> None:
    config = keys.get("quantization_config")
    if is_call(config, "BitsAndBytesConfig"):
        with reading(keys.draft, config.entries(), known("transformers.BitsAndBytesConfig")) as its:
            common.translate_bits(its)
        keys.say("quantization_config", "translated", "Its parts are listed.")
    elif config is not None:
        keys.leave_open("quantization_config", "quantization")
    elif keys.get("load_in_16bit"):
        keys.translate("load_in_16bit", "quantization", "none")
    else:
        common.translate_bits(keys)


def _recomputing(keys: Keys) -> None:
    """Unsloth's own switch. Its loader's comes second, and yields to that of the adapters."""
    name = "use_gradient_checkpointing"
    if keys.get(name) is not None and not keys.draft.get("checkpointing"):
        value = keys.get(name)
        keys.translate(
            name, "checkpointing", "offload" if value == "unsloth" else "on" if value else "off"
        )


def _checkpointing(trainer: Keys, chain: list[Any], calls: Sequence[Call]) -> None:
    draft, switch = trainer.draft, "use_gradient_checkpointing"
    preparing = [each for each in chain if is_call(each, *_PREPARING)]
    turning_on = [each for each in preparing if each.value("model", switch) is not False]
    turning_on += [each for each in calls if each.name == "gradient_checkpointing_enable"]
    if turning_on and not draft.get("checkpointing"):
        draft.note("translated", turning_on[0].name, f"{draft.set('checkpointing', 'on')}.")
    if draft.get("checkpointing"):
        why = "Checkpointing is set on the model itself."
        trainer.say("gradient_checkpointing activation_checkpointing", "no effect", why)
    else:
        common.translate_checkpointing(trainer)
