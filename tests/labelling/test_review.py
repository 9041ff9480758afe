"""`suspects` and `review`, by keys and clicks, without a browser."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest

import ftmagic
from ftmagic import FtmagicError, Recipe
from ftmagic.api.views.review import keys_between
from tests.support.encoders import make_encoder, tickets
from tests.support.teaching import LABELS, colour_of

WRONG = range(0, 300, 25)
COLUMNS = {"prompt": "text", "completion": "team"}


def with_mistakes(answers=LABELS):
    table = tickets(300, answers=answers).set_axis(["text", "team"], axis=1)
    table["team"] = [
        answers[(answers.index(it) + 2) % 4] if n in WRONG else it
        for n, it in enumerate(table.team)
    ]
    return table


@pytest.fixture(scope="module")
def trained(train_once):
    return lambda table, **keys: train_once(
        **{"model": "tfidf", "data": table, "columns": COLUMNS, "eval_data": "none"} | keys
    )


@pytest.fixture(scope="module")
def run(trained):
    return trained(with_mistakes())


def press(widget, keys):
    for key in keys:
        widget.keys.value = widget.keys.value[:-1] if key == "\b" else widget.keys.value + key


def saved(path="run-corrections.csv"):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def options(widget):
    return [it.description for it in widget.options if it.layout.display != "none"]


@pytest.mark.parametrize(
    "answers", [LABELS, [["a"], ["a", "b"], ["c"], ["b", "c"]], [0.5, 1.25, 4.5, 6.75]]
)
def test_the_wrong_rows_come_first_with_the_right_answer_beside_them(trained, answers):
    table = with_mistakes(answers)
    kind = {str: "label", list: "tags", float: "number"}[type(answers[0])]
    found = trained(table, answers=kind).suspects(len(WRONG))
    assert [*found.columns] == ["text", "team", "suggestion", "doubt"]
    assert sorted(found.text) == sorted(table.text[WRONG])
    assert found.doubt.is_monotonic_decreasing
    due = [answers[LABELS.index(colour_of(text))] for text in found.text]
    suggested = [sorted(each) if kind == "tags" else each for each in found.suggestion]
    assert suggested == (pytest.approx(due, abs=1) if kind == "number" else due)


def test_rows_of_the_closing_score_are_no_suspects(trained):
    run = trained(with_mistakes(), eval_data=100)
    found = run.suspects(None)
    assert len(found) + len(run.scores.rows) == with_mistakes().text.nunique()
    assert not set(found.text) & set(run.scores.rows.input)


def test_each_key_saves_at_once_and_undo_takes_it_back(run):
    rows, widget = run.suspects(6), run.review()
    assert rows.text[0:1].item() in widget.card.value
    assert options(widget)[0].startswith(f"1  ·  {rows.suggestion.iloc[0]}")
    press(widget, "1kds/whi\n")
    assert saved().to_numpy().tolist() == [
        [rows.text.iloc[0], rows.suggestion.iloc[0], "change"],
        [rows.text.iloc[1], rows.team.iloc[1], "keep"],
        [rows.text.iloc[2], rows.team.iloc[2], "drop"],
        [rows.text.iloc[4], "white", "keep" if rows.team.iloc[4] == "white" else "change"],
    ]
    press(widget, "uu")
    assert "3 of 300 reviewed, and 1 turned out wrong" in widget.card.value
    assert rows.text.iloc[3] in widget.card.value
    widget.actions["u"].click()
    widget.options[0].click()
    assert saved().decision.tolist() == ["change", "keep", "change"]
    again = run.review()
    assert "3 of 300 reviewed, and 2 turned out wrong" in again.card.value
    assert rows.text.iloc[3] in again.card.value


def test_the_random_sample_shows_no_answer(run):
    widget = run.review("sample.csv")
    press(widget, "rk")
    assert "no answer yet" in widget.footer.value
    assert options(widget) == [f"{n}  ·  {it}" for n, it in enumerate(sorted(LABELS), 1)]
    assert not any(f">{label}<" in widget.card.value for label in LABELS)
    press(widget, "1" * 20)
    assert set(saved("sample.csv").decision) == {"sample"}
    assert len(set(saved("sample.csv").text) & set(with_mistakes().text[WRONG])) < 5


def test_a_decision_that_cannot_be_saved_stays_on_its_row(run):
    widget = run.review("fixes.csv")
    before = widget.card.value
    Path("fixes.csv").write_text("text,team,decision\nsnow,red,maybe\n")
    press(widget, "k")
    assert ("Not saved" in widget.footer.value, widget.card.value) == (True, before)
    assert "maybe" in Path("fixes.csv").read_text()


def test_a_review_never_writes_to_a_table_of_the_users(trained):
    with_mistakes().assign(decision="yes").to_csv(own := Path("rows.csv").absolute(), index=False)
    with_mistakes().to_csv("other.csv", index=False)
    run = trained(own)
    for name in ("rows.csv", "other.csv"):
        with pytest.raises(FtmagicError, match="never changes one"):
            run.review(name)
    with pytest.raises(FtmagicError, match="no CSV file"):
        run.review("fixes.xlsx")


def test_a_rows_text_stays_text(trained):
    table = with_mistakes()
    table["text"] = "=<img src=x onerror=alert(1)> " + table.text
    widget = trained(table).review()
    assert "=&lt;img" in widget.card.value
    press(widget, "k")
    assert saved().text[0].startswith("'=<img")


def test_tags_and_numbers_are_edited(trained):
    widget = trained(with_mistakes([["a"], ["b"], ["c"], ["dog"]])).review("tags.csv")
    press(widget, "1/do\nk")
    assert saved("tags.csv").team[0] in ('["dog"]', "[]")
    run = trained(with_mistakes([0.5, 1.25, 4.5, 6.75]), answers="number")
    press(widget := run.review("numbers.csv"), "/x\n")
    assert "not a number" in widget.footer.value
    press(widget, "\b-2.5\n")
    assert saved("numbers.csv").team.tolist() == ["-2.5"]


def test_fields_are_edited_and_train_again(trained, tmp_path, in_process):
    table = tickets(60).set_axis(["text", "colour"], axis=1)
    table["thing"] = table.text.str.extract("(sky|grass|blood|snow)")
    table.loc[7, "thing"] = "teapot"
    keys = {"model": str(make_encoder(tmp_path / "encoder")), "max_steps": 2, "precision": "fp32"}
    keys |= {"columns": {"prompt": "text", "completion": ["colour", "thing"]}}
    run = trained(table, **keys)
    first = run.suspects(1).iloc[0]
    assert (first.text, first.thing, json.loads(first.suggestion)["thing"]) == (
        table.text[7],
        "teapot",
        None,
    )
    press(run.review("fields.csv"), "2mended\nk")
    assert saved("fields.csv").to_numpy().tolist() == [[*table.iloc[7, :2], "mended", "change"]]
    report = ftmagic.plan(Recipe(data=table, corrections="fields.csv", **keys))
    assert "They change 1 row" in repr(report)


@pytest.mark.parametrize("seed", range(3))
def test_after_any_keys_undo_leads_back_to_an_empty_file(run, seed):
    rng, widget = random.Random(seed), run.review()
    press(widget, "x" * 200 + "".join(rng.choices("kkdsur/123bl\n\b", k=200)))
    assert len(saved()) > 0
    for _ in range(200):
        widget.actions["u"].click()
    assert len(saved()) == 0


@pytest.mark.parametrize(
    ("old", "new", "keys"),
    [("kk", "kkk1", "k1"), ("k/ab", "k/a", "\b"), ("kd", "k1d", "1"), ("kd", "s", "\b\bs")],
)
def test_a_change_of_the_text_area_is_read_as_keys(old, new, keys):
    assert keys_between(old, new) == keys
