"""An image as a row holds it: a name that its content gives, and a way to that content."""

import base64
import re
from io import BytesIO
from pathlib import Path
from typing import Any, Self

from PIL import Image, ImageOps

from ftmagic.records.base import Record
from ftmagic.records.errors import FtmagicError

PLACE = "\ufffc"
"""Stands in a turn's text where each of its images goes."""
# Not all that Pillow knows: for EPS it would run Ghostscript on the file.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


def names_an_image(cell: object) -> bool:
    return isinstance(cell, str | Path) and str(cell).lower().endswith(ENDINGS)


def is_an_image(cell: object) -> bool:
    """By its type or its name alone. A dict is one of `datasets`."""
    is_stored = isinstance(cell, dict) and cell.keys() - {"path"} == {"bytes"}
    return is_stored or isinstance(cell, bytes | bytearray | Image.Image) or names_an_image(cell)


class Picture(str):
    """Its text is its path from a run's rows, `images/DIGEST-WIDTHxHEIGHT.png`."""

    _source: Path | bytes

    def __new__(cls, name: str, source: Path | bytes = b"") -> Self:
        picture = super().__new__(cls, name)
        picture._source = source
        return picture

    @property
    def size(self) -> tuple[int, int]:
        """Once it is turned upright."""
        width, height = re.findall(r"\d+", self.rpartition("-")[2])
        return int(width), int(height)

    @property
    def content(self) -> bytes:
        try:
            return self._source if isinstance(self._source, bytes) else self._source.read_bytes()
        except OSError:
            raise self._lost() from None

    @property
    def inline(self) -> str:
        """For a message to another process."""
        return f"data:;base64,{base64.b64encode(self.content).decode()}"

    def open(self) -> Image.Image:
        try:
            return as_viewed(Image.open(BytesIO(self.content), formats=FORMATS))
        except OSError:
            raise self._lost() from None

    def _lost(self) -> FtmagicError:
        return FtmagicError(
            f"The image `{self._source!s:.200}` is missing or damaged.",
            "If it is a run's own copy, run the cell again, which restores it.",
            id="run-unreadable",
        )


def as_viewed(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # `convert` would clip 16 bits to 255
        wide: Any = image.convert("I")
        image = wide.point(lambda value: value / 257).convert("L")
    if image.mode in ("RGB", "CMYK") and (profile := image.info.get("icc_profile")):
        image = _in_srgb(image, profile)
    if not image.has_transparency_data:
        return image.convert("RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """As a viewer does, it passes over a profile that it cannot use."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError:
        return image


class Thumbnail(Record):
    origin: str
    jpeg: str
    """In base64."""
    size: tuple[int, int]
    tokens: int


class Images(Record):
    """Those of a run's rows."""

    count: int
    """Of different ones."""
    size: int | None
    """The limit that the model's processor was given. None where it has a size of its own."""
    fewest_tokens: int
    most_tokens: int
    most_values: int
    """Of one image's pixels, as the tower gets them."""
    thumbnails: list[Thumbnail] = []
