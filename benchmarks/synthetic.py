"""Published models' shapes with random weights, and rows of random words. Nothing is downloaded."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import GROUP, SEED, Conversation

_FIELDS = (
    "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads "
    "head_dim vocab_size tie_word_embeddings"
)
SHAPES = {
    "Llama-3.1-8B": ("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, False),
    "Qwen3-1.7B": ("qwen3", 28, 2048, 6144, 16, 8, 128, 151_936, True),
    "tiny": ("llama", 2, 64, 128, 4, 2, 16, 512, False),
}
# In tokens: the system prompt, the range of a question's length, and that of an answer's.
WORKLOADS = {
    "short": (0, (10, 60), (20, 350)),
    "long": (0, (100, 700), (200, 1300)),
    "shared": (1500, (60, 160), (10, 70)),
    "pairs": (0, (600, 1000), (50, 250)),
    "groups": (0, (300, 700), (20, 128)),
}
LONGEST = 2048

_SPECIAL = ["<|im_start|>", "<|im_end|>", "<unk>"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> assistant {% endif %}"
)
_WORDS = 500


def rows_of(workload: str, count: int, shortened: int = 1) -> list[Conversation]:
    rng, (system, question, answer) = random.Random(SEED), WORKLOADS[workload]

    def text(least: int, most: int) -> str:
        length = max(rng.randint(least, most) // shortened, 2)
        return " ".join(f"w{rng.randrange(_WORDS)}" for _ in range(length))

    opening = [{"role": "system", "content": text(system, system)}] if system else []
    if workload == "groups":
        roles = [("user", question), *[("sampled", answer)] * GROUP]
        return [
            [{"role": role, "content": text(*size)} for role, size in roles]
            for _ in range(count // GROUP)
        ]
    sizes = {"user": question, "assistant": answer}
    sizes |= {"rejected": answer} if workload == "pairs" else {}
    return [
        [*opening, *({"role": role, "content": text(*size)} for role, size in sizes.items())]
        for _ in range(count)
    ]


def save_model(shape: str, folder: Path, dtype: torch.dtype, *, in_nf4: bool) -> str:
    """Saved in NF4, a large model is written and loaded in a third of the time."""
    if (folder := folder / f"{shape}{'-nf4' * in_nf4}").exists():
        return str(folder)
    family, *sizes = SHAPES[shape]
    fields: dict[str, Any] = dict(zip(_FIELDS.split(), sizes, strict=True))
    fields |= {"bos_token_id": None, "eos_token_id": 1, "max_position_embeddings": 32_768}
    config = transformers.AutoConfig.for_model(family, **fields)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(SEED)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if in_nf4:
        model = type(model).from_pretrained(
            None,
            config=config,
            state_dict=model.state_dict(),
            quantization_config=nf4(dtype),
            dtype=dtype,
            device_map=device,
            use_kernels=False,
        )
    model.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    return str(folder)


def nf4(dtype: torch.dtype) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _tokenizer(size: int) -> Any:
    words = [*_SPECIAL, "system", "user", "assistant", *(f"w{n}" for n in range(_WORDS))]
    assert len(words) <= size
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    inner.add_special_tokens(_SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=_SPECIAL[1], pad_token="<unk>", chat_template=_TEMPLATE
    )
