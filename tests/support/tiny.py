"""Tiny random models, their tokenizers, and a task that they can learn. Nothing is downloaded."""

import random
from pathlib import Path

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
COLOURS = {"sky": "blue", "grass": "green", "blood": "red", "snow": "white"}
# For a test that evaluates on the rows that it trains on.
MAY_LEAK = {"ignore": ["eval-rows-in-training"]}
_ASKING = ["{}?", "colour of {}?", "what colour is the {}?", "tell me, please, what colour is {}?"]


def colour_rows():
    """Sixteen rows of unequal length, with answers of unequal length."""
    return [
        {"prompt": asking.format(thing), "completion": colour + " as can be" * (thing == "sky")}
        for asking in _ASKING
        for thing, colour in COLOURS.items()
    ]


def things(count, seed):
    """As many rows as are wanted, whose answers are four labels."""
    rng = random.Random(seed)
    drawn = rng.choices([*COLOURS], k=count)
    return [
        {"prompt": f"{rng.randrange(100)} {rng.randrange(100)} {it}?", "completion": COLOURS[it]}
        for it in drawn
    ]


def colour_pairs():
    """The same rows, each with the next one's answer as the worse."""
    rows = colour_rows()
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows, [*rows[1:], rows[0]], strict=True)
    ]


def colour_feedback():
    """Each answer of those pairs as a row of its own."""
    return [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in colour_pairs()
        for side in ("chosen", "rejected")
    ]


def share_of_vowels(completions):
    return [sum(map(text.count, "aeiou")) / max(len(text), 1) for text in completions]


# What each method needs beside the usual keys of a tiny recipe.
OF_METHOD = {
    "sft": {},
    "dpo": {"method": "dpo", "data": colour_pairs()},
    "kto": {"method": "kto", "data": colour_feedback()},
    "grpo": {
        "method": "grpo",
        "rewards": [share_of_vowels],
        "trainer": {"max_completion_length": 6},
        "ignore": ["completions-cut-off"],
    },
}


def make_tokenizer(
    template=CHATML, bos=None, eos="<|im_end|>", special=("<|im_start|>",), spaces_lead=False
):
    """Byte-level, or with `spaces_lead` of SentencePiece's kind. With `bos`, it adds one."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    if spaces_lead:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), *"\n\té漢字🙂"]
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokens = list(dict.fromkeys(filter(None, (bos, eos, *special))))
    corpus = [text for row in colour_rows() for text in row.values()] + ["user\nassistant\nsystem"]
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=tokens, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(corpus, trainer)
    if bos:
        inner.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=bos, eos_token=eos, chat_template=template
    )


def make_model(folder: Path, kind="llama", tokenizer=None, change=None, seed=0, **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tokenizer or make_tokenizer()
    shape = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "eos_token_id": tokenizer.eos_token_id,
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": None,
    }
    if kind != "gpt2":
        shape |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | config))
    with torch.no_grad():
        # LoRA leaves the head frozen, and at its usual scale no token could stand out.
        model.get_output_embeddings().weight.mul_(10)
        if change:
            change(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
