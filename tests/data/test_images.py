"""Images in every form that a row can hold them."""

import base64
import json
import struct
import zlib
from io import BytesIO
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image, ImageCms

from ftmagic import DataError, Recipe
from ftmagic.data.snapshot import all_rows, write_snapshot
from ftmagic.records.folder import RunFolder
from ftmagic.serving.turns import PLACE

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


FLAG = Image.new("RGB", (32, 16), RED)
FLAG.paste(BLUE, (16, 0, 32, 16))
PNG = saved(FLAG)
INLINE = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


def stored(data, **keys):
    folder = RunFolder(Path(f"run{len([*Path().glob('run*')])}"))
    write_snapshot(Recipe(model="unused", data=data, **keys), folder, lambda _: None)
    return list(all_rows(folder)), folder


def first_image(data, **keys):
    return stored(data, **keys)[0][0]["messages"][0]["images"][0]


def chat(*parts):
    return [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "flag"}]


def test_every_form_gives_the_same_row():
    Path("rows").mkdir()
    Path("rows/flag.png").write_bytes(PNG)
    Path("rows/table.csv").write_text("scan,name\nflag.png,flag\n")
    Path("rows/parts.jsonl").write_text(
        json.dumps({"messages": chat({"type": "image", "path": "flag.png"})})
    )
    features = datasets.Features(
        {"image": datasets.Image(), "label": datasets.ClassLabel(names=["flag"])}
    )
    dataset = datasets.Dataset.from_dict({"image": [{"bytes": PNG}], "label": [0]}, features)
    dataset.to_parquet("rows/set.parquet")
    tagged = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": "flag"}]
    sources = [
        {"source": "rows/table.csv", "columns": {"image": "scan", "completion": "name"}},
        *("rows/parts.jsonl", "rows/set.parquet", dataset),
        *(
            [{"image": each, "label": "flag"}]
            for each in (PNG, FLAG, Path("rows/flag.png"), INLINE)
        ),
        pd.DataFrame({"image": [bytearray(PNG)], "text": ["flag"]}),
        [{"messages": chat({"type": "image_url", "image_url": {"url": INLINE}})}],
        [{"messages": chat({"type": "image", "image": FLAG})}],
        [{"messages": chat({"type": "image"}), "images": [FLAG]}],
        [{"conversations": tagged, "images": ["rows/flag.png"]}],
    ]
    for source in sources:
        user, answer = stored(source)[0][0]["messages"]
        assert (user["content"], answer["content"]) == (PLACE, "flag")
        assert [each.open().tobytes() for each in user["images"]] == [FLAG.tobytes()]


@pytest.mark.full_stack
def test_sparks_binary_files(spark):
    Path("flag.png").write_bytes(PNG)
    frame = spark.read.format("binaryFile").load(str(Path("flag.png").absolute()))
    assert first_image(frame, columns={"image": "content", "completion": "length"}).content == PNG


def test_class_folders_are_a_labelled_set_and_an_image_is_kept_once():
    for name in ("cats/a.png", "cats/b.PNG", "dogs/c.png", "cats/.DS_Store", "README.md"):
        Path("set/train", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set/train", name).write_bytes(PNG)
    rows, folder = stored("set/train")
    assert [row["messages"][1]["content"] for row in rows] == ["cats", "cats", "dogs"]
    assert (rows[2]["at"], len([*folder.images.iterdir()])) == ("set/train/dogs/c.png", 1)
    Path("set/test/cats").mkdir(parents=True)
    Path("set/test/cats/d.png").write_bytes(PNG)
    with pytest.raises(DataError, match="looks held out"):
        stored("./set")


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(FLAG.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)


def see_through(mode):
    image = FLAG.convert("RGBA")
    image.paste((0, 0, 0, 0), (16, 0, 32, 16))
    return saved(image.convert(mode))


def with_red_and_blue_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    return saved(FLAG, icc_profile=swapped)


@pytest.mark.parametrize(
    ("content", "left", "right"),
    [
        *((turned(kind), RED, BLUE) for kind in ("JPEG", "PNG", "WEBP", "TIFF")),
        *((see_through(mode), RED, WHITE) for mode in ("RGBA", "P")),
        (saved(FLAG.convert("CMYK"), "JPEG"), RED, BLUE),
        (saved(Image.new("L", (32, 16), 100)), (100,) * 3, (100,) * 3),
        (saved(Image.new("I;16", (32, 16), 25_700)), (100,) * 3, (100,) * 3),
        (with_red_and_blue_swapped(), BLUE, RED),
        (saved(FLAG, icc_profile=b"no profile"), RED, BLUE),
    ],
    ids=lambda each: "",  # a colour profile holds the time, so workers would differ on its bytes
)
def test_an_image_comes_out_as_a_viewer_shows_it(content, left, right):
    picture = first_image([{"image": content, "label": "flag"}])
    image = picture.open()
    assert (picture.size, image.size, image.mode) == ((32, 16), (32, 16), "RGB")
    assert image.getpixel((2, 8)) + image.getpixel((29, 8)) == pytest.approx(left + right, abs=8)


def claiming(side):
    header = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("absent.png", "there is no image `absent.png`"),
        (PNG[:60], "damaged"),
        (saved(FLAG.resize((300, 300)), "JPEG")[:-600], "damaged"),
        (saved(FLAG, "EPS"), "no image that ftmagic reads"),
        (claiming(9000), "limit of 80,000,000 pixels"),
        (claiming(60_000), "limit of 80,000,000 pixels"),
        (saved(FLAG, "TIFF", save_all=True, append_images=[FLAG]), "has 2 pages"),
        ("https://example.invalid/flag.png", "fetches nothing"),
        (None, "`image` is empty"),
        (3, "has the type `int`"),
    ],
    ids=lambda each: str(each)[:12],
)
def test_a_bad_image_is_named_by_its_row(cell, words):
    with pytest.raises(DataError, match=f"row 1: .*{words}"):
        stored([{"image": PNG, "label": "flag"}, {"image": cell, "label": "flag"}])


def test_a_column_that_is_not_asked_for_leaves_a_text_row_as_it_was():
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    rows, folder = stored([{"messages": turns, "image": "https://example.invalid/me.png"}])
    assert (rows[0]["messages"], folder.images.exists()) == (turns, False)
