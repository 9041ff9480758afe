"""The adapter, as a folder that PEFT loads without ftmagic."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ftmagic.records.facts import Template
from ftmagic.records.folder import copy_once


def greedy_config(tokenizer: Any, template: Template) -> Any:
    return GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        eos_token_id=template.stop_ids,
        pad_token_id=tokenizer.pad_token_id,
    )


def save_adapter(
    model: Any, tokenizer: Any, template: Template, scratch: Path, destination: Path
) -> None:
    # safetensors seeks and renames, so it writes to local disk and whole files are copied.
    staged = scratch / "adapter"
    # Left on "auto", PEFT would ask the Hub whether the vocabulary has changed.
    model.save_pretrained(staged, save_embedding_layers=False)
    tokenizer.save_pretrained(staged)
    greedy_config(tokenizer, template).save_pretrained(staged)
    copy_once(staged, destination)
