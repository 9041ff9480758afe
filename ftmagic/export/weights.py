"""A trained model as a folder that transformers or PEFT loads, with the base's own files."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ftmagic.export.templates import with_its_defaults
from ftmagic.host.internals import ignored_on_loading, without_progress_bars
from ftmagic.host.survey import host_memory
from ftmagic.inference.tuned_model import TunedModel, return_freed_memory
from ftmagic.messages import FtmagicError, size
from ftmagic.models import hub
from ftmagic.models.device import DTYPES
from ftmagic.models.libraries import silenced
from ftmagic.models.merging import merged_copy
from ftmagic.models.saving import add_older_names, edited, greedy_config
from ftmagic.recipe.derived import lora_of, model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checkpoints import TOKENIZER_FILES
from ftmagic.records.facts import Planned
from ftmagic.records.files import copy_once
from ftmagic.records.model import ChatTemplate, Precision
from ftmagic.runs.history import HISTORY_FILE
from ftmagic.serving.chat import ChatFormat

# What a checkpoint holds beside its adapter.
_TRAINER_STATE = ("*.pt", "*.pth", "trainer_state.json", "whole.json", HISTORY_FILE)
_SHARD_BYTES = 2 * 10**9


def keep_published_files(
    base: Path, folder: Path, tokenizer: PreTrainedTokenizerBase, *, trusted: bool
) -> None:
    """`folder` holds what transformers saved, with `tokenizer` as it was trained."""
    if (folder / "config.json").exists():
        _keep_config(base, folder)
    _keep_tokenizer(base, folder, tokenizer, trusted)
    for path in base.glob("*processor_config.json"):
        shutil.copyfile(path, folder / path.name)
    add_older_names(folder)
    # vLLM does not read `do_sample`. transformers would refuse to save this beside it.
    with edited(folder / "generation_config.json") as generation:
        generation["temperature"] = 0.0


def keep_unloaded_weights(base: Path, folder: Path, patterns: list[str]) -> None:
    """Keep the weights for which transformers has no place, such as the head that a server drafts
    with."""
    sources, exported = (_files_by_key(each) for each in (base, folder))
    unloaded = [
        key for key in sources.keys() - exported if any(re.search(p, key) for p in patterns)
    ]
    tensors = {}
    for key in unloaded:
        with safe_open(base / sources[key], "pt") as file:
            tensors[key] = file.get_tensor(key)
    # Old checkpoints hold masks, and quantized ones hold what only their own loader reads.
    if not tensors or not all(each.is_floating_point() for each in tensors.values()):
        return
    if (single := folder / "model.safetensors").exists():  # which would be read in an index's place
        exported = dict.fromkeys(
            exported, single.rename(folder / "model-00001-of-00002.safetensors").name
        )
    count = len(set(exported.values())) + 1
    save_file(
        tensors, folder / (name := f"model-{count:05}-of-{count:05}.safetensors"), {"format": "pt"}
    )
    with edited(folder / "model.safetensors.index.json") as index:
        index |= {
            "metadata": index.get("metadata", {}),
            "weight_map": exported | dict.fromkeys(tensors, name),
        }


def _files_by_key(folder: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path.name)
    return files


def _keep_config(base: Path, folder: Path) -> None:
    saved, published = (json.loads((each / "config.json").read_bytes()) for each in (folder, base))
    if saved.get("model_type") != published.get("model_type"):
        return  # only the language model was taken out of a larger one
    shutil.copyfile(base / "config.json", folder / "config.json")
    if "auto_map" in published:
        for path in base.glob("*.py"):
            shutil.copyfile(path, folder / path.name)
    with edited(folder / "config.json") as config:
        config["architectures"] = saved["architectures"]
        config.pop("quantization_config", None)
        if not config.keys() & {"dtype", "torch_dtype"}:
            config["torch_dtype"] = saved["dtype"]
        for part in (config, *(each for each in config.values() if isinstance(each, dict))):
            changed = dict.fromkeys(("dtype", "torch_dtype"), saved["dtype"]) | {"use_cache": True}
            part |= {name: value for name, value in changed.items() if name in part}
        text, saved_text = (each.get("text_config") or each for each in (config, saved))
        for part in (config, text) if "vocab_size" in saved_text else ():
            if part is text or "vocab_size" in part:
                part["vocab_size"] = saved_text["vocab_size"]
        if saved.get("tie_word_embeddings") is False:
            for part in (config, config.get("text_config") or {}):
                part["tie_word_embeddings"] = False


def _keep_tokenizer(
    base: Path, folder: Path, tokenizer: PreTrainedTokenizerBase, trusted: bool
) -> None:
    """Beside another config, or none, the same files can give another tokenizer."""
    with tempfile.TemporaryDirectory() as local:
        trial = Path(local)
        for path in (*_files(base, TOKENIZER_FILES), *_files(folder, ("config.json", "*.py"))):
            shutil.copyfile(path, trial / path.name)
        try:
            published = AutoTokenizer.from_pretrained(trial, trust_remote_code=trusted)
        except (OSError, ValueError):
            return
        if _workings(published) != _workings(tokenizer):
            return
        with edited(trial / "special_tokens_map.json") as special:
            if "pad_token" in special and published.pad_token != tokenizer.pad_token:
                special["pad_token"] = tokenizer.pad_token
        with edited(trial / "tokenizer_config.json") as config:
            if published.pad_token != tokenizer.pad_token:
                config["pad_token"] = tokenizer.pad_token
            if published.chat_template != tokenizer.chat_template:
                config["chat_template"] = _as_in_a_config(tokenizer.chat_template)
                for path in trial.glob("chat_template.*"):
                    path.unlink()
        for path in _files(folder, TOKENIZER_FILES):
            path.unlink()
        copy_once(trial, folder, [path.name for path in _files(trial, TOKENIZER_FILES)])


def _as_in_a_config(template: ChatTemplate) -> object:
    if isinstance(template, str):
        return template
    return [{"name": name, "template": source} for name, source in template.items()]


def _workings(tokenizer: PreTrainedTokenizerBase) -> tuple[object, ...]:
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    steps = (parts[name] for name in ("normalizer", "pre_tokenizer", "model"))
    return *steps, tokenizer.get_added_vocab(), tokenizer("a")["input_ids"], tokenizer.eos_token


def _files(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def write_weights(
    tuned: TunedModel,
    recipe: Recipe,
    facts: Planned,
    folder: Path,
    adapter: Path | None = None,
    *,
    is_whole: bool = False,
) -> None:
    """Merged, unless the `adapter` is given. `tuned` is left without its model.

    With `is_whole`, published weights that transformers does not load are kept too.
    """
    if tuned.data.conversations:
        chat = ChatFormat(tuned.tokenizer, tuned.data.template, tuned.data.system)
        tuned.tokenizer.chat_template = with_its_defaults(chat, tuned.data.tools)
    with quietly():
        unloaded, commit = ignored_on_loading(tuned.model), facts.model.commit
        if adapter:
            _write_adapter(adapter, model_of(recipe), commit, folder)
        else:
            _write_merged(tuned, recipe, facts, folder)
        tuned.tokenizer.save_pretrained(folder)
        files = hub.describe_again(model_of(recipe), commit, recipe.hub_endpoint, False).folder
        if is_whole and not facts.model.layout.is_flat:
            keep_unloaded_weights(files, folder, unloaded)
        keep_published_files(files, folder, tuned.tokenizer, trusted=recipe.trust_remote_code)
        if tuned.images:
            _keep_image_limit(tuned.images.vision.settings, folder)
            # A processor does not look for its template in the tokenizer's config.
            (folder / "chat_template.json").unlink(missing_ok=True)
            (folder / "chat_template.jinja").write_text(tuned.tokenizer.chat_template, "utf-8")
    tuned.model = None
    return_freed_memory()


@contextmanager
def quietly() -> Iterator[None]:
    """transformers warns of the temperature that an export sets for vLLM."""
    with without_progress_bars(), silenced("transformers.generation.configuration_utils"):
        yield


def saved_precision(facts: Planned) -> Precision:
    """fp16 keeps three more bits of each weight, where the model stays within its range."""
    return "bf16" if facts.plan.precision == "bf16" or facts.model.overflows_fp16 else "fp16"


def refuse_without_memory(recipe: Recipe, facts: Planned) -> None:
    needed, free = 2 * facts.model.parameters, host_memory()[1]
    if needed > free and not lora_of(recipe):
        raise FtmagicError(
            f"A fully tuned model is put into 16 bits in the host's memory: {size(needed)}, and "
            f"{size(free)} is free.",
            "Open the run on a larger machine with `ftmagic.open_run`.",
            id="merge-does-not-fit",
        )


def _keep_image_limit(settings: dict[str, object], folder: Path) -> None:
    """A processor's files are there already, in the older layout or the newer."""
    for path in folder.glob("*processor_config.json"):
        with edited(path) as config:
            if path.name == "preprocessor_config.json":
                config |= settings
            elif "image_processor" in config:
                config["image_processor"] |= settings
            config.pop("chat_template", None)


def _write_adapter(adapter: Path, base: str, commit: str | None, folder: Path) -> None:
    copy_once(adapter, folder)
    for path in (path for pattern in _TRAINER_STATE for path in folder.glob(pattern)):
        path.unlink()
    with edited(folder / "adapter_config.json") as config:
        config["base_model_name_or_path"], config["revision"] = base, commit


def _write_merged(tuned: TunedModel, recipe: Recipe, facts: Planned, folder: Path) -> None:
    dtype, fits = DTYPES[saved_precision(facts)], 4 * facts.model.parameters < host_memory()[1]
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as spare:
        if lora_of(recipe):
            plain = merged_copy(tuned.model, dtype, None if fits else Path(spare))
        else:
            plain = tuned.model.to("cpu", dtype)
        plain.config.get_text_config().use_cache = True
        plain.generation_config = greedy_config(tuned.tokenizer, tuned.data.template)
        plain.save_pretrained(folder, **({} if fits else {"max_shard_size": _SHARD_BYTES}))
