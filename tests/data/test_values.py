"""Values that a reader could change on their way, each with the text that it must give."""

import json
import zipfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ftmagic import DataError
from ftmagic.data.readers import spreadsheet
from tests.support.rows import chat, pairs, read


def as_parquet(table):
    pq.write_table(table, "rows.parquet")
    return "rows.parquet"


SOURCES = {
    "arrow": lambda table: table,
    "parquet": as_parquet,
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "datasets": datasets.Dataset,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("column", "texts"),
    [
        (pa.array([[{"name": "A", "age": None}]]), ['[{"name": "A", "age": null}]']),
        (pa.array([4.7, 3, None], pa.float32()), ["4.7", "3.0", ""]),
        (pa.array([[4.7]], pa.list_(pa.float32())), ["[4.7]"]),
        (pa.array([3, None], pa.float32()), ["3.0", ""]),
        (pa.array([1, 2, None]), ["1", "2", ""]),
        (pa.array([1.0, 2.0]), ["1.0", "2.0"]),
    ],
)
def test_the_same_table_gives_the_same_text_from_every_source(source, column, texts):
    table = pa.table({"prompt": ["q"] * len(column), "completion": column})
    assert [answer for _, answer in pairs(SOURCES[source](table))] == texts


def test_numpys_own_floats_keep_their_digits():
    rows = [{"prompt": "q", "completion": np.float32(each)} for each in (4.7, "nan")]
    assert pairs(rows) == [("q", "4.7"), ("q", "")]


@pytest.mark.parametrize("name", ["set", "set/*/*.parquet"])
def test_partition_folders_are_columns(name):
    table = pa.table({"prompt": ["a", "b", "c"], "completion": ["007", "x/y z", None]})
    pq.write_to_dataset(table, "set", partition_cols=["completion"])
    assert sorted(pairs(name)) == [("a", "007"), ("b", "x/y z"), ("c", "")]


@pytest.mark.parametrize("name", ["set", "set/*"])
def test_files_that_are_passed_over_are_named(name):
    Path("set").mkdir()
    for file in ("a.csv", "a.md", "b.xls", "c.csv.zip", "_SUCCESS", ".hidden"):
        Path("set", file).write_text("prompt,completion\nq,a\n")
    rows, summary = read(name)
    assert len(rows) == 1
    assert summary.unread_files.examples == ["set/a.md", "set/b.xls", "set/c.csv.zip"]


def test_two_columns_of_one_name_are_refused():
    table = pa.table([["q"], ["a"], ["b"]], names=["prompt", "completion", "completion"])
    Path("rows.jsonl").write_text('{"prompt": "q", "completion": "a", "completion": "b"}')
    for source in (table, as_parquet(table), "rows.jsonl"):
        with pytest.raises(DataError, match="more than one column named `completion`"):
            read(source)


def test_a_quote_in_a_tsv_joins_no_rows_and_a_quoted_cell_stays_one():
    lines = [
        "prompt\tcompletion",
        '"I love it\tpos',
        'the screen is 15"\tneu',
        'f\t"def f():\n\tpass"',
    ]
    Path("rows.tsv").write_text("\n".join(lines))
    assert pairs("rows.tsv") == [
        *(('"I love it', "pos"), ('the screen is 15"', "neu"), ("f", "def f():\n\tpass"))
    ]
    assert read("rows.tsv")[1].stray_quotes.examples == ["rows.tsv, line 2"]


@pytest.mark.parametrize("width", [768, 5_000])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_csv_with_embedding_columns(width, is_first):
    def line(texts, numbers):
        return ",".join([*texts, *numbers] if is_first else [*numbers, *texts]) + "\n"

    header = line(["prompt", "completion"], [f"embedding_{n}" for n in range(width)])
    Path("rows.csv").write_text(header + line("qa", ["0.5"] * width) * 3)
    assert pairs("rows.csv") == [("q", "a")] * 3


def sheet_of(*rows):
    sheet = openpyxl.Workbook().active
    for row in (["prompt", "completion"], *rows):
        sheet.append(row)
    return sheet


def test_a_merged_cell_fills_each_of_its_rows():
    sheet = sheet_of(["a", "x"], ["b"], ["c"], ["tall", "y"], [], ["d"])
    for cells in ("B2:B4", "A5:A6", "B5:B6"):
        sheet.merge_cells(cells)
    sheet.parent.save("rows.xlsx")
    assert pairs("rows.xlsx") == [("a", "x"), ("b", "x"), ("c", "x"), ("tall", "y"), ("d", "")]


def test_numbers_are_rounded_as_excel_rounds_them():
    cases = [(2.5, "0", "3"), (-2.5, "000", "-003"), (1.005, "0.00", "1.01"), (0.125, "0%", "13%")]
    sheet = sheet_of(*(["q", number] for number, _, _ in cases))
    for row, (_, number_format, _) in enumerate(cases, 2):
        sheet.cell(row, 2).number_format = number_format
    sheet.parent.save("rows.xlsx")
    assert [answer for _, answer in pairs("rows.xlsx")] == [shown for _, _, shown in cases]


def test_cells_that_have_only_a_format_are_never_parsed(monkeypatch):
    sheet = sheet_of(["q", "a"])
    for cell in ("XFD1", "XFD2", *(f"A{row}" for row in range(3, 300))):
        sheet[cell].number_format = "0.00"
    sheet.parent.save("rows.xlsx")
    assert b"XFD2" in zipfile.ZipFile("rows.xlsx").read("xl/worksheets/sheet1.xml")
    monkeypatch.setattr(spreadsheet, "_CHUNK_BYTES", 500)
    rows, summary = read("rows.xlsx")
    assert (rows, summary.skipped, summary.unused_columns) == (
        [{"messages": chat("q", "a")}],
        {},
        [],
    )


@pytest.mark.parametrize("more", [{"company": "X"}, {}])
def test_an_answer_that_has_a_role_is_still_json(more):
    answer = {"role": "developer", "content": "Builds apps", **more}
    assert pairs([{"prompt": "q", "completion": answer}]) == [("q", json.dumps(answer))]


@pytest.mark.parametrize("mark", [{"loss": False}, {"trainable": False}, {"train": "false"}])
def test_a_turn_may_be_marked_as_carrying_no_loss(mark):
    turns = chat("q", "a", "r", "b")
    [row], _ = read(
        [{"messages": [turns[0], turns[1] | mark, turns[2], turns[3] | {"loss": True}]}]
    )
    assert row == {"messages": [turns[0], turns[1] | {"weight": 0}, *turns[2:]]}


def test_a_reasoning_column_is_a_role():
    rows = [{"question": "q", "why": "so", "answer": "a"}]
    [row], _ = read(rows, columns={"reasoning": "why"})
    assert row["messages"][1] == {"role": "assistant", "content": "a", "reasoning_content": "so"}


@pytest.mark.parametrize(
    ("prompt", "shared"),
    [
        (chat("q", system="s"), chat("q", "a", "r")[1:]),
        (chat("q", system="s"), chat("q", "a", "r")),
        (chat("q", "a", "r", system="s"), chat("r")),
        ("q", chat("q", "a", "r", system="s")),
        ("r", chat("q", "a", "r", system="s")),
    ],
)
def test_a_pair_keeps_its_prompt_and_what_its_sides_share_once_each(prompt, shared):
    sides = {side: [*shared, chat("", side)[1]] for side in ("chosen", "rejected")}
    [row], _ = read([{"prompt": prompt, **sides}], method="dpo")
    said = [(turn["role"], turn["content"]) for turn in row["messages"]]
    assert said == [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "r")]
    assert row["chosen"] == chat("", "chosen")[1:]


def test_pairs_that_are_whole_dialogues_as_text():
    start = "\n\nHuman: q\n\nAssistant: a\nUser: b\n\nHuman: r\n\nAssistant: "
    [row], _ = read([{"chosen": start + "yes", "rejected": start + "no"}], method="dpo")
    assert row["messages"] == chat("q", "a\nUser: b", "r")
    assert (row["chosen"], row["rejected"]) == (chat("", "yes")[1:], chat("", "no")[1:])
