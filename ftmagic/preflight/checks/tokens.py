"""Whether each token has embeddings that are trained, or will be."""

import json

from ftmagic.messages import code, counted
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.model import Embeddings, Model
from ftmagic.records.trainer import OwnTrainer

# The strategies under which tokens can be added, in full fine-tuning and under LoRA.
_ADD_TOKENS = {False: ("ddp", "fsdp", "zero2"), True: ("ddp",)}


@check("tokens-added", "recipe", can_be_ignored=False)
def added_tokens_can_be_trained(recipe: Recipe, model: Model, data: Data) -> Findings:
    """Which tokens get trained embeddings, from `special_tokens` or for the `chat_template`."""
    changes, lora = model.tokenizer_changes, lora_of(recipe)
    tokens = code(token.text for token in changes.own_tokens or changes.tokens)
    targets = lora.targets if lora else ()
    adapted = [t for t in targets if any(f".{name}".endswith(f".{t}") for name in model.tables)]
    if changes.tokens and adapted:
        message = f"The embeddings of {tokens} are trained, so {code(adapted)} can take no adapter."
        yield found("error", message, "Remove it from `lora.targets`.", key="lora.targets")
    elif changes.tokens and recipe.devices != 1 and recipe.strategy not in _ADD_TOKENS[bool(lora)]:
        yield found(
            "error",
            f"The embeddings of {tokens} cannot be added under `strategy: {recipe.strategy}`.",
            f"Set `strategy` to {code(_ADD_TOKENS[bool(lora)], 'or')}.",
            key="strategy",
        )
    elif used := [token.text for token in changes.own_tokens if token.id in data.special_tokens]:
        saved = "and saved in the adapter" if lora else "with all other weights"
        yield found("fixed", f"The embeddings of {code(used)} are trained {saved}.")


@check("special-tokens-unused", "recipe")
def listed_tokens_are_used(recipe: Recipe, model: Model, data: Data) -> Findings:
    """Whether each token in `special_tokens` occurs in a row."""
    own = (
        token for token in model.tokenizer_changes.own_tokens if token.id not in data.special_tokens
    )
    if unused := [token.text for token in own if token.text in recipe.special_tokens]:
        yield found(
            "warning",
            f"No row holds {code(unused, 'or')}, so the model has nothing to learn that from.",
            "Spell each token as the rows do, or remove it from `special_tokens`.",
            key="special_tokens",
        )


@check("vocab-resize-mismatch", can_be_ignored=False)
def tokens_have_embeddings(data: Data, model: Model) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if data.largest_token_id >= model.vocabulary:
        yield found(
            "error",
            f"The rows use token {data.largest_token_id:,}, and the model has "
            f"{model.vocabulary:,} embeddings.",
            "The tokenizer gained tokens that the model lacks: list them in `special_tokens`, or "
            "use the model's own tokenizer.",
            in_code="The tokenizer gained tokens that the model lacks. Reuse one that it has, or "
            "call `model.resize_token_embeddings(len(tokenizer))`.",
            key="model",
        )


@check("vocab-resize-mismatch")
def embeddings_are_the_bases(trainer: OwnTrainer) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if grown := trainer.adapters.grown_embeddings:
        yield found(
            "warning",
            f"The model has {counted(abs(grown), 'embedding')} {'more' if grown > 0 else 'fewer'} "
            'than its base, so loading the adapter on that base ends in "size mismatch".',
            "For padding, reuse a token and do not resize. Else resize the base in the same way "
            "before the adapter is loaded.",
        )


@check("untrained-special-tokens")
def special_tokens_were_trained(embeddings: Embeddings) -> Findings:
    """Whether the special tokens that the rows use have trained embeddings."""
    if not embeddings.untrained:
        yield found("ok", "The special tokens in use have embeddings of their own.")
        return
    yield found(
        "error",
        f"The model was never trained on {code(embeddings.untrained)}, and LoRA leaves embeddings "
        "frozen, so it could not learn to start or end a turn.",
        f"Add the line `{_listing(embeddings.untrained)}`, which trains their embeddings. Or start "
        "from this model's instruct variant.",
        in_code="Start from this model's instruct variant, or pass "
        '`modules_to_save=["embed_tokens", "lm_head"]` to `LoraConfig`.',
        evidence="their vectors are zero, or the same as those of other tokens",
        key="model",
    )


def _listing(tokens: list[str]) -> str:
    return f"special_tokens: {json.dumps(tokens, ensure_ascii=False)}"
