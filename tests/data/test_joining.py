"""Several columns as one prompt, and as one JSON answer."""

from pathlib import Path

import pandas as pd
import pytest

from ftmagic import DataError
from ftmagic.ui.cli import main
from tests.support.rows import pairs, read

COLUMNS = {"prompt": ["Subject", "body"], "completion": ["team", "days"]}
TABLE = pd.DataFrame(
    {"id": [1, 2], "subject": ["Läte", None], "body": ["Where?", "Bill"], "team": ["a", "b"]}
).assign(days=[3, None])


@pytest.mark.parametrize("ending", ["csv", "jsonl", "xlsx", "parquet", None])
def test_every_kind_of_table_gives_the_same_rows(ending):
    TABLE.to_csv("t.csv", index=False, float_format="%.0f")
    TABLE.to_json("t.jsonl", orient="records", lines=True)
    TABLE.to_excel("t.xlsx", index=False)
    TABLE.to_parquet("t.parquet")
    source, days = f"t.{ending}" if ending else TABLE, '"3"' if ending in ("csv", "xlsx") else "3"
    assert pairs(source, columns=COLUMNS) == [
        ("Subject: Läte\nbody: Where?", f'{{"team": "a", "days": {days}}}'),
        ("body: Bill", '{"team": "b", "days": null}'),
    ]
    assert read(source, columns=COLUMNS)[1].unused_columns == ["id"]


def test_a_column_that_is_not_there_is_named():
    Path("t.csv").write_text("subject,bodys,team,days\na,b,c,d\n")
    with pytest.raises(DataError, match=r"no column `body` for `prompt`.*Did you mean `bodys`"):
        read("t.csv", columns=COLUMNS)


def test_in_the_shell_a_role_that_is_given_again_joins_its_columns(capfd):
    Path("t.csv").write_text("subject,body,team\na,b,c\n")
    roles = ["prompt=subject", "prompt=body", "completion=team"]
    assert main(["data", "t.csv", *(f"--column={each}" for each in roles)]) == 0
    assert r'"subject: a\nbody: b"' in capfd.readouterr().out
