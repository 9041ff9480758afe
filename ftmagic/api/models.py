"""`load_model`: a recipe's loading, for the user's own training code."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ftmagic.host.distributed_state import real_launcher
from ftmagic.messages import recipe_error
from ftmagic.recipe.contradictions import contradictions
from ftmagic.recipe.recipe import PartialRecipe
from ftmagic.runs.held_model import release_held_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load_model(
    name: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantization: str = "auto",
    precision: str = "auto",
    lora: Mapping[str, object] | str | None = None,
    seed: int = 42,
    hub_endpoint: str | None = None,
    trust_remote_code: bool = False,
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    """A model in 4 bits with fresh fp32 LoRA adapters, whole on this process's device, and its
    tokenizer. The arguments are the recipe's keys of the same names.

    Checkpointing is left to the trainer's arguments.
    """
    recipe = PartialRecipe(
        model=name,
        revision=revision,
        quantization=quantization,
        precision=precision,
        lora=lora or {},
        seed=seed,
        hub_endpoint=hub_endpoint,
        trust_remote_code=trust_remote_code,
    )
    if mistakes := contradictions(recipe):
        raise recipe_error(mistakes)
    from ftmagic.doctor.loading import load_for_training

    release_held_model()
    return load_for_training(recipe, int(os.environ.get("LOCAL_RANK", 0)) if real_launcher() else 0)
