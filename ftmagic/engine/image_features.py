"""Images as the features that a frozen vision encoder gave, kept so that it runs once for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from ftmagic.engine.fastpath.packing import RAN, Inputs
from ftmagic.models.architecture import architecture_of
from ftmagic.serving.images import RowImage
from ftmagic.serving.vision import ImageInputs

_UNREAD = ("last_hidden_state", "hidden_states", "attentions")


class _Computed(Exception):
    pass


@dataclass
class ImageFeatures(ImageInputs):
    room: int = 0
    """The bytes of features that may still be kept, in the host's memory."""
    _kept: dict[str, tuple[Any, Inputs]] = field(default_factory=dict)

    @contextmanager
    def shown(
        self, model: Any, ids: torch.Tensor, images: Sequence[RowImage], reuses_features: bool
    ) -> Iterator[Inputs]:
        if not (images and reuses_features):
            with super().shown(model, ids, images, False) as inputs:
                yield inputs
            return
        body, types = architecture_of(model).body, self.vision.token_types(ids, images)
        RAN.add("image_features")
        features, about = _moved(_joined([self._of(body, each) for each in images]), ids.device)
        with mock.patch.object(body, "get_image_features", return_value=features):
            yield about | types | {"pixel_values": torch.zeros(1, 1, 3, 1, 1, device=ids.device)}

    @torch.no_grad()
    def _of(self, body: PreTrainedModel, image: RowImage) -> tuple[Any, Inputs]:
        """Each family calls its tower in its own way, so the model is left to, and then stopped."""
        if image in self._kept:
            return self._kept[image]
        found, usual = [], body.get_image_features

        def compute(*arguments: object, **options: object) -> None:
            found.append(usual(*arguments, **options))
            raise _Computed

        pixels = self.vision.pixels([image])
        ids = torch.tensor([self.vision.expansion(image).ids])
        with mock.patch.object(body, "get_image_features", compute), suppress(_Computed):
            body(**_moved(pixels | {"input_ids": ids}, body.device), use_cache=False)
        about = {name: each for name, each in pixels.items() if not name.startswith("pixel")}
        seen: tuple[Any, Inputs] = _moved((found[0], about), "cpu")
        if (size := sum(each.nbytes for each in _tensors(seen))) <= self.room:
            self._kept[str(image)], self.room = seen, self.room - size
        return seen


def _joined(parts: Sequence[Any]) -> Any:
    """Trees of one shape, as one whose tensors hold theirs end to end."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts))
    if isinstance(first, dict):
        return _like(first, {name: _joined([each[name] for each in parts]) for name in first})
    return type(first)(map(_joined, zip(*parts, strict=True)))


def _moved(tree: Any, device: torch.device | str) -> Any:
    """The tensors on that device, without what a tower gives and no language model reads."""
    if isinstance(tree, ModelOutput):  # a model may have set an attribute that is not a field
        read = {k: v for k, v in vars(tree).items() if v is not None and k not in _UNREAD}
        return _like(tree, _moved(read, device))
    if isinstance(tree, dict):
        return {name: _moved(each, device) for name, each in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(_moved(each, device) for each in tree)
    return tree.to(device)


def _like(pattern: dict[str, Any], items: dict[str, Any]) -> dict[str, Any]:
    made = type(pattern)()
    for name, each in items.items():
        made[name] = each
    return made


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    else:
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(each)
