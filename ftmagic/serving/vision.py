"""A model's processor: the tokens that stand for an image, and the tensors for its tower."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image
from transformers import AutoProcessor

from ftmagic.messages import FtmagicError
from ftmagic.serving.images import RowImage

if TYPE_CHECKING:
    import torch


TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_TILE, _LARGEST_AUTO = 512, 1024


@dataclass(frozen=True)
class Expansion:
    """What the processor writes in the place of the template's one token for an image."""

    text: str
    ids: list[int]
    values: int


class Vision:
    def __init__(self, folder: Path, name: str, is_trusted: bool) -> None:
        try:
            self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=is_trusted)
            # Under transformers 4, Gemma 3's `image_token` is not the one that its template writes.
            is_gemma3 = type(self.processor).__name__ == "Gemma3Processor"
            self.marker: str = self.processor.boi_token if is_gemma3 else self.processor.image_token
            self._images = self.processor.image_processor
        except ImportError as error:
            raise FtmagicError(
                f"The processor of `{name}` needs a library that is not installed.",
                "Run `%pip install torchvision`, in the version that goes with your torch.",
                id="model-unusable",
                evidence=str(error).strip()[:400],
            ) from None
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise FtmagicError(
                f"The rows hold images, and `{name}` has no processor that takes them.",
                "Choose a vision-language model, such as `HuggingFaceTB/SmolVLM-256M-Instruct`, "
                "or put its `preprocessor_config.json` beside it.",
                id="model-unusable",
                evidence=str(error)[:400],
            ) from None
        self._expansions: dict[tuple[int, int], Expansion] = {}
        self._typed: dict[str, set[int]] = {}
        self.settings: dict[str, object] = {}
        """What the processor is given beside its own configuration."""
        self._own = {k: v for k, v in dict(getattr(self._images, "size", None) or {}).items() if v}
        # Where there are both, as in Qwen's processors, they are no sides but counts of pixels.
        self._is_by_area = self._own.keys() >= {"shortest_edge", "longest_edge"}

    def usual_size(self, longest_side: int) -> int:
        """Some processors stretch a small image to the limit, and cut that into many tiles."""
        own = self._own.get("longest_edge", _LARGEST_AUTO)
        side = math.isqrt(own) if self._is_by_area else own
        return int(min(math.ceil(longest_side / _TILE) * _TILE, _LARGEST_AUTO, side))

    def limit_to(self, size: int | None) -> int | None:
        """Limit the images' size by the processor's own setting, so that an export can keep it.

        None where it has none.
        """
        if not size or "longest_edge" not in self._own:
            return None
        most = size**2 if self._is_by_area else size
        limits = {name: min(each, most) for name, each in self._own.items()}
        self.settings = {"size": limits | {"longest_edge": most}}
        if self._is_by_area:
            self.settings |= {"min_pixels": limits.get("shortest_edge"), "max_pixels": most}
        self._expansions.clear()
        return size

    def shrinks(self, image: RowImage) -> bool:
        """Whether the model gets fewer pixels of the image than it has."""
        (width, height), size = (
            image.size,
            cast("dict[str, int]", self.settings.get("size", self._own)),
        )
        if self._is_by_area:
            return width * height > size["longest_edge"]
        return max(width, height) > max(size.values(), default=_LARGEST_AUTO)

    def expansion(self, image: RowImage) -> Expansion:
        """The tokens that stand for an image, which follow from its size alone."""
        if image.size not in self._expansions:
            found = self._process([Image.new("RGB", image.size)])
            ids = found["input_ids"][0].tolist()
            for name in found.keys() & TOKEN_TYPES:
                marked = zip(ids, found[name][0].tolist(), strict=True)
                # A tokenizer may add types that mark nothing, and that the model does not take.
                if typed := {token for token, kind in marked if kind}:
                    self._typed.setdefault(name, set()).update(typed)
            text = self.processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            self._expansions[image.size] = Expansion(text, ids, found["pixel_values"].numel())
        return self._expansions[image.size]

    def pixels(self, images: Sequence[RowImage]) -> "dict[str, torch.Tensor]":
        """The images' tensors, as of one row that has them all.

        The model hands features out to tokens in order.
        """
        found = self._process([each.open() for each in images])
        return {k: found[k] for k in found.keys() - {"input_ids", "attention_mask", *TOKEN_TYPES}}

    def as_seen(self, image: RowImage) -> tuple[Image.Image, int]:
        """The whole image as the vision encoder gets it, and the number of further tiles."""
        found = self._process([original := image.open()])
        values = found["pixel_values"].float().numpy()
        if "image_grid_thw" in found:  # a row of patches, in the image's own proportions
            height, width = (found["image_grid_thw"][0, 1:] * self._images.patch_size).tolist()
            return original.resize((width, height)), 0
        if values.ndim < 4 or values.shape[-3] != 3:
            return original, 0
        tiles = values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1)
        if getattr(self._images, "do_normalize", False):
            tiles = tiles * self._images.image_std + self._images.image_mean
        tiles = (255 * tiles).clip(0, 255).round()
        # Processors differ in which of their tiles shows the whole.
        whole = np.asarray(original.resize((tiles.shape[2], tiles.shape[1])))
        overview = tiles[np.abs(tiles - whole).mean((1, 2, 3)).argmin()]
        return Image.fromarray(overview.astype(np.uint8)), len(tiles) - 1

    def token_types(self, ids: "torch.Tensor", images: Sequence[RowImage]) -> dict[str, Any]:
        """The tokens' types, for a model that lets an image's tokens see each other, or counts them
        in a grid."""
        for each in images:
            self.expansion(each)
        return {name: sum(ids == token for token in typed) for name, typed in self._typed.items()}

    def _process(self, images: list[Image.Image]) -> Any:
        return self.processor(
            text=[self.marker * len(images)],
            images=[images],
            add_special_tokens=False,
            return_tensors="pt",
            **self.settings,
        )


@dataclass
class ImageInputs:
    """Images on their way into a model, as pixels."""

    vision: Vision

    @contextmanager
    def shown(
        self, model: Any, ids: "torch.Tensor", images: Sequence[RowImage], reuses_features: bool
    ) -> Iterator[dict[str, Any]]:
        """What the model takes beside `ids`. Only a subclass can reuse an image's features."""
        if not images:
            yield {}
            return
        pixels = {name: each.to(ids.device) for name, each in self.vision.pixels(images).items()}
        yield pixels | self.vision.token_types(ids, images)
