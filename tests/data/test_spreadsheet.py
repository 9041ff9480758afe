from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from ftmagic import DataError
from ftmagic.data.readers import spreadsheet
from tests.support.rows import pairs, read

HEADER = ["Question", "Answer"]


def saved(formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cell, number_format in (formats or {}).items():
        sheet[cell].number_format = number_format
    book.save("rows.xlsx")
    return "rows.xlsx"


def test_cells_arrive_as_the_sheet_shows_them():
    values = [7, 1.5, 0.25, 1234.5, "007", "NA", 3, 0.1 + 0.2, True, datetime(2024, 2, 1), "a\nb"]
    formats = {"B2": "000", "B3": "0.00", "B4": "0%", "B5": "#,##0.00"}
    name = saved(formats, Data=[HEADER, *(["q", value] for value in values)])
    assert [answer for _, answer in pairs(name)] == [
        *("007", "1.50", "25%", "1,234.50", "007", "NA", "3", "0.3", "TRUE", "2024-02-01", "a\nb")
    ]


def test_a_table_under_a_title_beside_notes_and_behind_a_cover_sheet():
    table = [["Tickets"], [], [None, *HEADER], [None, "a", "b", None, "note"], [], [None, "c"]]
    name = saved(Cover=[["Made by the support desk"]], Data=table, Empty=[])
    assert pairs(name) == [("a", "b"), ("c", "")]
    summary = read(name)[1]
    assert (summary.part, summary.skipped) == ("sheet Data", {"title line": 1, "empty row": 2})


def test_two_sheets_of_rows_need_a_choice():
    name = saved(Train=[HEADER, ["a", "b"]], Test=[HEADER, ["c", "d"]])
    with pytest.raises(DataError, match=r"`Train` and `Test`.*sheet: Train"):
        read(name)
    assert pairs(name, sheet="Test") == [("c", "d")]
    with pytest.raises(DataError, match=r"Did you mean `Test`"):
        read(name, sheet="tests")


@pytest.mark.parametrize(
    ("cell", "words"), [("#N/A", "the error #N/A"), ("=A1", "never calculated")]
)
def test_a_cell_without_a_value_matters_only_in_a_column_that_is_used(cell, words):
    assert pairs(saved(Data=[[*HEADER, "Other"], ["a", "b", cell]])) == [("a", "b")]
    with pytest.raises(DataError, match=f"sheet Data, row 3: `Answer` holds .*{words}"):
        read(saved(Data=[HEADER, ["a", "b"], ["c", cell]]))


def test_what_is_no_workbook_or_too_large_is_refused(monkeypatch):
    Path("fake.xlsx").write_text("prompt,completion\n")
    with pytest.raises(DataError, match="not a workbook"):
        read("fake.xlsx")
    monkeypatch.setattr(spreadsheet, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(DataError, match="unpacks to more"):
        read(saved(Data=[HEADER, ["a", "b"]]))
