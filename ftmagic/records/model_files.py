"""Which files of a folder make up a transformers model, as patterns."""

import os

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


def model_folder(name: str) -> str | None:
    """The absolute path, if the model's name is that of a folder."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else None
