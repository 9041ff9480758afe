"""The form and the error for unclear columns make one guess, by the values."""

import pandas as pd
import pytest

from ftmagic import DataError
from ftmagic.data.guessing import peek
from ftmagic.methods.sft.method import Sft
from ftmagic.recipe.sources import Source
from tests.support.rows import read

NEWS = [f"Profit rose by {n} percent in the quarter" for n in range(6)]
MOODS = ["negative"] * 3 + ["positive"] * 3
EMAILS = [f"firstname.lastname{n}@example.com" for n in range(6)]
NAMES = [f"Alexandra Featherstone{letter}" for letter in "abcdef"]


@pytest.mark.parametrize(
    ("columns", "prompt", "answer"),
    [
        ({"Sentiment": MOODS, "Headline": NEWS}, "Headline", "Sentiment"),
        ({"mood": MOODS, "said": NEWS}, "said", "mood"),
        ({"stars": [1, 5, 5, 1, 1, 5], "review": NEWS}, "review", "stars"),
        ({"email": EMAILS, "note": NEWS, "team": MOODS}, "note", "team"),
        ({"name": NAMES, "note": NEWS, "team": MOODS}, "note", "team"),
        ({"note": NEWS, "team": MOODS, "email": EMAILS}, "note", "team"),
        ({"word": [*"abcdef"], "meaning": NEWS}, "word", "meaning"),
        (
            {"mood": MOODS, "原文": [f"本季度利润增长了{n}个百分点" for n in range(6)]},
            "原文",
            "mood",
        ),
    ],
)
@pytest.mark.parametrize(
    "saved", ["plainly", "with its index", "with a text index", "as a workbook"]
)
def test_the_prompt_and_the_answer(columns, prompt, answer, saved):
    table, name = pd.DataFrame(columns), "rows.xlsx" if saved == "as a workbook" else "rows.csv"
    if saved == "with a text index":
        table.index = [f"T-{n}" for n in range(6)]
    save = table.to_excel if saved == "as a workbook" else table.to_csv
    save(name, index=saved != "plainly")
    assert peek(Source(source=name), {}, Sft.rows).guess == {"prompt": prompt, "completion": answer}
    with pytest.raises(DataError, match=f"prompt: {prompt}, completion: {answer}"):
        read(name)


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_cell_that_equals_a_columns_name_is_no_header(method):
    pd.DataFrame({"body": ["one", "text", "prompt", "four"]}).to_csv("rows.csv", index=False)
    pd.DataFrame({"kind": ["one", "prompt", "three"], "body": "x"}).to_csv("two.csv", index=False)
    for name in ("rows.csv", "two.csv"):
        with pytest.raises(DataError, match="`body`"):
            read(name, method=method)
