"""Images in rows: from whatever a cell holds to a `RowImage` in its turn. Nothing is fetched."""

import base64
import hashlib
import os
import re
import warnings
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, Self

from PIL import ExifTags, Image, ImageOps

from ftmagic.messages import FtmagicError, counted, listing, shortened, size
from ftmagic.serving.cells import BadRow, is_blank
from ftmagic.serving.turns import PLACE, Message

# Not all that Pillow knows: for EPS it would run Ghostscript on the file.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
ENDINGS = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")

MOST_PIXELS, MOST_BYTES = 80_000_000, 2**28
IMAGE_TAG = "<image>"
_ON_THEIR_SIDE = (5, 6, 7, 8)


def names_an_image(cell: object) -> bool:
    return isinstance(cell, str | Path) and str(cell).lower().endswith(ENDINGS)


def is_an_image(cell: object) -> bool:
    """Whether a cell is an image, by its type or its name alone. A dict is one of `datasets`."""
    is_stored = isinstance(cell, dict) and cell.keys() - {"path"} == {"bytes"}
    return is_stored or isinstance(cell, bytes | bytearray | Image.Image) or names_an_image(cell)


class RowImage(str):
    """An image of a row. The string is its path from a run's rows, `images/DIGEST-
    WIDTHxHEIGHT.png`."""

    _source: Path | bytes

    def __new__(cls, name: str, source: Path | bytes = b"") -> Self:
        image = super().__new__(cls, name)
        image._source = source
        return image

    @property
    def size(self) -> tuple[int, int]:
        """The image's size once it is turned upright."""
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
        """The image as a `data:` address, for a message to another process."""
        return f"data:;base64,{base64.b64encode(self.content).decode()}"

    def open(self) -> Image.Image:
        try:
            return as_viewed(Image.open(BytesIO(self.content), formats=FORMATS))
        except OSError:
            raise self._lost() from None

    def thumbnail(self, size: tuple[int, int]) -> str:
        return small_jpeg(self.open(), size)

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
    """The image in sRGB. As in a viewer, a profile that cannot be used is passed over."""
    from PIL import ImageCms

    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB") or image
    except ImageCms.PyCMSError:
        return image


def with_images(
    turns: list[Message], cell: Any = None, folder: Path = Path(), *, is_asked: bool = False
) -> list[Message]:
    """The `cell` fills the parts that have no image of their own, or else each `<image>` in a text.

    Where there is neither, and its column `is_asked` for, it opens the user's first turn.
    """
    is_listed = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) == 1
    given = [each for each in (cell if is_listed else [cell]) if not is_blank(each)]
    users = [turn for turn in turns if turn["role"] == "user"]
    if given and not any(None in turn.get("images", ()) for turn in turns):
        tagged = [turn for turn in users if IMAGE_TAG in turn["content"] and "images" not in turn]
        for turn in tagged or users[: int(is_asked)]:
            text = turn["content"] if "images" in turn else turn["content"].replace(PLACE, "")
            text = text.replace(IMAGE_TAG, PLACE) if tagged else PLACE * len(given) + text
            own: list[Any] = turn.get("images", [])
            turn["content"], turn["images"] = text, [None] * (text.count(PLACE) - len(own)) + own
    places = sum(each is None for turn in turns for each in turn.get("images", ()))
    if places != len(given) and (places or is_asked):
        cause = f"the row has {counted(len(given), 'image')} for {counted(places, 'place')}."
        raise BadRow(cause, "Give each image part its `image`, or name a column as `image`.")
    for turn in (turn for turn in turns if "images" in turn):
        if turn["role"] == "assistant":
            raise BadRow("an answer holds an image.", "A model writes text alone: remove it.")
        values = [given.pop(0) if each is None else each for each in turn["images"]]
        turn["images"] = [read_image(each, folder) for each in values]
    return turns


def read_image(value: Any, folder: Path) -> RowImage:
    if isinstance(value, RowImage):
        return value
    source = _source_of(value, folder)
    what = f"`{shortened(str(source), 200)}`" if isinstance(source, Path) else "the image"
    try:
        with warnings.catch_warnings(action="ignore"):
            content = source if isinstance(source, bytes) else _read(source, what)
            image = Image.open(BytesIO(content), formats=FORMATS)
            (width, height), kind = image.size, str(image.format).lower()
            _refuse_too_many(width * height)
            if kind == "tiff" and (pages := getattr(image, "n_frames", 1)) > 1:
                raise BadRow(f"{what} has {pages} pages.", "Save each page as an image.")
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_THEIR_SIDE
            image.draft(None, (64, 64))  # a JPEG is then read to its end at an eighth of its size
            image.load()
    except Image.DecompressionBombError:
        raise _too_many() from None
    except (OSError, ValueError, SyntaxError):
        fix = f"Save it again as {listing(FORMATS, 'or', most=len(FORMATS))}, or remove the row."
        raise BadRow(f"{what} is damaged, or is no image that ftmagic reads.", fix) from None
    sides = f"{height}x{width}" if is_turned and kind != "tiff" else f"{width}x{height}"
    ending = {"mpo": "jpeg"}.get(kind, kind)
    return RowImage(f"images/{hashlib.sha256(content).hexdigest()[:32]}-{sides}.{ending}", source)


def _read(path: Path, what: str) -> bytes:
    if path.stat().st_size > MOST_BYTES:
        cause = f"{what} is larger than the limit of {size(MOST_BYTES)} for an image."
        raise BadRow(cause, "Scale it down, or remove the row.")
    Image.open(path, formats=FORMATS).close()  # which refuses any other file by its first bytes
    return path.read_bytes()


def _source_of(value: Any, folder: Path) -> Path | bytes:
    if isinstance(value, Mapping):  # of `datasets`, or of OpenAI's `image_url`
        inner = next(filter(None, map(value.get, ("bytes", "image", "path", "url"))), None)
        return _source_of(inner, folder)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, Image.Image):
        _refuse_too_many(value.width * value.height)
        try:
            as_viewed(value).save(saved := BytesIO(), "PNG", compress_level=1, icc_profile=None)
        except OSError:
            raise BadRow("the image is damaged.", "Open it again, or remove the row.") from None
        return saved.getvalue()
    if not isinstance(value, str | os.PathLike):
        fix = "Give a path, a file's bytes or a PIL image. For an array, use `Image.fromarray`."
        raise BadRow(f"the image has the type `{type(value).__name__}`.", fix)
    text = os.fspath(value).strip()
    if inline := re.match(r"data:[\w/+.-]*;base64,", text):
        try:
            return base64.b64decode(text[inline.end() :])
        except ValueError:
            return b""
    if re.match(r"\w\w+:/", text):
        raise BadRow(
            "the image is an address, and ftmagic fetches nothing that the data names.",
            "Download it, and give its path. From Spark's `binaryFile`, give `content`.",
        )
    # `pathlib` would raise on a name that is too long, or in no user's home.
    if not os.path.isfile(path := folder / os.path.expanduser(text)):  # noqa: PTH111, PTH113
        fix = f"A relative path starts from `{folder.absolute()}`."
        raise BadRow(f"there is no image `{shortened(text, 200)}`.", fix)
    return path


def _refuse_too_many(pixels: int) -> None:
    if pixels > MOST_PIXELS:
        raise _too_many()


def _too_many() -> BadRow:
    return BadRow(f"the image has more than the limit of {MOST_PIXELS:,} pixels.", "Scale it down.")


def small_jpeg(image: Image.Image, size: tuple[int, int]) -> str:
    """A JPEG of at most `size`, in base64."""
    (small := image.copy()).thumbnail(size)
    small.save(saved := BytesIO(), "JPEG")
    return base64.b64encode(saved.getvalue()).decode()
