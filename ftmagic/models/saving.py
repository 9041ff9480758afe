"""A trained model as a folder that means the same to every reader, and loads without ftmagic.

transformers 5 writes them in forms of its own. Version 4, vLLM on it and Ollama's converter look
for `rope_theta`, and without it take 10000 and say nothing.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.serving.chat import Template

Config = dict[str, Any]


@contextmanager
def edited(path: Path) -> Iterator[Config]:
    """A file in which nothing changes keeps its bytes."""
    before = path.read_bytes() if path.exists() else b"{}"
    yield (fields := json.loads(before))
    if fields != json.loads(before):
        path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def add_older_names(folder: Path) -> None:
    if (path := folder / "config.json").exists() and (meant := _rope_as_read(folder)):
        before = path.read_bytes()
        with edited(path) as config:
            for each in (config, config.get("text_config") or {}):
                each |= _older_rope_keys(each.get("rope_parameters") or {}) | each
        if _rope_as_read(folder) != meant:  # a family that came after those names
            path.write_bytes(before)
    with edited(folder / "tokenizer_config.json") as tokenizer:
        if tokenizer.get("tokenizer_class") == "TokenizersBackend":
            tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
            tokenizer.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(tokenizer.get("extra_special_tokens"), list):  # version 4 takes only a map
            tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")


def _rope_as_read(folder: Path) -> object:
    with suppress(Exception):  # each family's config refuses in a way of its own
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return config.get_text_config().rope_parameters
    return None


def _older_rope_keys(rope: Config) -> Config:
    keys = {}
    if "full_attention" in rope or "sliding_attention" in rope:
        if local := (rope.get("sliding_attention") or {}).get("rope_theta"):
            keys["rope_local_base_freq"] = local
        rope = rope.get("full_attention") or {}
    scaling = dict(rope)
    keys |= {n: scaling.pop(n) for n in ("rope_theta", "partial_rotary_factor") if n in scaling}
    if scaling.get("rope_type", "default") != "default" or "mrope_section" in scaling:
        keys["rope_scaling"] = scaling
    return keys


def greedy_config(tokenizer: PreTrainedTokenizerBase, template: Template) -> GenerationConfig:
    return GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=template.stop_ids,
        pad_token_id=tokenizer.pad_token_id,
    )


def save_adapter(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    template: Template,
    local_folder: Path,
    gathered: object = None,
) -> None:
    """safetensors seeks and renames, so this goes to local disk, and whole files are copied on."""
    if config := getattr(model, "peft_config", {}).get("default"):
        if isinstance(config.target_modules, set):  # whose order differs from process to process
            config.target_modules = sorted(config.target_modules)
        # Left on "auto", PEFT would ask the Hub whether the vocabulary has changed.
        options = {"selected_adapters": ["default"], "save_embedding_layers": False}
    else:
        options = {"max_shard_size": sys.maxsize}
    model.save_pretrained(local_folder, state_dict=gathered, **options)
    tokenizer.save_pretrained(local_folder)
    greedy_config(tokenizer, template).save_pretrained(local_folder)
    add_older_names(local_folder)
