"""A table of corrections: which rows it finds, what it does to them, and how it is saved."""

import csv
import random
from pathlib import Path

import pandas as pd
import pytest

from ftmagic import DataError, Recipe
from ftmagic.labelling.corrections import CorrectionsFile, CorrectionsFormat, content_key
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import PromptColumns
from ftmagic.serving.task import Task
from tests.support.teaching import LABELS, answered, colour_of, unlabelled

TABLE = pd.DataFrame(
    {"text": ["my sky", "old  grass", "é blood", "snow"], "team": ["blue", "red", "red", "red"]}
)
COLUMNS = {"prompt": "text", "completion": "team"}


def corrected(text, table=TABLE, **keys):
    Path("fixes.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return answered(**{"data": table, "columns": COLUMNS, "corrections": "fixes.csv"} | keys)


@pytest.mark.parametrize("table", [TABLE, TABLE[::-1], pd.concat([TABLE, TABLE])])
def test_corrections_follow_their_rows_by_content(table):
    before = table.copy()
    lines = "text,team,decision\nold grass ,green,change\nsnow,red,drop\ne\u0301 blood,red,keep\n"
    result = corrected(lines + "gone,red,\nmy sky,,\n", table)
    assert result.answers == {"my sky": "blue", "old  grass": "green", "é blood": "red"}
    done, copies = result.correcting, len(table) // 4
    assert (done.changed, done.kept, done.dropped) == (copies,) * 3
    assert done.unmatched.examples == ["fixes.csv, line 5"]
    assert table.equals(before)


@pytest.mark.parametrize(
    "content",
    [
        "Text;Team;Note\r\nold grass;Green;by Ann\r\n;;\r\n",
        "team,text\ngreen,old grass\ngreen,old grass\n",
        "\ufefftext,team,decision\n\nold grass,green, Change\n",
        "text\tteam\nold grass\tgreen\n".encode("utf-16"),
    ],
)
def test_a_file_from_a_spreadsheet_is_read(content):
    assert corrected(content, labels=LABELS).answers["old  grass"] == "green"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("text,team\nsnow,whte\n", "(?s)line 2 holds `whte`.*Did you mean `white`"),
        ("text,team\nsnow,red\nsnow,white\n", "line 3 and fixes.csv, line 2 give one prompt"),
        ("text,team,decision\nsnow,red,maybe\n", "`decision` holds `maybe`"),
        ("text,team,decision\nsnow,,change\n", "the answer is empty"),
        ("body,team\nsnow,red\n", "need the columns `text` and `team`"),
    ],
)
def test_a_wrong_correction_is_named_by_its_line(content, words):
    with pytest.raises(DataError, match=words):
        corrected(content, labels=LABELS)


def test_beside_a_teacher_corrected_rows_weigh_more_and_are_not_asked():
    asked, table = [], unlabelled(5)

    def teacher(prompts):
        asked.extend(prompts)
        return list(map(colour_of, prompts))

    fixes = table[:2].assign(completion="red")
    rows = answered(data=table, labels=LABELS, teacher=teacher, corrections=fixes).rows
    assert [(row["by"], row.get("weight", 1)) for row in rows] == [
        *[("person", 4)] * 2,
        *[("teacher", 1)] * 3,
    ]
    assert sorted(asked) == sorted(table.prompt[2:])


def opened():
    columns = PromptColumns([{"prompt": "text"}], True)
    task = Task(columns=columns, kind="text", answer_columns=["team"])
    recipe = Recipe(data=TABLE, columns=COLUMNS)
    return CorrectionsFile(Path("fixes.csv"), CorrectionsFormat.of(task, recipe), recipe)


@pytest.mark.parametrize("seed", range(6))
def test_any_text_comes_back_and_no_cell_is_a_formula(seed):
    rng, file, due = random.Random(seed), opened(), {}
    pieces = [*"=+-@'\",;\t\n |", "NA", "null", "007", "1e5", "é", "日本", "@SUM(A1)", "{}"]
    for _ in range(25):
        text, answer = ("".join(rng.choices(pieces, k=rng.randint(1, 5))).strip() for _ in "ab")
        if text and answer:
            file.decide(Example(text), answer, "change")
            due[content_key(Example(text))] = answer
    assert {key: each.answer for key, each in opened().corrections().items()} == due
    with Path("fixes.csv").open(newline="", encoding="utf-8-sig") as lines:
        assert not [it for row in csv.reader(lines) for it in row if it.startswith(("=", "@SUM"))]


def test_a_colleagues_edits_and_columns_outlast_the_next_decision():
    file = opened()
    file.decide(Example("snow"), "red", "keep")
    Path("fixes.csv").write_text("text;team;decision;who\nsnow;white;change;Ann\n")
    file.decide(Example("my sky"), "blue", "keep")
    assert pd.read_csv("fixes.csv").fillna("").to_numpy().tolist() == [
        ["snow", "white", "change", "Ann"],
        ["my sky", "blue", "keep", ""],
    ]
