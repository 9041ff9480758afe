"""What the panel shows of the rows: lengths, images, and a few as the model sees them."""

import re
from collections.abc import Mapping
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ftmagic.data.snapshot import all_rows
from ftmagic.data.tokens import Tokenized
from ftmagic.messages import DataError, Occurrences, occurrences
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import NO_LOSS, Histogram, Images, Piece, Preview, Thumbnail
from ftmagic.records.folder import RunFolder
from ftmagic.serving.images import RowImage, small_jpeg
from ftmagic.serving.turns import images_in

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ftmagic.serving.vision import Vision


_BINS = 24
_PIECE_CHARACTERS = 360
_PIECES = 48
_REPEATS = re.compile(r"(<[^<>]+>|\[\w+\])\1{3,}")

_SHOWN, _THUMBNAIL = 4, (160, 160)
_NUMBER = r"\d{1,6}(?:\.\d+)?"
# As `[10, 20, 30, 40]` or `(10,20),(30,40)`, and as `"xmin": 10`.
_BOX = re.compile(rf"[\[(]\s*{_NUMBER}(?:[\])]?\s*,\s*[\[(]?{_NUMBER}){{3}}\s*[\])]")
_NAMED_COORDINATE = re.compile(
    rf"\b(?:[xy]_?(?:\d|min|max)?|left|top)\"?\s*[:=]\s*\"?({_NUMBER})", re.IGNORECASE
)


def histogram(lengths: NDArray[np.int32]) -> Histogram:
    first, spread = int(lengths.min()), int(lengths.max() - lengths.min()) + 1
    width = -(-spread // _BINS)
    return Histogram(
        first=first, width=width, counts=np.bincount((lengths - first) // width).tolist()
    )


def preview(
    example: Tokenized,
    origin: str,
    tokenizer: "PreTrainedTokenizerBase",
    controls: Mapping[int, str],
) -> Preview:
    def kind(position: int) -> tuple[bool, bool]:
        return example.labels[position] != NO_LOSS, example.ids[position] in controls

    pieces = []
    for (trained, special), positions in groupby(range(len(example.ids)), kind):
        ids = [example.ids[position] for position in positions]
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        pieces.append(
            Piece(
                text=_elided(_REPEATS.sub(_counted, text) if special else text),
                trained=trained,
                special=special,
            )
        )
    if len(pieces) > _PIECES:
        gap = Piece(text="\n[… more turns …]\n", trained=False, special=False)
        pieces = [*pieces[: _PIECES // 2], gap, *pieces[-_PIECES // 2 :]]
    cut = example.cut_tokens
    return Preview(origin=origin, tokens=len(example.ids), cut_tokens=cut, pieces=pieces)


def _counted(repeats: re.Match[str]) -> str:
    return f"{repeats[1]}×{len(repeats[0]) // len(repeats[1])}"


def _elided(text: str) -> str:
    if len(text) <= _PIECE_CHARACTERS + 40:
        return text
    half = _PIECE_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"


def study_images(recipe: Recipe, folder: RunFolder, vision: "Vision") -> Images:
    """The facts about the run's images. This also sets the limit on `vision`."""
    places: dict[RowImage, str] = {}
    for row in all_rows(folder):
        for each in images_in(row.get("messages", ())):
            places.setdefault(each, row["at"])
    usual = vision.usual_size(max(max(each.size) for each in places))
    size = vision.limit_to(usual if recipe.image_size == "auto" else recipe.image_size)
    for each, at in places.items():
        try:
            vision.expansion(each)
        except ValueError as error:
            cause = f"{at}: the model's processor refuses this image: {error}"
            raise DataError(cause, "Crop or pad it, or remove the row.") from None
    costs = [vision.expansion(each) for each in places]
    shown = list(places)[:: -(-len(places) // _SHOWN)]
    return Images(
        count=len(places),
        size=size,
        fewest_tokens=min(len(each.ids) for each in costs),
        most_tokens=max(len(each.ids) for each in costs),
        most_values=max(each.values for each in costs),
        thumbnails=[_thumbnail(each, places[each], vision) for each in shown],
    )


def boxes_on_shrunk_images(folder: RunFolder, vision: "Vision") -> Occurrences:
    """The rows whose answer gives places in the pixels of an image that the model gets smaller.

    Numbers that are fractions, or that lie outside any image, are of another scale.
    """
    places = []
    for row in all_rows(folder):
        turns = row.get("messages", ())
        answers = " ".join(turn["content"] for turn in turns if turn["role"] == "assistant")
        found = [*_BOX.findall(answers), *_NAMED_COORDINATE.findall(answers)]
        numbers = [float(each) for text in found for each in re.findall(_NUMBER, text)]
        if not (images := images_in(turns)) or len(numbers) < 2 or max(numbers) <= 1:
            continue
        if max(numbers) > max(max(each.size) for each in images):
            return Occurrences()
        if any(map(vision.shrinks, images)):
            places.append(row["at"])
    return occurrences(places)


def _thumbnail(image: RowImage, origin: str, vision: "Vision") -> Thumbnail:
    seen, tiles = vision.as_seen(image)
    return Thumbnail(
        origin=origin,
        jpeg=small_jpeg(seen, _THUMBNAIL),
        size=image.size,
        seen_size=seen.size,
        tiles=tiles,
        tokens=len(vision.expansion(image).ids),
    )
