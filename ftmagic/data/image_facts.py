"""The size limit of a run's images, what they cost under it, and a few to look at."""

import base64
import re
from io import BytesIO
from typing import TYPE_CHECKING

from ftmagic.data.snapshot import all_rows
from ftmagic.messages import DataError, Occurrences, occurrences
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Images, Thumbnail
from ftmagic.records.folder import RunFolder
from ftmagic.serving.images import Picture
from ftmagic.serving.turns import pictures_in

if TYPE_CHECKING:
    from ftmagic.serving.vision import Vision

_SHOWN, _THUMBNAIL = 4, (160, 160)
_NUMBER = r"\d{1,6}(?:\.\d+)?"
# As `[10, 20, 30, 40]` or `(10,20),(30,40)`, and as `"xmin": 10`.
_BOX = re.compile(rf"[\[(]\s*{_NUMBER}(?:[\])]?\s*,\s*[\[(]?{_NUMBER}){{3}}\s*[\])]")
_NAMED_COORDINATE = re.compile(
    rf"\b(?:[xy]_?(?:\d|min|max)?|left|top)\"?\s*[:=]\s*\"?({_NUMBER})", re.IGNORECASE
)


def study_images(recipe: Recipe, folder: RunFolder, vision: "Vision") -> Images:
    """It sets the limit on `vision`."""
    places: dict[Picture, str] = {}
    for row in all_rows(folder):
        for each in pictures_in(row.get("messages", ())):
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
        if not (pictures := pictures_in(turns)) or len(numbers) < 2 or max(numbers) <= 1:
            continue
        if max(numbers) > max(max(each.size) for each in pictures):
            return Occurrences()
        if any(map(vision.shrinks, pictures)):
            places.append(row["at"])
    return occurrences(places)


def _thumbnail(picture: Picture, origin: str, vision: "Vision") -> Thumbnail:
    image = picture.open()
    image.thumbnail(_THUMBNAIL)
    image.save(saved := BytesIO(), "JPEG", quality=70)
    jpeg, tokens = base64.b64encode(saved.getvalue()).decode(), len(vision.expansion(picture).ids)
    return Thumbnail(origin=origin, jpeg=jpeg, size=picture.size, tokens=tokens)
