"""The closing score, `evaluate`, `predict` and the MLflow model give the same answers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import ftmagic
from ftmagic.export.mlflow_model import mlflow_server
from tests.support.runs import model_of
from tests.support.tiny import COLOURS, things

pytestmark = pytest.mark.usefixtures("in_process")

LEARNS = {"learning_rate": 3e-3, "max_steps": 90, "quantization": "none"}
LEARNS |= {"trainer": {"eval_steps": 90}, "keep": "last"}
TWO_COLUMNS = {"prompt": ["subject", "body"], "completion": "team"}
ADDED = ["prediction", "confidence", "reason"]


def tickets(count, seed):
    """Only the second column tells the team."""
    rows = pd.DataFrame(things(count, seed)).set_axis(["body", "team"], axis=1)
    return rows.assign(subject="help")[["subject", "body", "team"]]


def cells(table):
    return table.astype(object).where(table.notna(), None).to_numpy().tolist()


def assert_alike(served, predicted):
    """The export's weights are rounded to 16 bits."""
    exact = [name for name in served if not name.startswith("confidence")]
    assert cells(served[exact]) == cells(predicted[exact])
    for name in served.columns.difference(exact):
        ours, theirs = (each[name].fillna(0).tolist() for each in (served, predicted))
        assert ours == pytest.approx(theirs, abs=0.02)


@pytest.fixture(scope="module")
def router(train_once):
    return train_once(data=tickets(180, 0), columns=TWO_COLUMNS, eval_data=30, **LEARNS)


@pytest.fixture(scope="module")
def exported(router, tmp_path_factory):
    return router.export("mlflow", tmp_path_factory.mktemp("exports") / "router")


def test_the_task_is_stored_and_needs_no_rows(router):
    task = router.task
    assert (task.kind, task.labels) == ("label", sorted({*tickets(180, 0).team}))
    assert (task.prompt_columns, task.answer_columns) == (["subject", "body"], ["team"])
    assert [*task.metrics] == ["accuracy", "macro_f1"]
    rows = (router.path / "data").rename("aside")
    try:
        result = ftmagic.open_run(router.path).predict(tickets(5, 1))
    finally:
        rows.rename(router.path / "data")
    assert result.prediction.tolist() == result.team.tolist()


def test_the_mlflow_model_reads_every_prompt_column(router, exported):
    table = tickets(60, 1)
    served = mlflow.pyfunc.load_model(str(exported)).predict(table[["body", "subject"]])
    assert (served.prediction == table.team).mean() > 0.9
    assert_alike(served, router.predict(table))
    closing = router.scores.to_dict()["tuned"]["accuracy"]["value"]
    assert (exported.ok, exported.score, exported.trained_score) == (True, closing, closing)


def test_the_mlflow_model_has_confidences_and_nulls_and_invents_no_label(router, exported):
    odd = ["zzz", "?" * 40, "12345", "漢字", "sky " * 300, None, " "]
    table = pd.DataFrame({"subject": None, "body": odd}, index=[*"gfedcba"])
    served = mlflow.pyfunc.load_model(str(exported)).predict(table)
    assert ([*served.columns], len(served)) == (ADDED, len(table))
    assert {*served.prediction[:4]} <= {*router.task.labels}
    assert served.confidence[:4].between(0, 1).all()
    assert served.prediction[4:].isna().all()
    assert served.reason[4:].tolist() == router.predict(table).reason[4:].tolist()


def test_a_weak_model_scores_what_it_predicts(recipe):
    rows, unseen = things(60, 0), things(40, 1)
    run = ftmagic.train(recipe(data=rows, eval_data=unseen, keep="last", max_steps=1))
    assert not {*run.generate([each["prompt"] for each in unseen])} & {*run.task.labels}
    predicted = run.predict(unseen)
    share = (predicted.prediction == predicted.completion).mean()
    for evaluation in (run.scores, run.evaluate(unseen)):
        assert evaluation.rows.tuned.tolist() == predicted.prediction.tolist()
        assert evaluation.scores.tuned.accuracy == share > 0
    assert run.compare(unseen).tuned.tolist() == predicted.prediction[:20].tolist()
    merged = run.export("merged")
    assert (merged.score, merged.trained_score) == (0, share)
    assert repr(merged).startswith("SCORES LESS")
    assert "may score lower" in (merged.path / "README.md").read_text()


def test_blank_labels_are_left_out_and_not_counted_as_wrong(router):
    table = tickets(20, 2).astype(object)
    table.loc[:4, "team"] = [None, "", " ", float("nan"), pd.NA]
    result = (evaluation := router.evaluate(table)).to_dict()
    assert result["rows"] == 15
    assert result["tuned"] == router.evaluate(table[5:]).to_dict()["tuned"]
    assert "5 rows without an answer" in repr(evaluation)
    assert router.compare(table).attrs["exact_match"]["tuned"] == evaluation.rows.right.mean()


@pytest.mark.slow
def test_labels_and_the_baseline_come_from_all_rows(recipe):
    words = {"blue": "sky", "green": "grass"}
    rows = [
        {"prompt": f"{w} {n}", "completion": c} for n in range(10_001) for c, w in words.items()
    ]
    rows[12_345]["completion"] = "once"
    unseen = [{"prompt": f"{w} x{n}", "completion": c} for n in range(6) for c, w in words.items()]
    run = ftmagic.train(recipe(data=rows, eval_data=unseen, keep="last", max_steps=1))
    assert run.task.labels == ["blue", "green", "once"]
    assert run.scores.scores.baseline.accuracy == 1


def test_a_continued_run_keeps_the_earlier_labels(router):
    new = {"moon": "grey", "plum": "purple"}
    rows = [["help", f"{n} {thing}?", team] for n in range(9) for thing, team in new.items()]
    data = pd.DataFrame(rows, columns=["subject", "body", "team"])
    keys = {"columns": TWO_COLUMNS, "max_steps": 1, "learning_rate": 1e-5, "precision": "fp32"}
    later = ftmagic.train(ftmagic.Recipe(model=router, data=data, **keys))
    assert later.task.labels == sorted([*router.task.labels, *new.values()])
    result = later.predict(tickets(20, 3))
    assert result.prediction.tolist() == result.team.tolist()


@pytest.mark.parametrize(
    ("kind", "dtype"), [(int, "Int64"), (float, "float64"), (bool, "boolean")], ids=str
)
def test_labels_keep_their_type_and_match_by_value(recipe, kind, dtype):
    table = pd.DataFrame(things(70, 0))
    table["completion"] = (table.completion < "green").astype(kind)
    run = ftmagic.train(recipe(data=table[:50], max_steps=1))
    assert [(type(each), each) for each in run.task.labels] == [(kind, 0), (kind, 1)]
    assert str(run.predict(table[50:]).prediction.dtype) == dtype
    for other in (int, float, bool):
        scores = run.evaluate(table[50:].astype({"completion": other})).scores
        assert scores.baseline.accuracy == 1


def test_a_label_is_the_likeliest_one_and_each_has_its_probability(recipe):
    """`card` is the likelier first word, and `cash` the likeliest label."""
    shares = {"cash": 8, "card lost": 6, "card new": 6}
    rows = [{"prompt": "sky?", "completion": c} for c, n in shares.items() for _ in range(n)]
    keys = {"batch_size": 20, "ignore": ["answers-conflict"], "eval_data": "none"}
    run = ftmagic.train(recipe(data=rows, **LEARNS | keys | {"trainer": {}}))
    assert run.generate("sky?").startswith("card")
    (row,) = run.predict(["sky?"], probabilities=True).to_dict("records")
    found = {label: row[f"probability_{label}"] for label in shares}
    assert found == pytest.approx({label: n / 20 for label, n in shares.items()}, abs=0.05)
    assert (row["prediction"], row["confidence"]) == ("cash", pytest.approx(found["cash"]))
    assert sum(found.values()) == pytest.approx(1)
    assert run.predict(["sky?"]).prediction[0] == "cash"
    with pytest.raises(ftmagic.FtmagicError, match="Only labels and tags have probabilities"):
        run.predict(["sky?"], constrain=False, probabilities=True)


def test_a_schema_in_another_order_gives_the_same_records(recipe):
    table = tickets(100, 0).assign(long=lambda rows: rows.team.str.len() > 4)
    columns = {"prompt": "body", "completion": ["team", "long"]}
    keys = LEARNS | {"eval_data": "none", "trainer": {}, "max_steps": 120}
    run = ftmagic.train(recipe(data=table[12:], columns=columns, **keys))
    fields = {"long": {"type": "boolean"}, "team": {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    result = run.predict(table[:12][["body"]], schema=schema)
    assert cells(result[["team", "long"]]) == cells(table[:12][["team", "long"]])
    assert result.prediction.tolist() == run.predict(table[:12]).prediction.tolist()


def test_a_first_prediction_asks_the_model_for_its_own_rows_alone(router):
    rows = []
    embeddings = model_of(router).model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: rows.append(len(ids[0]))):
        result = router.predict(tickets(1, 4), max_new_tokens=None)
    assert (max(rows), result.attrs["calibration"]["rows"]) == (1, 30)


def random_table(rng, kind):
    """A table of `kind`, with columns of random types and with gaps, and its `columns`."""
    table = pd.DataFrame(things(130, rng.randrange(99))).set_axis(["text", "answer"], axis=1)
    order = table.answer.map(sorted({*COLOURS.values(), *table.answer}).index)
    extras = {
        "count": pd.array([rng.choice([None, 1, 20]) for _ in order], rng.choice(["Int64", "f8"])),
        "flag": [rng.random() < 0.5 for _ in order],
        "note": [rng.choice([None, "", "new", "a\nb"]) for _ in order],
    }
    table, answers = table.assign(**extras), "answer"
    if kind == "label":
        table["answer"] = rng.choice([table.answer, order, order / 2, order > 2])
    elif kind == "json":
        table["rank"], answers = order.where(order != 1).astype("Int64"), ["answer", "rank"]
    else:
        table["answer"] += " as can be"
    prompt = [*rng.sample(sorted(extras), rng.randint(0, 2)), "text"]
    return table, {"prompt": prompt if len(prompt) > 1 else "text", "completion": answers}


def random_run(recipe, seed):
    """A run, its evaluation rows, and those with two more that have no prompt."""
    kind = ("label", "json", "label", "text")[seed % 4]
    table, columns = random_table(random.Random(seed), kind)
    keys = {"columns": columns, "answers": kind, "max_steps": 50, "trainer": {"eval_steps": 50}}
    run = ftmagic.train(recipe(data=table[:110], eval_data=table[110:], **LEARNS | keys))
    unseen = table[110:][run.task.prompt_columns].reset_index(drop=True)
    return run, table[110:], unseen.reindex(range(22))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 8))]
)
def test_every_way_of_asking_gives_the_same_answers(recipe, seed):
    run, labelled, table = random_run(recipe, seed)
    predicted = run.predict(table)
    assert predicted.prediction.isna().tolist() == [False] * 20 + [True] * 2
    closing, again = run.scores.rows, run.evaluate(labelled).rows
    assert closing.equals(again)
    typed = dict(zip(run.task.label_counts, run.task.labels, strict=True))
    assert [typed.get(each, each) for each in closing.tuned] == predicted.prediction[:20].tolist()
    export = run.export("mlflow", Path("served"))
    assert (export.ok, export.rows) == (True, 20)
    served = mlflow.pyfunc.load_model("served").predict(table)
    assert [*table.columns, *served.columns] == [*predicted.columns]
    assert served.dtypes.equals(predicted.dtypes[served.columns])
    assert_alike(served, predicted)


@pytest.mark.slow
@pytest.mark.full_stack
@pytest.mark.parametrize("seed", range(3))
def test_spark_gives_those_answers_too_by_predict_and_by_mlflows_udf(recipe, spark, seed):
    run, _, table = random_run(recipe, seed)
    predicted, export = run.predict(table), run.export("mlflow", Path("served"))
    table.convert_dtypes().to_parquet("rows.parquet")
    frame = spark.read.parquet(str(Path("rows.parquet").absolute())).coalesce(1)
    udf = mlflow.pyfunc.spark_udf(spark, str(export))
    by_udf = frame.select(udf(*table.columns).alias("added")).select("added.*")
    for result in (run.predict(frame).drop(*table.columns), by_udf):
        assert_alike(pd.DataFrame(result.collect(), columns=result.columns), predicted)


@pytest.mark.slow
@pytest.mark.full_stack
def test_mlflow_models_serve_gives_predicts_answers(router, exported):
    table = tickets(6, 5)[["subject", "body"]].reindex(range(7))
    with mlflow_server(exported.path) as server:
        records = json.loads(table.to_json(orient="records"))
        reply = server.ask("/invocations", {"dataframe_records": records})
    assert_alike(pd.DataFrame(reply["predictions"]), router.predict(table))


def test_the_exported_model_answers_requests_that_come_at_once(router, exported):
    model = mlflow.pyfunc.load_model(str(exported.path))
    tables = [tickets(3 + n, n)[["subject", "body"]] for n in range(16)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(model.predict, tables))
    assert [*map(cells, together)] == [cells(model.predict(each)) for each in tables]
