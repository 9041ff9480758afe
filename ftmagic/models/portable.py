"""Config and tokenizer files that mean the same to every reader.

transformers 5 writes them in forms of its own. Version 4, vLLM on it and Ollama's converter look
for `rope_theta`, and without it take 10000 and say nothing.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig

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
