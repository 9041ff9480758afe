"""Which files of a folder make up a transformers model, as patterns."""

WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.index.json")
CONFIG_FILES = ("config.json", "generation_config.json", "adapter_config.json")
TOKENIZER_FILES = (
    "tokenizer*.json", "tekken.json", "*.model", "*.model.v*", "*.tiktoken", "vocab.*",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*",
    "*processor_config.json",
)  # fmt: skip
CODE_FILES = ("modeling_*.py", "configuration_*.py", "tokenization_*.py")
