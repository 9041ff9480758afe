"""A trained model as a folder that plain transformers or PEFT loads."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftmagic.export.merging import merged_copy
from ftmagic.export.published import keep_published_files, keep_unloaded_weights
from ftmagic.export.templates import with_its_defaults
from ftmagic.host.internals import ignored_on_loading, without_progress_bars
from ftmagic.host.survey import host_memory
from ftmagic.inference.tuned_model import TunedModel, return_freed_memory
from ftmagic.messages import FtmagicError, size
from ftmagic.models import hub
from ftmagic.models.device import DTYPES
from ftmagic.models.libraries import silenced
from ftmagic.models.portable import edited
from ftmagic.models.saving import greedy_config
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Planned
from ftmagic.records.files import copy_once
from ftmagic.records.model import Precision
from ftmagic.runs.history import HISTORY_FILE
from ftmagic.serving.chat import ChatFormat

# What a checkpoint holds beside its adapter.
_TRAINER_STATE = ("*.pt", "*.pth", "trainer_state.json", "whole.json", HISTORY_FILE)
_SHARD_BYTES = 2 * 10**9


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
            _write_adapter(adapter, recipe.model, commit, folder)
        else:
            _write_merged(tuned, recipe, facts, folder)
        tuned.tokenizer.save_pretrained(folder)
        files = hub.describe_again(recipe.model, commit, recipe.hub_endpoint, False).folder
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
