"""`predict` reads the prompts that were meant, and gives every other column back as it came."""

import csv
import json
import random
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from openpyxl import Workbook, load_workbook

import ftmagic
from ftmagic.api.predicting import PredictionJob
from ftmagic.data.writers import could_run
from ftmagic.serving.outputs import LabelOutput
from ftmagic.serving.predictor import Prediction
from tests.support.tiny import things

ADDED = ["prediction", "confidence", "reason"]
TEXTS = [
    "007",
    "1.50",
    "NA",
    " a ",
    "é\n漢",
    "+44 20 7946 0958",
    "- a point",
    "@me",
    'a, "b"',
    "x_x0041_",
]


@pytest.fixture(scope="module")
def run(train_once):
    table = pd.DataFrame(things(40, 0)).set_axis(["text", "team"], axis=1)
    return train_once(data=table, columns={"prompt": "text", "completion": "team"}, max_steps=1)


@pytest.fixture(autouse=True)
def echoes(monkeypatch):
    """Each prediction is its prompt, so that a row's answer shows what was read."""

    class Echo:
        def predict(self, examples):
            return [
                Prediction(reason=each.problem) if each.problem else Prediction(each.shown)
                for each in examples
            ]

    monkeypatch.setattr(PredictionJob, "_predictor", Echo())
    monkeypatch.setattr(LabelOutput, "_cells", lambda _, each: [each.text, each.confidence])
    monkeypatch.setattr("ftmagic.api.predicting.CHUNK_ROWS", 4)
    monkeypatch.setattr("ftmagic.data.readers.arrow.BATCH_ROWS", 3)


def random_table(seed):
    rng = random.Random(seed)
    count = rng.choice([0, 1, 5, 11])

    def column(values, dtype=None, gap=None):
        drawn = [rng.choice([*values, gap] if gap is not None else values) for _ in range(count)]
        return pd.Series(drawn, dtype=dtype)

    moments = [datetime(2024, 2, 1), datetime(2031, 12, 9, 23, 5, 1)]
    kinds = {
        "whole": column([0, -7, 2**40], "int64"),
        "huge": column([2**63 - 1, 1], "Int64", pd.NA),
        "small": column([1, 200], "uint8"),
        "real": column([1234.5678, 0.1 + 0.2, -1e-9], "float64", np.nan),
        "round": column([1.0, 2.0], "float64", np.nan),
        "narrow": column([4.7, 0.5], "float32"),
        "flag": column([True, False], "boolean", pd.NA),
        "words": column(TEXTS, "string", pd.NA),
        "moment": column(moments, "datetime64[ns]", pd.NaT),
        "zoned": column(moments, "datetime64[ns]").dt.tz_localize("Europe/Oslo"),
        "day": column([date(2024, 2, 1), date(1970, 1, 1)], object),
        "span": column([pd.Timedelta(90, "s")], "timedelta64[ns]"),
        "grade": column(["low", "high"], pd.CategoricalDtype(["low", "unused", "high"], True)),
        "money": column([Decimal("1.50"), Decimal("-20.25")], object),
        "bytes": column([b"\xff\x00", b""], object),
    }
    table = pd.DataFrame({name: kinds[name] for name in rng.sample(sorted(kinds), 6)})
    table.insert(
        rng.randrange(7), "text", pd.Series([f"row {n}" for n in range(count)], dtype="string")
    )
    indices = [
        pd.RangeIndex(count),
        pd.RangeIndex(10, 10 + 2 * count, 2, name="id"),
        pd.Index(rng.sample(range(99), count), dtype="int64"),
        pd.Index([f"k{n % 4}" for n in range(count)], dtype="string", name="key"),
        pd.MultiIndex.from_arrays([np.arange(count) // 2, np.arange(count) * 3], names=["a", "b"]),
    ]
    return table.set_axis(rng.choice(indices))


def assert_same(result, table):
    assert result.prediction.tolist() == table.text.tolist()
    pd.testing.assert_frame_equal(result.drop(columns=ADDED), table, check_exact=True)


def flat(table):
    """The values that a format without an index is to hold."""
    is_named = table.index.names != [None]
    cells = (table.reset_index() if is_named else table).astype(
        {"narrow": str} if "narrow" in table else {}
    )
    return cells.astype({"narrow": float} if "narrow" in table else {}).astype(object)


@pytest.mark.parametrize("seed", range(40))
def test_any_table_comes_back_with_its_columns_types_and_index(run, seed):
    table = random_table(seed)
    table.to_parquet("in.parquet")
    stored = pd.read_parquet("in.parquet")
    assert_same(run.predict(table), table)
    assert_same(run.predict({"source": table, "limit": 3}), table[:3])
    assert_same(run.predict("in.parquet"), stored)
    for name, source in {"a": table, "b": "in.parquet"}.items():
        assert_same(pd.read_parquet(run.predict(source, to=f"{name}.parquet")), stored)

    arrow = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata()
    typed = {
        "c": arrow,
        "d": pl.from_arrow(arrow),
        "e": Dataset(arrow.drop_columns(["grade"] * ("grade" in table))),
    }
    for name, source in typed.items():
        due = source.to_arrow() if name == "d" else source.data.table if name == "e" else source
        pq.write_table(due, "due.parquet")
        written = pq.read_table(run.predict(source, to=f"{name}.parquet")).drop_columns(ADDED)
        assert written.schema.types == pq.read_schema("due.parquet").types
        assert written.to_pylist() == due.to_pylist()


@pytest.mark.parametrize("seed", range(40))
def test_a_workbook_and_text_files_hold_what_they_can(run, seed):
    table = random_table(seed).drop(
        columns=["bytes", "zoned", "huge", "money", "day"], errors="ignore"
    )
    due = flat(table)
    due = [[*due.columns], *due.where(due.notna(), None).to_numpy().tolist()]

    def cells_of(path):
        from openpyxl.utils.escape import unescape

        rows = load_workbook(path).active.iter_rows(max_col=len(due[0]), values_only=True)
        return [[unescape(each) if isinstance(each, str) else each for each in row] for row in rows]

    assert cells_of(run.predict(table, to="a.xlsx")) == due
    assert cells_of(run.predict("a.xlsx", to="b.xlsx")) == due
    texts = [
        [
            (
                ""
                if each is None
                else str(each).lower()
                if each in (True, False) and isinstance(each, bool)
                else str(each)
            )
            for each in row
        ]
        for row in due
    ]
    for source, name in ((table, "a.csv"), ("a.csv", "b.csv")):
        with run.predict(source, to=name).open(encoding="utf-8-sig", newline="") as file:
            written = [row[: len(due[0])] for row in csv.reader(file)]
        keep = [n for n, each in enumerate(due[0]) if each != "span"]
        assert [[row[n] for n in keep] for row in written] == [
            [row[n] for n in keep] for row in texts
        ]
    first = [*map(json.loads, run.predict(table, to="a.jsonl").read_text().splitlines())]
    for record, row in zip(first, due[1:], strict=True):
        plain = {
            n: each for n, each in zip(due[0], row, strict=True) if n not in ("moment", "span")
        }
        assert {name: record[name] for name in plain} == plain
    if first:
        again = map(json.loads, run.predict("a.jsonl", to="b.jsonl").read_text().splitlines())
        assert [{name: each[name] for name in first[0]} for each in again] == first


def test_a_workbooks_cells_keep_their_values_and_formats_and_the_prompt_is_as_shown(run):
    book = Workbook()
    book.active.append([None, "text", "amount", "opened", "code", "mixed"])
    book.active.append([0, 7, 1234.5678, datetime(2024, 2, 1), 7, time(9, 30)])
    book.active.append([1, "b", 2, None, 12, "#N/A"])
    for place, form in {"B2": "000", "C2": "0.00", "D2": "dd.mm.yyyy", "E2": "000"}.items():
        book.active[place].number_format = form
    book.save("in.xlsx")

    def cells_of(path):
        rows = load_workbook(path).active.iter_rows(max_col=6)
        return [[(each.value, each.number_format) for each in row] for row in rows]

    assert cells_of(run.predict("in.xlsx", to="out.xlsx")) == cells_of("in.xlsx")
    result = run.predict("in.xlsx")
    assert (result.prediction[0], result.amount[0], result.opened.dtype.kind) == (
        "007",
        1234.5678,
        "M",
    )
    lines = run.predict("in.xlsx", to="out.csv").read_text("utf-8-sig").splitlines()
    assert lines[0].startswith(",text,amount")
    assert lines[1].startswith("0,007,1234.5678,2024-02-01,007,09:30:00,007")
    stored = pq.read_table(run.predict("in.xlsx", to="out.parquet"))
    assert (stored["amount"].to_pylist(), stored["mixed"].to_pylist()) == (
        [1234.5678, 2],
        ["09:30:00", "#N/A"],
    )


def test_a_column_that_no_type_holds_is_text_in_parquet_and_stays_in_json(run):
    odd = [2**60 + 1, 1, 2, 3, 0.5], [True, 1, 2, 3, 4], [{"a": 1}, {}, None, None, {"a": [1]}]
    rows = [{"text": "q", "a": a, "b": b, "c": c} for a, b, c in zip(*odd, strict=True)]
    rows[2].pop("c")
    written = pq.read_table(run.predict(rows, to="out.parquet"))
    assert written["a"].to_pylist() == [str(each) for each in odd[0]]
    assert (written["b"][0].as_py(), written["c"][4].as_py()) == ("true", '{"a": [1]}')
    lines = map(json.loads, run.predict(rows, to="out.jsonl").read_text().splitlines())
    assert [{k: v for k, v in each.items() if k not in ADDED} for each in lines] == rows


RUNS = ["=1+1", "=A1", " =c", "\t=b", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "+A1", "-sum (1)"]
RUNS += ["-1+'[b.xlsx]s'!A1", '+HYPERLINK("http://127.0.0.1")']


def test_only_what_could_run_is_guarded_and_no_cell_of_a_workbook_runs(run):
    harmless = [*TEXTS, "-5", "+1.5e3", "+1 (555) 010-0100", "-", "-- thanks!", "+1, agreed"]
    assert [each for each in RUNS if not could_run(each)] == [*filter(could_run, harmless)] == []
    table = pd.DataFrame({"text": "q", "=name": RUNS})
    with run.predict(table, to="out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row[1] for row in csv.reader(file)] == [f"'{each}" for each in ["=name", *RUNS]]
    cells = [row[1] for row in load_workbook(run.predict(table, to="out.xlsx")).active.iter_rows()]
    assert [(each.value, each.data_type) for each in cells[1:]] == [(each, "s") for each in RUNS]


@pytest.mark.parametrize(
    "content",
    [
        "id,body,customer\n1,Hello,Ann\n2,Bye,Bo\n",
        "id;body;customer\n1;Hello;Ann\n2;Bye;Bo\n",
        "body,channel\nHello,mail\nBye,text\nAgain,phone\n",
        "id,body\n\n1,text\n2,Bye\n",
        ",body\n0,text\n1,Bye\n",
        "team\nred\nblue\n",
        "Where is my card?\nIt is late\n",
    ],
)
def test_a_file_without_the_prompts_column_is_refused(run, content):
    Path("in.csv").write_text(content)
    with pytest.raises(ftmagic.DataError, match="has no column `text`"):
        run.predict("in.csv")


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("body\nHello\ntext\nBye\n", ["Hello", "text", "Bye"]),
        ("text\nHello\ntext\nBye\n", ["Hello", "text", "Bye"]),
        (",text\n0,Hello\n1,text\n", ["Hello", "text"]),
        ("Export\nid,text\n1,Hello\n", ["Hello"]),
        ("Exported,today\n\nid,text\n1,Hello\n", ["Hello"]),
        ("id,text\n  \n1,Hello\n", ["Hello"]),
        ("id,text\n", []),
    ],
)
def test_the_header_is_found_and_no_row_vanishes(run, content, prompts):
    Path("in.csv").write_text(content)
    assert run.predict("in.csv").prediction.tolist() == prompts


def test_a_list_holds_files_or_prompts(run):
    for name in ("jan", "feb"):
        Path(f"{name}.csv").write_text(f"text\n{name} one\n")
    assert run.predict(["jan.csv", "feb.csv"]).prediction.tolist() == ["jan one", "feb one"]
    for misspelt in (["jan.csv", "fbe.csv"], "my rows.csv"):
        with pytest.raises(ftmagic.FtmagicError, match="There is no file"):
            run.predict(misspelt)
    prompts = ["I cannot open my jan.csv", "feb.csv"]
    assert run.predict(prompts).prediction.tolist() == prompts
    assert run.predict(["sky?", None]).reason.tolist()[1] == "The prompt is empty."
    assert [*run.predict([]).columns] == ["prompt", *ADDED]
    for ask in (run.generate, run.compare):
        with pytest.raises(ftmagic.FtmagicError, match="Prompt 1 is None"):
            ask(["sky?", None])
    Path("empty.jsonl").touch()
    with pytest.raises(ftmagic.DataError, match=r"empty\.jsonl is empty"):
        run.predict("empty.jsonl")
