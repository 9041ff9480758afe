"""A model's tokenizer and stop tokens. Nothing here needs torch."""

import math

from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase

from ftmagic.messages import FtmagicError
from ftmagic.models.hub import ModelFiles
from ftmagic.models.unreadable import reading_model


def load_tokenizer(files: ModelFiles, vocabulary: float = math.inf) -> PreTrainedTokenizerBase:
    with reading_model(files.name):
        tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=files.is_trusted)
    # Without its files, transformers 5 builds an empty tokenizer and says nothing.
    if not getattr(tokenizer, "is_fast", False) or not tokenizer.tokenize("a"):
        raise FtmagicError(
            f"`{files.name}` has no tokenizer that tells where each token stands in the text.",
            "Put the model's `tokenizer.json` beside it: `tokenizer.save_pretrained(folder)`.",
            id="model-unusable",
        )
    # Padding is masked, so any token will do that has an embedding. One added later may have none.
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def model_stop_ids(files: ModelFiles) -> list[int]:
    if not (files.folder / "generation_config.json").exists():
        return []
    ids = GenerationConfig.from_pretrained(files.folder).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])
