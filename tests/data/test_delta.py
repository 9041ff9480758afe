from pathlib import Path

import pyarrow as pa
import pytest

from ftmagic import DataError
from tests.support.rows import pairs, read

pytestmark = pytest.mark.full_stack

COLUMNS = {"prompt": 'The "text"', "completion": "team"}


def test_a_delta_folder_gives_its_present_rows_in_the_same_order_each_time():
    import deltalake

    for n in range(8):
        rows = pa.table({'The "text"': [f"a{n}", f"b{n}"], "team": [str(n % 3)] * 2, "n": [n, -1]})
        deltalake.write_deltalake("d", rows, mode="append", partition_by=["team"])
    deltalake.DeltaTable("d").delete("n = -1")
    first = pairs("d", columns=COLUMNS)
    assert sorted(first) == [(f"a{n}", str(n % 3)) for n in range(8)]
    assert all(pairs("d", columns=COLUMNS) == first for _ in range(4))
    summary = read("d", columns=COLUMNS)[1]
    assert (summary.part, summary.unused_columns) == ("version 8", ["n"])
    for path in Path("d").rglob("*.parquet"):
        path.unlink()
    with pytest.raises(DataError, match="Delta table `d` cannot be read"):
        read("d", columns=COLUMNS)
