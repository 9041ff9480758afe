"""Which files of a folder make up a transformers model, as patterns."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json")
CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer*.json", "tekken.json", "*.model", "*.model.v*", "*.tiktoken", "vocab.*",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*",
    "*processor_config.json",
)  # fmt: skip
# Of an earlier model in the same place, transformers would read these in the new one's stead.
REPLACED_FILES = (
    "model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json",
    "adapter_config.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
CODE_FILES = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")

# Reading a whole model would take minutes on a mount. Any tuning changes weights all over.
_SAMPLES, _SAMPLE_BYTES = 256, 2**16


def model_folder(name: str) -> str | None:
    """The absolute path, if the model's name is that of a folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else None


def digest_of_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        length = path.stat().st_size
        digest.update(f"{path.name} {length}".encode())
        with path.open("rb") as file:
            for start in range(0, length, max(length // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
