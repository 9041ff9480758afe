"""The adapter as a folder that PEFT loads without ftmagic, or in full fine-tuning the model."""

import sys
from pathlib import Path

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from ftmagic.models.portable import add_older_names
from ftmagic.serving.chat import Template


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
