"""The process behind `read_hub`: it prints a data set's records as JSON lines."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import datasets

from ftmagic.data.cells import plain
from ftmagic.data.readers.arrow import dataset_records
from ftmagic.data.table import BadRow
from ftmagic.records.errors import DataError
from ftmagic.records.wording import code


def _messages(
    name: str, config: str | None, split: str | None, limit: int | None
) -> Iterator[dict[str, Any]]:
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
        said: dict[str, Any] = {"part": f"split {split}", "record": {}, "others": {}}
        for column, value in record.items():
            try:
                said["record"][column] = plain(value)
            except BadRow:
                said["others"][column] = "a value that is not text"
        yield said
    yield {"end": True}


def main(request: dict[str, Any]) -> None:
    try:
        for said in _messages(**request):
            print(json.dumps(said))
    except DataError as error:
        print(json.dumps({"cause": error.findings[0].message, "fix": error.findings[0].fix}))
    except Exception as error:  # the library raises many kinds, and words them for its users
        cause = f"The Hub data set `{request['name']}` cannot be read: {str(error)[:400].strip()}"
        fix = "Check the name and `config`; for a private or gated one, set `HF_TOKEN`."
        print(json.dumps({"cause": cause, "fix": fix}))
    sys.stdout.flush()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
