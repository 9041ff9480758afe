import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ftmagic import DataError, Recipe
from ftmagic.data.snapshot import read_snapshot, write_snapshot
from ftmagic.records.folder import RunFolder
from tests.support.mock_hub import MockHub
from tests.support.rows import chat, pairs, read

RECORDS = [{"prompt": "a", "completion": "007"}, {"prompt": "b", "completion": "NA"}]
PAIRS = [("a", "007"), ("b", "NA")]


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [*chat("go"), {"role": "assistant", "content": "", "tool_calls": [call]}]}


def as_parquet(records):
    datasets.Dataset.from_list(records).to_parquet("rows.parquet")
    return "rows.parquet"


def files(**contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


CONTAINERS = {
    "list": list,
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "arrow": pa.Table.from_pylist,
    "Dataset": datasets.Dataset.from_list,
    "formatted Dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "DatasetDict": lambda rows: datasets.DatasetDict(train=datasets.Dataset.from_list(rows)),
    "Parquet": as_parquet,
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_container_gives_the_same_rows(kind):
    assert pairs(CONTAINERS[kind](RECORDS)) == PAIRS
    assert pairs(CONTAINERS[kind](RECORDS), limit=1) == PAIRS[:1]
    # In a typed column, each call would gain the other's argument as a null.
    conversations = [calling("weather", city="Oslo"), calling("time", zone="UTC")]
    assert read(CONTAINERS[kind](conversations))[0] == conversations


def test_pandas_values_that_are_not_python_ones():
    answers = [np.int64(7), pd.NA, np.nan, pd.Timestamp("2024-02-01"), np.array([1, 2])]
    frame = pd.DataFrame({"prompt": "q", "completion": pd.Series(answers, dtype=object), 3: b"x"})
    assert [answer for _, answer in pairs(frame)] == ["7", "", "", "2024-02-01", "[1, 2]"]
    with pytest.raises(DataError, match="row 0: a cell holds bytes"):
        read(frame, columns={"prompt": "prompt", "completion": "3"})


def test_class_labels_arrive_as_their_names():
    labelled = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["yes", "no"]})
    labelled = labelled.class_encode_column("label")
    labelled.to_parquet("labelled.parquet")
    for source in (labelled, "labelled.parquet"):
        columns = {"prompt": "text", "completion": "label"}
        assert pairs(source, columns=columns) == [("a", "yes"), ("b", "no")]


def test_a_split_is_chosen_and_named():
    one, two = (datasets.Dataset.from_list([record]) for record in RECORDS)
    splits = datasets.DatasetDict(train=one, test=two)
    assert (pairs(splits), read(splits)[1].part) == (PAIRS[:1], "split train")
    assert pairs(splits, split="test") == PAIRS[1:]
    with pytest.raises(DataError, match="`train` or `test`"):
        read(splits, split="dev")


def test_folders_and_patterns():
    files(**{f"parts/{r['prompt']}[1].jsonl": json.dumps(r) for r in RECORDS})
    files(**{"parts/_SUCCESS": "", "parts/.hidden.jsonl": "?", "parts/README.md": "?"})
    for source in ("parts", "parts/*.jsonl", "**/*.jsonl", Path("parts")):
        assert (pairs(source), read(source)[1].part) == (PAIRS, "2 files")
    assert pairs("parts/a[1].jsonl") == PAIRS[:1]
    files(**{"parts/c.jsonl": "\n?"})
    with pytest.raises(DataError, match=r"c\.jsonl, line 2"):
        read("parts")


def test_a_text_file_has_a_row_for_each_line():
    files(**{"notes.txt": "one, two\n\n three\n"})
    rows, summary = read("notes.txt")
    assert (rows, summary.skipped) == ([{"text": "one, two"}, {"text": " three"}], {"empty row": 1})


@pytest.mark.parametrize(
    ("present", "source", "options", "words"),
    [
        (["d/train.csv", "d/test.csv"], "d", {}, "looks held out"),
        (["d/a.csv", "d/a.txt"], "d", {}, "CSV and text files"),
        (["d/a.parquet", "d/_delta_log/0.json"], "d", {}, "Delta table"),
        (["d/state.json"], "d", {}, "load_from_disk"),
        (["old.xls"], "old.xls", {}, "no file that ftmagic reads"),
        (["a.parquet"], "a.parquet", {}, "not a Parquet file"),
        (["a.jsonl.gz"], "a.jsonl.gz", {}, "cannot be read"),
        (["a.csv"], "a.csv", {"split": "test"}, "`split` has no meaning"),
        ([], "absent/rows.csv", {}, "There is no file"),
        ([], "*.csv", {}, "No file matches"),
        ([], "https://example.invalid/a.csv", {}, "cannot be a URL"),
        ([], {"a", "b"}, {}, "is a set"),
        ([], ["a"], {}, "row 0: this is a str"),
    ],
)
def test_a_source_that_should_not_be_read_says_why(present, source, options, words):
    files(**dict.fromkeys(present, "x"))
    with pytest.raises(DataError, match=words):
        read(source, **options)


def test_several_sources_make_one_snapshot(tmp_path):
    files(**{"tickets.csv": "body,team\nc,d\n"})
    own = {"source": "tickets.csv", "columns": {"prompt": "body", "completion": "team"}}
    rows = [{"source": "web", "text": "e"}]
    recipe = Recipe(model="unused", data=[RECORDS, own, rows], eval_data=pd.DataFrame(RECORDS))
    folder = RunFolder(tmp_path)
    summaries, _ = write_snapshot(recipe, folder, lambda done: None)
    assert [(s.rows, s.held_out) for s in summaries] == [
        (2, False),
        (1, False),
        (1, False),
        (2, True),
    ]
    Path("tickets.csv").unlink()
    kept = list(read_snapshot(folder.rows("train")))
    assert kept[2:] == [
        {"messages": chat("c", "d"), "at": "tickets.csv, line 2"},
        {"text": "e", "at": "list, row 0"},
    ]


def test_a_hub_data_set_by_config_and_split_from_a_mirror():
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files:\n"
        f"  - {{split: train, path: {name}/train.csv}}\n"
        f"  - {{split: test, path: {name}/test.csv}}\n"
        for name in ("en", "fr")
    )
    files(
        **{"set/README.md": card + "---\n", "set/fr/test.csv": "prompt,completion\na,007\nb,NA\n"}
    )
    others = ("set/en/train.csv", "set/en/test.csv", "set/fr/train.csv")
    files(**dict.fromkeys(others, "prompt,completion\nother,rows\n"))
    mirror = MockHub()
    name, at = (
        mirror.add("tests/tickets-v1.5", Path("set").absolute()),
        {"hub_endpoint": mirror.url},
    )
    try:
        assert pairs(name, config="fr", split="test", **at) == PAIRS
        assert pairs(name, config="en", limit=1, **at) == [("other", "rows")]
        with pytest.raises(DataError, match="`train` or `test`"):
            read(name, config="fr", split="dev", **at)
        with pytest.raises(DataError, match=r"'en', 'fr'"):
            read(name, **at)
        with pytest.raises(DataError, match="HF_TOKEN"):
            read("tests/absent", **at)
    finally:
        mirror.close()
