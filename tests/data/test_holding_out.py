"""Which rows are set aside: how many, and that nothing of them is on the other side."""

import random

import numpy as np
import pandas as pd
import pytest

import ftmagic
from ftmagic.data.holding_out import Rows, size_for, units_of
from ftmagic.data.near_duplicates import near_duplicates
from tests.support.reports import complaints, finding
from tests.support.tiny import things

pytestmark = pytest.mark.usefixtures("in_process")

NO_LINKS = np.zeros((2, 0), np.intp)


def held_out(prompts, answers, asked, seed, groups=None):
    rows = Rows(prompts, answers, units_of(prompts, NO_LINKS, groups))
    return rows.choose(size_for(asked, prompts, answers, 2000)[0], seed, prompts >= 0)


def test_no_prompt_and_no_group_is_on_both_sides():
    rng = random.Random(0)
    for _ in range(200):
        prompts = np.array([rng.randrange(300) for _ in range(rng.randint(1, 400))], np.uint64)
        answers = prompts % np.uint64(rng.choice([1, 3, 40, 1000]))
        groups = rng.choice([None, prompts % np.uint64(rng.choice([1, 2, 7, 90]))])
        about = prompts, answers, rng.choice(["auto", 0.01, 0.5, 0.99, 1, 50]), rng.randrange(99)
        held, together = held_out(*about, groups), prompts if groups is None else groups
        assert not set(together[held]) & set(together[~held])
        assert not held.all()
        assert (held == held_out(*about, groups)).all()


@pytest.mark.parametrize(
    ("rows", "counts", "affordable", "size"),
    [
        (99, [1], 2000, 0),
        (100, [1], 2000, 20),
        (400, [1], 2000, 60),
        (10_010, [1] * 2, 2000, 1001),
        (10_010, [1] * 77, 2000, 1540),
        (10_000, [19, 1], 2000, 2000),
        (10_010, [1] * 77, 200, 200),
    ],
)
def test_the_size_follows_the_rows_the_labels_and_the_cost(rows, counts, affordable, size):
    answers = np.resize(np.repeat(np.arange(len(counts)), counts), rows)
    assert size_for("auto", np.arange(rows), answers, affordable)[0] == size


@pytest.mark.parametrize("seed", range(5))
def test_each_label_has_its_proportion(seed):
    labels = np.repeat(np.arange(5), [250, 100, 30, 19, 1])
    counts = np.bincount(labels[held_out(np.arange(400), labels, 40, seed)], minlength=5)
    assert np.abs(counts - [25, 10, 3, 2, 0]).max() <= 1
    assert (counts.sum(), counts[-1]) == (40, 0)


def sentences(count):
    rng = random.Random(0)
    return [" ".join(f"w{rng.randrange(5000)}" for _ in range(12)) for _ in range(count)]


@pytest.mark.parametrize("template", ["{}", " ".join(f"rule{n}" for n in range(99)) + " {}"])
def test_near_duplicates_are_found_also_within_a_long_template(template):
    texts = sentences(300)
    texts += [f"{each.upper()}, please!" for each in texts[:100]] + ["", "?"]
    links = near_duplicates(map(template.format, texts))
    assert {*map(tuple, links.T.tolist())} == {(n, n + 300) for n in range(100)}


def sides(recipe, **keys):
    data = (report := ftmagic.plan(recipe(**keys))).to_dict()["data"]
    validation = {*data["validation_numbers"]}
    return report, validation, {*data["held_out_numbers"]} - validation


def test_near_duplicate_prompts_stay_on_one_side(recipe):
    texts = sentences(120)
    rows = [
        {"prompt": it + end, "completion": "ab"[len(it) % 2]} for end in ("", " ok") for it in texts
    ]
    for part in sides(recipe, data=rows)[1:]:
        assert len(part) == 24
        assert {(number + 120) % 240 for number in part} == part


def visits():
    table = pd.DataFrame(things(300, 0))
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(table.index * 7 % 100, "D")
    return table.assign(restaurant=[f"Inn {n % 30}" for n in table.index], day=days, age=days.day)


@pytest.mark.parametrize("source", ["frame", "csv", "xlsx", "parquet"])
def test_groups_and_dates_decide_the_sides(recipe, source):
    data = table = visits()
    if source != "frame":
        getattr(table, f"to_{source.replace('xlsx', 'excel')}")(data := f"a.{source}", index=False)
    _, validation, test = sides(recipe, data=data, eval_data={"group": "Restaurant", "size": 0.2})
    training = {*table.index} - validation - test
    groups = [{*table.restaurant[[*each]]} for each in (training, validation, test)]
    assert (sum(map(len, groups)), min(map(len, groups))) == (30, pytest.approx(3, abs=1))
    _, validation, test = sides(recipe, data=data, eval_data={"latest": "day", "size": 60})
    days = [table.day[[*each]] for each in ({*table.index} - validation - test, validation, test)]
    assert days[0].max() < days[1].min() <= days[1].max() < days[2].min()
    assert len(validation | test) == 60


def test_a_date_is_read_unless_its_day_and_month_could_be_swapped(recipe):
    days = ["2024/04/02", "31.03.2024", "1 Mar 2024", "2024-02", "2024-04-01T23:00:00-05:00"]
    table, latest = pd.DataFrame(things(5, 0)).assign(day=days), {"latest": "day", "size": 2}
    assert sides(recipe, data=table, eval_data=latest)[2] == {0, 4}
    report = ftmagic.plan(recipe(data=table.assign(day="03/04/2024"), eval_data=latest))
    assert "either way round" in " ".join(repr(report).split())


def test_a_column_that_looks_like_a_group_is_named(recipe):
    table = visits().assign(again=lambda it: it.completion.str.upper())
    assert "{group: restaurant}" in finding(sides(recipe, data=table)[0], "eval-groups-split").fix
    for keys in (
        {"data": table.drop(columns="restaurant")},
        {"eval_data": {"group": "restaurant"}},
    ):
        assert "eval-groups-split" not in complaints(sides(recipe, **{"data": table} | keys)[0])


@pytest.mark.parametrize(
    ("eval_data", "words"),
    [
        ("{group: restuarant}", "Did you mean `restaurant`"),
        ("{latest: restaurant}", "row 0: `restaurant` holds `Inn 0`, which is no date"),
        ("{group: a, latest: b}", "must name one column"),
        ("{group: a, size: 1.5}", "`eval_data.size` must be"),
        ("{group: a, szie: 5}", "Did you mean `size`"),
    ],
)
def test_a_column_that_cannot_decide_is_refused_with_the_cure(tiny_model, eval_data, words):
    text = f"model: {tiny_model}\ndata: $table\neval_data: {eval_data}"
    with pytest.raises(ftmagic.FtmagicError, match=words):
        ftmagic.train(ftmagic.Recipe.from_yaml(text, {"table": visits()}))
