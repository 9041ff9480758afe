"""Tiny random encoders, laid out as their publishers save them, and tables that they can learn."""

import json
import random
import string

import pandas as pd

from tests.support.tiny import COLOURS

FAMILIES = ["bert", "mpnet", "distilbert", "xlm-roberta", "modernbert", "electra"]
LEARNS = {"learning_rate": 2e-3, "max_steps": 60, "eval_data": 60}
_COLOURS = tuple(COLOURS.values())
_FILLERS = ["the", "my", "is", "what", "this", "of", "old", "new", "big", "small"]


def make_encoder(folder, kind="bert", width=32, pooling=None, prompts=None, **config):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *COLOURS, *_FILLERS, *string.printable[:94]]
    words += [f"##{each}" for each in string.ascii_lowercase + string.digits]
    inner = Tokenizer(models.WordPiece({w: n for n, w in enumerate(words)}, unk_token="[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    inputs = ["input_ids", *["token_type_ids"] * (kind in ("bert", "electra")), "attention_mask"]
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=inputs, **special)
    shape = {"vocab_size": len(words), "hidden_size": width, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 2, "max_position_embeddings": 64, "pad_token_id": 1}
    shape |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 2 * width}
    if kind == "modernbert":
        shape |= {f"{name}_token_id": 0 for name in ("bos", "eos", "cls", "sep")}
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(kind, **shape | config))
    if kind == "mpnet":
        model.encoder.relative_attention_bias.weight.data.normal_()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if pooling:
        (folder / "1_Pooling").mkdir()
        modes = {
            "pooling_mode_cls_token": pooling == "cls",
            "pooling_mode_mean_tokens": pooling == "mean",
        }
        (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    if prompts:
        (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    return folder


def tickets(count=200, seed=0, answers=_COLOURS):
    """One word of each row decides its answer."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        thing, answer = rng.choice([*zip(COLOURS, answers, strict=True)])
        words = [thing, *rng.choices(_FILLERS, k=rng.randint(2, 6)), str(rng.randrange(100))]
        rng.shuffle(words)
        rows.append({"prompt": " ".join(words), "completion": answer})
    return pd.DataFrame(rows)


def pairs(count=200, seed=0):
    """Whether two texts name the same thing."""
    first, other = tickets(count, seed), tickets(count, seed + 100)
    alike = tickets(8 * count, seed + 200).groupby("completion").prompt.agg(list)
    second = [
        alike[it].pop() if n % 2 else other.prompt[n] for n, it in enumerate(first.completion)
    ]
    same = [n % 2 == 1 or it == other.completion[n] for n, it in enumerate(first.completion)]
    return pd.DataFrame({"first": first.prompt, "second": second, "same": same})


PAIR_COLUMNS = {"prompt": ["first", "second"], "completion": "same"}


def weights_of(run):
    return [(run.adapter / f"{name}.safetensors").read_bytes() for name in ("model", "head")]
