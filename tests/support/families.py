"""A tiny random model of each family, saved with the class that its publisher uses."""

from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.tiny import make_tokenizer

_LANGUAGE = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
_WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
# Low enough to matter. transformers 4 leaves the cap out of the attention that it takes by default.
_SCORE_CAP = None if version("transformers") < "5" else 0.05
_MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_THREE_AXES = {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 2, 2]}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _THREE_AXES | {"partial_rotary_factor": 1.0},
    **{f"linear_{part}_head_dim": 32 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
_PATCHES = _TOWER | {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}


@dataclass(frozen=True)
class Family:
    examples: str
    language: dict = field(default_factory=dict)
    tower: dict | None = None
    is_recurrent: bool = False
    is_mixture: bool = False


FAMILIES = {
    "llama": Family("Llama 3, SmolLM2"),
    "qwen3": Family("Qwen3"),
    "phi3": Family("Phi-4"),
    "granite": Family("Granite 3", {"logits_scaling": 4.0, "embedding_multiplier": 6.0}),
    "olmo3": Family("Olmo 3", _WINDOW),
    "gemma2": Family("Gemma 2", _WINDOW | {"attn_logit_softcapping": _SCORE_CAP}),
    # The first release quantized its tower, and some CPUs misread 4-bit layers of 32.
    "gemma3": Family("Gemma 3", _WINDOW, _PATCHES | {"hidden_size": 64, "intermediate_size": 64}),
    "gemma4": Family(
        "Gemma 4",
        _WINDOW
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 64}
        | {"vocab_size_per_layer_input": 384},
        _TOWER
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        | {"position_embedding_size": 16, "patch_size": 4},
    ),
    "mistral3": Family(
        "Ministral 3, Mistral Small",
        {"model_type": "mistral", "sliding_window": None},
        _PATCHES | {"model_type": "pixtral", "head_dim": 16},
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        {"rope_scaling": _THREE_AXES},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_moe": Family("Qwen3-30B-A3B", _MIXTURE, is_mixture=True),
    "gpt_oss": Family(
        "gpt-oss", _WINDOW | {"num_local_experts": 6, "num_experts_per_tok": 2}, is_mixture=True
    ),
    "lfm2": Family(
        "LFM2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        is_recurrent=True,
    ),
    "qwen3_5": Family("Qwen3.5", _DELTA_NET, _QWEN_TOWER, is_recurrent=True),
    "qwen3_5_moe": Family(
        "Qwen3.5-35B-A3B",
        _DELTA_NET | _MIXTURE | {"shared_expert_intermediate_size": 64},
        _QWEN_TOWER,
        is_recurrent=True,
        is_mixture=True,
    ),
    "nemotron_h": Family(
        "Nemotron 3 Nano",
        {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": None}
        | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2}
        | {"chunk_size": 8, "n_routed_experts": 6, "moe_intermediate_size": 64}
        | {"moe_shared_expert_intermediate_size": 128},
        is_recurrent=True,
        is_mixture=True,
    ),
}


_UNLISTED = {"idefics3": Family("SmolVLM", {"model_type": "llama"}, _PATCHES)}


def published_class(kind):
    import transformers

    sees = (FAMILIES | _UNLISTED).get(kind, Family("")).tower
    return getattr(transformers, "AutoModelFor" + ("ImageTextToText" if sees else "CausalLM"))


def make_family(kind, folder: Path, whole=None, **changes):
    """A kind that is not listed gets the usual shape. `whole` is for a wrapper's own config."""
    import torch
    from transformers import CONFIG_MAPPING, AutoConfig

    if kind not in CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}.")
    family, tokenizer = (FAMILIES | _UNLISTED).get(kind, Family("")), make_tokenizer()
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": 383}
    language = _LANGUAGE | ids | family.language | changes
    if language["num_hidden_layers"] is None:
        del language["num_hidden_layers"]
    parts = {"text_config": language, "vision_config": family.tower} if family.tower else language
    torch.manual_seed(0)
    model = published_class(kind).from_config(AutoConfig.for_model(kind, **parts, **whole or {}))
    with torch.no_grad():
        model.get_output_embeddings().weight.mul_(10)  # as in `make_model`
        for name, weight in model.named_parameters():
            if name.endswith("mm_input_projection_weight"):  # which Gemma starts at zero
                weight.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.tower:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder


def table_row(kind, report):
    """The family's line in docs/models.md, from the report of a default run."""
    seen, family = report["observed"], FAMILIES[kind]
    ran = ("labelled_head", "packing", "shared_prefix")
    cells = [
        *(f"`{kind}`", family.examples, report["model"]["auto_class"].removeprefix("AutoModelFor")),
        "yes" if seen["quantized_share"] > 0.9 else "no",
        *("yes" if each in seen["techniques"] else "no" for each in ran),
    ]
    return f"| {' | '.join(cells)} |"
