"""Tiny random models that see, each with its family's own processor, and images for them."""

import random

import pytest
from PIL import Image

from tests.support.families import make_family
from tests.support.tiny import make_tokenizer

PAINTS = {"red": (220, 20, 20), "green": (20, 180, 20), "blue": (20, 20, 220)}
_TOKENS = {
    "idefics3": {"image_token": "<image>"},
    "gemma3": {"boi_token": "<boi>", "image_token": "<soft>", "eoi_token": "<eoi>"},
    "qwen3_vl": {"image_token": "<|image_pad|>", "start_token": "<|vision_start|>"},
}
_OTHERS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>", "<|vision_end|>"]
_WRITTEN = {
    "idefics3": "<image>",
    "gemma3": "<boi>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
}
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% for p in m.content %}"
    "{{ 'IMAGE' if p['type'] == 'image' else p['text'] }}{% endfor %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SEEING = list(_TOKENS)


def painted(count, seed=0):
    """Rows whose answer is their image's colour. No two images are alike."""
    rng = random.Random(seed)
    rows = []
    for name in ([*PAINTS] * count)[:count]:
        shade = tuple(each + rng.randint(-20, 20) for each in PAINTS[name])
        size = rng.choice([16, 24, 32]), rng.choice([16, 32])
        rows.append({"image": Image.new("RGB", size, shade), "label": name})
    return rows


def make_seeing(kind, folder, monkeypatch=None):
    """Qwen's processor imports torchvision for videos, so `monkeypatch` gives one without."""
    import transformers

    tokenizer = make_tokenizer(_TEMPLATE.replace("IMAGE", _WRITTEN[kind]))
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens([*_TOKENS[kind].values(), *_OTHERS, *tiles], special_tokens=True)
    tokenizer._set_model_specific_special_tokens(_TOKENS[kind])
    if transformers.__version__ < "5":
        tokenizer.extra_special_tokens = _TOKENS[kind]  # or they are not saved
    tokenizer.pad_token = "<end_of_utterance>"
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids(_TOKENS[kind]["image_token"])}
    template = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if kind == "idefics3":
        sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
        images = transformers.Idefics3ImageProcessor(**sizes)
        processor = transformers.Idefics3Processor(images, image_seq_len=1, **template)
    elif kind == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, image_seq_length=4, **template)
        ids = {"image_token_index": ids["image_token_id"], "mm_tokens_per_image": 4}
    else:
        if transformers.__version__ < "5":
            pytest.skip("needs transformers 5")
        processor = _qwens_without_videos(template, monkeypatch)
        ids["vision_start_token_id"] = tokenizer.convert_tokens_to_ids("<|vision_start|>")
    make_family(kind, folder, whole=ids)
    (folder / "preprocessor_config.json").unlink()
    processor.save_pretrained(folder)
    return folder


def _qwens_without_videos(template, monkeypatch):
    import transformers

    class Processor(transformers.Qwen3VLProcessor):
        def __init__(self, image_processor, tokenizer, chat_template=None):
            super().__init__(image_processor, tokenizer, chat_template=chat_template)

    pixels = {"shortest_edge": 64, "longest_edge": 4096}
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size=pixels)
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", Processor.from_pretrained)
    return Processor(images, **template)
