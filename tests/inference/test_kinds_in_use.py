"""Tags, numbers and a rare label from a table to a served model, and one run against another."""

import json
import random
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import ftmagic
from ftmagic.runs.worker.scorer import DecoderScorer
from ftmagic.ui.cli import main
from tests.support.reports import finding
from tests.support.runs import state_of
from tests.support.tiny import COLOURS, OF_METHOD, things

pytestmark = pytest.mark.usefixtures("in_process")

LEARNS = {"learning_rate": 4e-3, "max_steps": 120, "quantization": "none", "eval_data": 60}
LEARNS |= {"trainer": {"eval_steps": 60}}
THINGS = [*COLOURS]


def table_of(answers, count, seed):
    """Each thing has its answer."""
    table = pd.DataFrame(things(count, seed))
    by_colour = dict(zip(COLOURS.values(), answers, strict=True))
    return table.assign(completion=table.completion.map(by_colour.get))


@pytest.mark.parametrize("write", [list, "|".join], ids=["lists", "delimited"])
def test_tags(recipe, write):
    answers = [["card"], ["card lost", "cash"], ["cash", "card", "pin"], ["pin"]]
    run = ftmagic.train(
        recipe(data=table_of(map(write, answers), 200, 0), answers="tags", **LEARNS)
    )
    assert (run.task.kind, run.task.labels) == ("tags", ["card", "card lost", "cash", "pin"])
    assert run.scores.to_dict()["summary"].startswith("Tuning helped: `micro_f1` is 100.0%")
    assert run.scores.by_label.f1.to_dict() == dict.fromkeys(run.task.labels, 1)
    base = pd.Series(run.scores.rows.base).str.findall(r"\w[\w ]*")
    assert all(len({*each}) == len(each) <= 3 and {*each} <= {*run.task.labels} for each in base)

    table = table_of(answers, 8, 1).reindex(range(9))
    result = run.predict(table, probabilities=True)
    assert result.prediction.tolist() == [*table.completion[:8], None]
    for _, row in result[:8].iterrows():
        assert row.confidence == [row[f"probability_{tag}"] for tag in row.prediction]
        assert {it for it in run.task.labels if row[f"probability_{it}"] > 0.5} == {*row.prediction}
    written = pd.read_csv(run.predict(table[["prompt"]][:8], to="tags.csv"))
    assert written.prediction.map(json.loads).tolist() == table.completion[:8].tolist()
    if write is list:
        export = run.export("mlflow", Path("served"))
        assert export.ok
        served = mlflow.pyfunc.load_model(str(export)).predict(table[["prompt"]])
        assert served.prediction.tolist() == result.prediction.tolist()


def test_numbers_on_a_scale(recipe):
    answers = [0.5, 4.364, 4.8, 12.0]
    run = ftmagic.train(recipe(data=table_of(answers, 200, 0), **LEARNS))
    scores = run.scores.scores
    assert (run.task.kind, [*scores.index]) == ("number", ["mae", "rmse", "pearson"])
    assert scores.tuned.mae < 0.5 < 2 < scores.constant.mae
    assert "Tuning helped" in repr(run.scores)
    errors = run.history.set_index("step").eval_mae
    assert errors[state_of(run).kept_step] == errors.min() < errors.max()
    result = run.predict(table := table_of(answers, 8, 1))
    assert result.prediction.dtype == float
    assert result.prediction.tolist() == pytest.approx(table.completion.tolist(), abs=0.9)
    assert not {*result.prediction} & {*answers}  # since each is a mean
    export = run.export("mlflow", Path("served"))
    assert export.ok
    served = mlflow.pyfunc.load_model(str(export)).predict(table[["prompt"]])
    assert served.prediction.tolist() == pytest.approx(result.prediction.tolist(), abs=0.05)


def test_numbers_of_any_value_are_floats_even_from_an_untrained_model(recipe):
    rows = [row | {"completion": 17 * number} for number, row in enumerate(things(60, 0))]
    run = ftmagic.train(recipe(data=rows, eval_data=12, max_steps=1))
    result = run.predict(rows[:12])
    assert (result.prediction.dtype, result.prediction.notna().all()) == (float, True)
    assert "Tuning helped" not in repr(run.scores)


def test_a_card_does_not_quote_the_constant_answer(recipe):
    rows = [row | {"completion": f"secret {n} of ours"} for n, row in enumerate(things(30, 0))]
    run = ftmagic.train(recipe(data=rows, eval_data=4, max_steps=1))
    assert "Constant" in repr(run)
    assert "secret" not in (run.export("adapter").path / "README.md").read_text()


def test_the_plan_says_how_a_rating_was_taken_and_refuses_a_metric_of_another_kind(recipe):
    ratings = table_of([1, 2, 4, 5], 60, 0)
    setting = ftmagic.plan(recipe(data=ratings)).settings["answers"]
    assert (setting.planned, "If they are ratings, `answers: number`" in setting.reason) == (
        "label",
        True,
    )
    assert (
        ftmagic.plan(recipe(data=ratings, answers="number")).settings["answers"].planned == "number"
    )
    report = ftmagic.plan(recipe(data=ratings, eval_data=10, metrics=["right_tool"]))
    assert "`right_tool` scores tool calls" in finding(report, "metric-unfit").message


def test_a_rare_label_is_repeated_and_pairs_get_a_baseline_of_their_own(recipe):
    rng = random.Random(0)
    names = [f"kit {rng.randrange(10**5)}x" for _ in range(600)]
    rows = [
        (it, names[n + 300 * bool(n % 10)], "no" if n % 10 else "yes ")
        for n, it in enumerate(names[:300])
    ]
    columns = {"prompt": ["a", "b"], "completion": "same"}
    table = pd.DataFrame(rows, columns=["a", "b", "same"])
    run = ftmagic.train(recipe(data=table, columns=columns, max_steps=1))
    assert "each other row 4.5 times" in finding(run.report, "labels-imbalanced").message
    assert run.report.to_dict()["data"]["rows"] == 216 + 108
    assert (run.scores.to_dict()["metric"], run.scores.scores.baseline.f1) == ("f1", 1)
    assert "string similarity" in repr(run.scores)
    assert (
        len(
            Path(run.export("script").path)
            .parent.glob("**/train.jsonl")
            .__next__()
            .read_text()
            .splitlines()
        )
        == 324
    )


@pytest.fixture(scope="module")
def good(train_once):
    return train_once(data=things(200, 0), **LEARNS)


class TestAgainst:
    def test_another_run_on_rows_that_neither_has_seen(self, good, recipe, capsys):
        own, unseen = things(40, 5), things(60, 6)
        poor = ftmagic.train(recipe(data=own, max_steps=1))
        state = state_of(good).facts.data
        spent = [
            row
            for n, row in enumerate(things(200, 0))
            if n not in {*state.held_out_numbers} - {*state.validation_numbers}
        ]
        evaluation = good.evaluate([*own, *spent, *unseen], against=poor)
        result, rows = evaluation.to_dict(), evaluation.rows
        assert rows.input.tolist() == [it["prompt"] for it in unseen if it not in own + spent]
        assert rows.against.tolist() == poor.predict(rows.input.tolist()).prediction.tolist()
        gap = result["against"]
        assert 0 < gap["low"] < gap["difference"] == pytest.approx(rows.gain.mean())
        assert result["summary"].startswith("This run is better than `run/")
        reverse = poor.evaluate(unseen, against=good)
        assert all(
            each in repr(reverse) for each in ("WORSE", "labels got worse", "rows got worse")
        )
        assert good.evaluate(against=good).to_dict()["against"]["difference"] == 0
        with pytest.raises(ftmagic.FtmagicError, match="neither has seen"):
            good.evaluate(own, against=poor)
        capsys.readouterr()
        assert main(["evaluate", str(good.path), "--against", str(poor.path), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["against"]["difference"] > 0

    def test_a_column_of_a_table_with_other_headings(self, good):
        table = pd.DataFrame(things(40, 7)).set_axis(["text", "truth"], axis=1)
        table["old"] = table.truth.mask(table.index < 4).mask(table.index >= 30, "pink")
        table.to_parquet("march.parquet")
        columns = {"prompt": "text", "completion": "truth"}
        evaluation = good.evaluate("march.parquet", columns=columns, against="old")
        assert evaluation.scores.against.accuracy == 26 / 40
        assert "4 rows by the other" in repr(evaluation)
        assert good.evaluate(table, columns=columns).rows.tuned.equals(evaluation.rows.tuned)
        for arguments, words in (
            ({"data": table, "columns": columns, "against": "odl"}, "Did you mean `old`"),
            ({"against": "old"}, "there is no table"),
            ({"against": 3}, "Give a run"),
            ({"metrics": "right_tool"}, "scores tool calls"),
        ):
            with pytest.raises(ftmagic.FtmagicError, match=words):
                good.evaluate(**arguments)


def test_the_closing_rows_are_none_of_those_that_chose(good):
    data, rows = state_of(good).facts.data, things(200, 0)
    chose = {rows[number]["prompt"] for number in data.validation_numbers}
    assert (len(chose), len(good.scores.rows)) == (30, 30)
    assert not chose & {*good.scores.rows.input}
    assert "Optimistic" not in repr(good) + repr(good.scores)


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_preference_is_scored_on_rows_that_chose_nothing_too(recipe, method):
    run = ftmagic.train(recipe(**OF_METHOD[method], eval_data=5, keep="best", max_steps=4))
    state = state_of(run)
    (kept,) = (each for each in state.held_out if each.step == state.kept_step)
    result = run.scores.to_dict()
    assert 0 < result["rows"] == state.facts.data.test_rows < state.facts.data.eval_rows
    assert result["tuned"]["preference_accuracy"]["value"] == pytest.approx(
        kept.test.metrics["accuracy"]
    )


@pytest.mark.parametrize("again", ["cell", "scores"])
def test_scores_that_were_cut_off_are_taken_later(recipe, monkeypatch, again):
    def brevity(completions):
        return [-len(each) for each in completions]

    asked = recipe(data=things(60, 0), eval_data=24, max_steps=2, metrics=["accuracy", brevity])
    whole = ftmagic.train(asked, "whole").scores
    monkeypatch.setattr(DecoderScorer, "_of_the_answers", lambda _: None)
    assert "not taken yet" in repr(run := ftmagic.train(asked))
    if again == "cell":
        assert "brevity" in repr(ftmagic.train(asked))
    assert run.scores.rows.equals(whole.rows)
    assert "not taken yet" not in repr(ftmagic.open_run(run.path))


@pytest.mark.slow
@pytest.mark.full_stack
def test_tags_on_spark_by_predict_and_by_mlflows_udf(recipe, spark):
    run = ftmagic.train(recipe(data=table_of([[1], [2, 3], [3, 1], []], 200, 0), **LEARNS))
    frame = spark.createDataFrame([("1 2 sky?",), ("3 4 snow?",), (None,)], "prompt string")
    due = run.predict(frame.toPandas()).prediction.tolist()
    udf = mlflow.pyfunc.spark_udf(spark, str(run.export("mlflow", Path("served"))))
    by_udf = frame.coalesce(1).select(udf("prompt").alias("added")).select("added.*")
    for result in (run.predict(frame), by_udf):
        assert [row.prediction for row in result.collect()] == due
