"""A script or a notebook that uses TRL or Unsloth. It is read, and never run."""

from collections.abc import Sequence
from pathlib import Path

from ftmagic.importers import trl
from ftmagic.importers.draft import Draft, Options, lacking
from ftmagic.importers.files import unreadable
from ftmagic.importers.python.excerpt import Needs
from ftmagic.importers.python.expressions import TooLong
from ftmagic.importers.python.model import translate_model
from ftmagic.importers.python.rows import takes_images, translate_rows
from ftmagic.importers.python.statements import Walk
from ftmagic.importers.python.values import Call, Settings, is_call, read_cells
from ftmagic.importers.source_keys import STARRED, Entry, Keys, is_count, known, reading
from ftmagic.messages import FtmagicError

_METHODS = {
    "SFTTrainer": "sft",
    "UnslothTrainer": "sft",
    "DPOTrainer": "dpo",
    "KTOTrainer": "kto",
    "GRPOTrainer": "grpo",
}
_POSITIONAL = {
    "sft": ("model", "args", "data_collator", "train_dataset", "eval_dataset"),
    "dpo": ("model", "ref_model", "args"),
    "kto": ("model", "ref_model", "args", "train_dataset", "eval_dataset"),
    "grpo": ("model", "reward_funcs", "args", "train_dataset", "eval_dataset"),
}
_PADDING = ("DataCollatorForSeq2Seq", "DataCollatorForLanguageModeling", "DataCollatorWithPadding")
_AS_IT_IS = "`%%finetune --python` runs the script as it is."
_BESIDE_THE_KEYS = {
    "class": f"The script's own trainer class is left out. {_AS_IT_IS}",
    "get_chat_template": "The model's own is used, unless you set `chat_template`.",
    "resize_token_embeddings": "The vocabulary stays the model's own.",
}


def translate_script(path: Path, options: Options) -> Draft:
    draft = Draft("TRL", options)
    try:
        walk = Walk(read_cells(path, draft))
        draft.tool = "Unsloth" if "unsloth" in walk.modules else "TRL"
        _translate(draft, _trainer(draft, walk.calls, path), walk.calls)
    except (TooLong, RecursionError):
        fix = "Import a copy with the training code alone."
        raise unreadable(f"`{path}` is too intricate to follow without running it.", fix) from None
    return draft


def _trainer(draft: Draft, calls: Sequence[Call], path: Path) -> Call:
    """The last, or the last of the method that was asked for."""
    every, asked = [each for each in calls if each.name.endswith("Trainer")], draft.options.method
    if fitting := [each for each in every if not asked or _METHODS.get(each.name) == asked]:
        chosen = fitting[-1]
    else:
        raise FtmagicError(
            f"`{path}` builds no {f'{asked.upper()}Trainer' if asked else 'trainer'}.",
            "Import the file that calls `SFTTrainer`, `DPOTrainer`, `KTOTrainer` or `GRPOTrainer`.",
            id="import-refused",
        )
    if chosen.name not in _METHODS:
        kind = trl.LACKING.get(chosen.name.lower().removesuffix("trainer"))
        raise lacking(f"{kind or 'another trainer'} (`{chosen.name}`)")
    for other in (each for each in every if each is not chosen):
        why = f"The one in {other.place} is left out. `--method` chooses among methods."
        draft.note("not supported", other.name, why)
    return chosen


def _translate(draft: Draft, trainer: Call, calls: Sequence[Call]) -> None:
    method = _METHODS[trainer.name]
    draft.note("translated", trainer.name, f"{draft.set('method', method)}.")
    own = trainer.entries(*_POSITIONAL[method])
    config = own["args"].value if "args" in own else None
    draft.has_images = takes_images(trainer, own.get("data_collator"), calls)
    if draft.has_images and method != "sft":
        raise lacking(f"{method.upper()} on images")
    groups = (*trl.groups_of(method), "transformers.Trainer")
    vocabulary = known(*groups, *(["unsloth.config"] if draft.tool == "Unsloth" else []))
    if is_call(config, "TrainingArguments"):
        vocabulary.defaults["learning_rate"] = known(groups[0]).defaults["learning_rate"]
    needs = Needs(draft, trainer)
    with reading(draft, _merged(draft, config, own), vocabulary) as keys:
        translate_model(keys, calls)
        translate_rows(keys, needs, calls)
        if method == "grpo":
            needs.rewards(keys)
        _callbacks(keys)
        trl.translate_config(keys)
        _objects(keys)
    for name in sorted(_BESIDE_THE_KEYS.keys() & {each.name for each in calls}):
        draft.note("not supported", name, _BESIDE_THE_KEYS[name])
    values = (v for s in trainer.before for v in (s.value if type(s.value) is list else [s.value]))
    if any(isinstance(each, Settings) and each.is_parsed for each in values):
        draft.note("default", "command line", "Each of the script's options is at its default.")
    draft.code = needs.code()


def _merged(draft: Draft, config: object, own: dict[str, Entry]) -> dict[str, Entry]:
    """Older trainers took some of the config's keys themselves, and overrode it."""
    if not isinstance(config, Call) or not config.name.endswith(("Config", "Arguments")):
        if config is not None:
            why = "The trainer's `args` are known only when the script runs. If they come from a "
            for key in ("learning_rate", "batch_size", "epochs"):
                draft.leave_open(key, f"{why}YAML file, import that.")
        return own
    entries = config.entries("output_dir")
    for name in sorted(entries.keys() & own.keys() - {STARRED}):
        draft.note("no effect", f"{config.name}.{name}", "The trainer's own takes its place.")
    return entries | own


def _callbacks(keys: Keys) -> None:
    given = keys.get("callbacks") or []
    listed = given if isinstance(given, list) else [given]
    stopping = [each for each in listed if is_call(each, "EarlyStoppingCallback")]
    remarks = []
    for each in stopping[:1]:
        patience = each.value("early_stopping_patience") or 1
        if is_count(patience):
            remarks += [f"{keys.draft.set('patience', patience)}."]
        else:
            keys.draft.leave_open("patience", "Its value is known only when the script runs.")
            remarks += ["It goes into `patience`."]
    if len(stopping) < len(listed):
        remarks += ["Name the script's own callbacks under `callbacks`, as `$variables`."]
        keys.say("callbacks", "not supported", " ".join(remarks))
    elif remarks:
        keys.say("callbacks", "translated", remarks[0])


def _objects(keys: Keys) -> None:
    keys.say("args", "translated", "Its parts are listed.")
    keys.say("tokenizer processing_class", "auto", "The model's own tokenizer is used.")
    if keys.draft.has_images or is_call(keys.get("data_collator"), *_PADDING):
        keys.say("data_collator", "auto", "ftmagic lays out the batches.")
    keys.say("data_collator", "not supported", f"ftmagic lays out the batches. {_AS_IT_IS}")
