"""What the decoder must know of a model's architecture, as plain numbers that an export keeps."""

import inspect
import sys

from transformers import PreTrainedModel

from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import sees_plainly, traits_of


def widest_padding(model: PreTrainedModel, context: int | None, has_images: bool = False) -> int:
    """Up to this many places, padding between a row's tokens changes nothing.

    A window or a recurrent layer would count it, and so may a model that takes no positions.
    """
    parts = architecture_of(model)
    traits, takes = traits_of(parts), inspect.signature(parts.base.forward).parameters
    is_plain = traits["takes_other_attention"] and not traits["is_recurrent"]
    if has_images and not sees_plainly(parts):
        return 0
    if not is_plain or not takes.keys() >= {"position_ids", "logits_to_keep"}:
        return 0
    # Phi's rotary frequencies change at this length, and `generate` then starts its cache anew.
    turning = getattr(parts.text_config, "original_max_position_embeddings", None)
    return int(min(filter(None, (traits["window"], context, turning)), default=sys.maxsize)) - 1


def values_per_token(model: PreTrainedModel) -> int:
    """A token's keys and values are held twice while the cache grows, beside a layer's outputs."""
    parts = architecture_of(model)
    per_layer = 2 * traits_of(parts)["key_width"]
    return int(2 * per_layer * len(parts.layers) + 24 * parts.text_config.hidden_size)
