"""The process behind `read_hub`: it fetches a data set's records."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets

from ftmagic.data.readers.arrow import dataset_records
from ftmagic.messages import DataError, code
from ftmagic.serving.cells import BadRow, plain
from ftmagic.serving.images import RowImage, read_image


def replies(name: str, **options: Any) -> Iterator[object]:
    try:
        yield from _records(name, **options)
    except DataError:
        raise
    except Exception as error:  # the library raises many kinds, and words them for its users
        raise DataError(
            f"The Hub data set `{name}` cannot be read: {str(error)[:400].strip()}",
            "Check the name and `config`; for a private or gated one, set `HF_TOKEN`.",
        ) from None


def _with_images_inline(value: object) -> object:
    """The value with its images as `data:` addresses in a map, so that one is never taken for a
    text."""
    if isinstance(value, list):
        return list(map(_with_images_inline, value))
    if hasattr(value, "getpixel"):
        return {"url": read_image(value, Path()).inline}
    if not isinstance(value, dict):
        return value
    if isinstance(content := value.get("bytes"), bytes):
        return {"url": RowImage("", content).inline}
    return {key: _with_images_inline(each) for key, each in value.items()}


def _records(
    name: str, config: str | None, split: str | None, limit: int | None
) -> Iterator[object]:
    """For each record its split, its cells, and the columns whose values JSON cannot hold."""
    builder = datasets.load_dataset_builder(name, config)
    splits = [str(each) for each in builder.config.data_files]
    split = split or ("train" if len(splits) > 1 else splits[0])
    # A slice such as `train[:10%]` is the library's to judge.
    is_plain = not set(split) & set("[+")
    if is_plain and split not in splits:
        raise DataError(
            f"`{name}` has no split `{split}`.", f"Set `split` to {code(splits, 'or')}."
        )
    options: dict[str, Any] = {}
    if builder.name == "csv" and builder.info.features is None:
        # Or `007` would become 7, and `NA` nothing.
        columns = next(iter(builder.as_streaming_dataset(splits[0])))
        as_text = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
        options = {"features": as_text, "na_filter": False}
    streaming = is_plain and limit is not None  # which spares downloading the rest
    dataset = datasets.load_dataset(name, config, split=split, streaming=streaming, **options)
    for record in dataset_records(dataset):
        cells = {}
        for column, value in record.items():
            with suppress(BadRow):
                cells[column] = plain(_with_images_inline(value))
        yield f"split {split}", cells, [column for column in record if column not in cells]
