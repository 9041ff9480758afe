"""`predict` for a Spark DataFrame. A local session's workers stand in for a cluster's."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import constants

import ftmagic
from ftmagic.inference import on_spark
from tests.inference.test_predict import router, tickets  # noqa: F401
from tests.inference.test_served_as_scored import cells
from tests.support.tiny import things

pytestmark = [pytest.mark.slow, pytest.mark.full_stack, pytest.mark.usefixtures("in_process")]

ODD_NAMES = ["ticket.text", "the `key`"]


@pytest.fixture
def table():
    rows = tickets(30, 4).assign(key=pd.array([None, *range(2**60, 2**60 + 29)], "Int64"))
    rows.loc[[3, 4, 5], "text"] = ["", None, rows.text[6]]
    return rows[["text", "key"]].astype(object).where(rows.notna(), None)


@pytest.fixture
def frame(spark, table):
    rows = spark.createDataFrame(table.to_numpy().tolist(), "text string, key long")
    assert rows.rdd.getNumPartitions() == 2
    return rows.toDF(*ODD_NAMES)


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(on_spark, "is_one_machine", lambda session: False)


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def assert_as_on_pandas(predicted, table, expected):
    actual = pd.DataFrame(predicted.collect(), columns=predicted.columns, dtype=object)
    assert [*actual.columns] == [*ODD_NAMES, "prediction", "confidence", "reason"]
    assert actual[ODD_NAMES].to_numpy().tolist() == table.to_numpy().tolist()
    for name in ("prediction", "reason"):
        assert actual[name].fillna("").tolist() == expected[name].fillna("").tolist()
    confidences = actual.confidence.fillna(0).tolist()
    assert confidences == pytest.approx(expected.confidence.fillna(0).tolist(), abs=1e-4)


@pytest.mark.usefixtures("cluster")
def test_a_clusters_executors_give_the_predictions_of_pandas(router, table, frame, monkeypatch):
    expected = router.predict(table)
    monkeypatch.setattr(
        "ftmagic.api.predicting.held_model", lambda _: pytest.fail("the driver loaded it")
    )
    assert_as_on_pandas(router.predict(frame, columns={"prompt": ODD_NAMES[0]}), table, expected)


@pytest.mark.parametrize(
    "where",
    ["on one machine", "serverless", "cannot see", "have no GPU", "has room for", "cannot run"],
)
def test_the_driver_answers_where_the_executors_cannot(
    router, table, frame, monkeypatch, capsys, request, where
):
    def obstacle(task, session, driver_has_a_gpu, usual=on_spark.SparkJob.obstacle):
        huge = task.facts.model.model_copy(update={"parameters": 10**12})
        changes = {
            "cannot see": {"adapter": Path("/local_disk0/absent")},
            "has room for": {"facts": task.facts.model_copy(update={"model": huge})},
            "cannot run": {"environ": {"no=name": ""}},
        }
        return usual(replace(task, **changes.get(where, {})), session, where == "have no GPU")

    expected = router.predict(table)
    if where != "on one machine":
        request.getfixturevalue("cluster")
    if where == "serverless":
        monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "client.4.9")
    monkeypatch.setattr(on_spark.SparkJob, "obstacle", obstacle)
    monkeypatch.setattr(on_spark.SparkJob, "on_executors", lambda *_: pytest.fail("it was sent"))
    assert_as_on_pandas(router.predict(frame, columns={"prompt": ODD_NAMES[0]}), table, expected)
    assert where in said(capsys)


@pytest.mark.usefixtures("cluster")
def test_executors_get_the_hub_token(recipe, hub, tiny_model, spark, monkeypatch):
    """It is set after the session has started, so its workers do not inherit it."""
    monkeypatch.setenv("HF_TOKEN", "for-the-executors")
    model = hub.add("tests/gated-base", tiny_model, token="for-the-executors")
    run = ftmagic.train(recipe(model=model, data=things(40, 0), metrics="none"))
    shutil.rmtree(Path(constants.HF_HUB_CACHE, "models--tests--gated-base"))
    monkeypatch.setattr(
        "ftmagic.api.predicting.held_model", lambda _: pytest.fail("the driver loaded it")
    )
    (row,) = run.predict(spark.createDataFrame([("sky?",)], "prompt string")).collect()
    assert row.prediction


def test_a_row_that_the_driver_has_not_seen_says_so(router, spark, tmp_path):
    (path := tmp_path / "rows.txt").write_text("1 2 snow?\n")
    predicted = router.predict(spark.read.text(str(path)))
    path.write_text("3 4 snow?\n")
    ((_, prediction, _, reason),) = predicted.collect()
    assert (prediction, "table changed" in reason) == (None, True)


def test_an_empty_table_and_dotted_fields_keep_their_columns(router, frame):
    schema = {"properties": {"a.b": {"type": "boolean"}}, "required": ["a.b"], "type": "object"}
    predicted = router.predict(frame.limit(0), schema=schema, columns={"prompt": ODD_NAMES[0]})
    assert (predicted.columns[2:], predicted.count()) == (["prediction", "a.b", "reason"], 0)


def test_what_no_way_can_take_is_refused_before_any_action(router, spark, frame, monkeypatch):
    monkeypatch.setattr(on_spark, "MOST_ON_THE_DRIVER", 10)
    with pytest.raises(ftmagic.FtmagicError, match="up to 10 different prompts"):
        router.predict(frame, columns={"prompt": ODD_NAMES[0]})
    stream = spark.readStream.format("rate").load().selectExpr("string(value) AS text")
    assert router.predict(stream).isStreaming
    monkeypatch.setattr("ftmagic.api.predicting.is_one_machine", lambda session: False)
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "client.4.9")
    with pytest.raises(ftmagic.FtmagicError, match="foreachBatch"):
        router.predict(stream)


@pytest.mark.parametrize("who", ["the executors", "the driver", "a fallback"])
def test_a_threshold_holds_back_the_rows_that_it_does_in_pandas(router, spark, request, who):
    rows = pd.DataFrame({"text": [*tickets(5, 4).text, "Will it rain in Lisbon?", ""]})
    options = {"threshold": router.threshold(0.8)}
    if who != "the driver":
        request.getfixturevalue("cluster")
    if who == "a fallback":
        options["fallback"] = lambda prompts: ["red"] * len(prompts)
    frame = spark.createDataFrame(rows.to_numpy().tolist(), "text string")
    actual = pd.DataFrame(each.asDict() for each in router.predict(frame, **options).collect())
    expected = router.predict(rows, **options)
    assert expected.reason[5] == "The row is unlike the training rows."
    assert [*actual] == [*expected]
    assert cells(actual.drop(columns="confidence")) == cells(expected.drop(columns="confidence"))
