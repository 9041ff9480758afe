"""Rows labelled under the real chat templates that TRL ships, on tokenizers built for each."""

import re
from functools import cache
from itertools import groupby
from pathlib import Path

import trl

from ftmagic.data.chat import study_template
from ftmagic.data.tokenizer_changes import change_tokenizer
from ftmagic.data.tokens import Labeller
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.records.data import NO_LOSS
from ftmagic.records.folder import RunFolder
from ftmagic.serving.chat import ChatFormat
from tests.support.tiny import make_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
LLAMA = ("<|begin_of_text|>", "<|eot_id|>", "<|eot_id|>", False)
QWEN = (None, "<|im_end|>", "<|im_end|>", False)
GEMMA = ("<bos>", "<eos>", "<end_of_turn>", True)
MISTRAL = ("<s>", "</s>", "</s>", True)
PHI = (None, "<|endoftext|>", "<|end|>", True)

# The BOS, the tokenizer's EOS, the token that ends a turn, and whether spaces lead.
KINDS = {
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2", "llama3_training"], LLAMA),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_training", "qwen3_instruct_2507", "smollm2"], QWEN),
    **dict.fromkeys(["gemma", "gemma3"], GEMMA),
    **dict.fromkeys(["mistral", "mistral_v2", "mistral_v3"], MISTRAL),
    **dict.fromkeys(["phi3", "phi3_5", "phi4_mini"], PHI),
    "phi4": QWEN,
}
OTHER_ENDS = {"gptoss": "<|return|>", "gemma4": "<turn|>", "mistral_medium_3_5": "</s>"}


@cache
def tokenizer_for(kind):
    if kind == "chatml":
        changed(tokenizer := make_tokenizer(None, eos="</s>", special=()), chat_template=kind)
        return tokenizer
    bos, eos, _, spaces_lead = KINDS.get(
        kind, (None, OTHER_ENDS.get(kind, "<|im_end|>"), None, False)
    )
    source = (TEMPLATES / f"{kind}.jinja").read_text()
    special = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", source)
    return make_tokenizer(
        source, bos or ("<s>" if "bos_token" in source else None), eos, special, spaces_lead
    )


def changed(tokenizer, **keys):
    recipe = PartialRecipe(**keys)
    return change_tokenizer(tokenizer, recipe, RunFolder(Path("no run")))


def label(tokenizer, row, train_on="auto", max_length=None, system=None, **options):
    chat_format = ChatFormat(tokenizer, study_template(tokenizer, options, []), system)
    return Labeller(chat_format, train_on, max_length).label([row])[0], chat_format


def trained(tokenizer, example):
    labels = [label for sequence in example.sequences for label in sequence.labels]
    runs = groupby(labels, lambda label: label != NO_LOSS)
    decode = {"clean_up_tokenization_spaces": False}
    return [tokenizer.decode(list(ids), **decode).strip() for is_on, ids in runs if is_on]
