"""A threshold from its proof to files, the shell, a fallback, the review and a served model."""

import json
import random
from pathlib import Path

import mlflow
import pandas as pd
import pytest

import ftmagic
from ftmagic import FtmagicError
from ftmagic.export.mlflow_model import mlflow_server
from ftmagic.runs import calibration
from ftmagic.serving.classifier import Classifier
from ftmagic.serving.gate import UNFAMILIAR, UNSURE, Gate
from ftmagic.ui.cli import main
from tests.inference.test_served_as_scored import cells
from tests.labelling.test_review import options, press, saved
from tests.support.encoders import tickets
from tests.support.mock_teacher import MockTeacher
from tests.support.teaching import LABELS
from tests.support.tiny import COLOURS, things

pytestmark = pytest.mark.usefixtures("in_process")

KEYS = {"model": "tfidf", "columns": {"prompt": "text", "completion": "team"}}
VAGUE, STRANGE = "what is this old big new 5", "Will it rain in Lisbon tomorrow, or snow?"


def noisy(count, seed, answers=LABELS):
    """A quarter of the rows have lost the word that tells their answer."""
    table, rng = (
        tickets(count, seed, answers).set_axis(["text", "team"], axis=1),
        random.Random(seed),
    )
    is_vague = [rng.random() < 0.25 for _ in range(count)]
    return table.assign(
        text=table.text.mask(is_vague, table.text.replace([*COLOURS], "", regex=True))
    )


@pytest.fixture(scope="module")
def run(train_once):
    return train_once(**KEYS, data=noisy(900, 0), eval_data=300)


@pytest.fixture(scope="module")
def sure(run):
    return run.threshold(0.95)


@pytest.fixture
def table():
    return pd.DataFrame({"text": ["my old sky 7", VAGUE, STRANGE, " "]}, index=[*"dcba"])


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


def test_the_promise_holds_on_new_rows_and_is_shown(run, sure, capsys):
    result = run.predict(noisy(1500, 1), threshold=sure)
    answered = result.dropna(subset="prediction")
    assert result.best_guess.eq(result.team).mean() < 0.85
    assert answered.prediction.eq(answered.team).mean() >= 0.95
    assert len(answered) / len(result) == pytest.approx(sure.coverage, abs=0.06)
    assert sure.coverage > 0.65
    assert (
        answered.confidence.min() >= sure.value > result.confidence[result.reason == UNSURE].max()
    )
    assert "may have changed" not in said(capsys)
    assert [*sure.curve] == ["threshold", "coverage", "accuracy", "low"]
    own = sure.curve.set_index("threshold").loc[sure.value]
    assert (own.coverage, own.accuracy > own.low >= 0.95) == (sure.coverage, True)
    assert f"answers {sure.coverage:.0%} of rows, and at least 95% of those" in repr(sure)
    assert "<polyline" in sure._repr_html_()


def test_a_row_that_is_held_back_says_why(run, sure, table):
    result = run.predict(table, threshold=sure)
    assert [*result] == ["text", "prediction", "confidence", "best_guess", "reason"]
    assert cells(result[["prediction", "reason"]]) == [
        ["blue", None],
        [None, UNSURE],
        [None, UNFAMILIAR],
        [None, "The prompt is empty."],
    ]
    assert cells(result[["best_guess", "confidence"]]) == cells(
        run.predict(table)[["prediction", "confidence"]]
    )
    assert result.confidence["b"] > sure.value  # of a row about the weather


def test_the_closing_note_says_when_the_data_has_changed(run, sure, capsys):
    rows = noisy(600, 2)
    run.predict(pd.concat([rows.text, rows.text + f" {STRANGE}"]), threshold=sure)
    assert "Far fewer the model answers" in (note := said(capsys))
    assert "have moved" not in note
    for threshold in (sure, None):
        run.predict(rows[(rows.team == "red") | (rows.index % 4 == 0)], threshold=threshold)
        assert "shares have moved from those on the labelled rows: `red`" in (note := said(capsys))
        assert "Far fewer" not in note


def test_rows_that_were_learnt_from_or_repeat_prove_nothing(run):
    with pytest.raises(FtmagicError, match="100 rows with a prompt that trained the model"):
        run.threshold(0.9, data=run.suspects(100))
    few = tickets(40, 5).set_axis(["text", "team"], axis=1)
    with pytest.raises(
        FtmagicError, match=r"about 1[56]0 would prove it.*`accuracy=0.92`"
    ) as error:
        run.threshold(0.98, data=pd.concat([few] * 10))
    assert error.value.findings[0].id == "threshold-unproven"
    assert run.threshold(0.92, data=few).coverage > 0.95


def test_a_group_counts_once(train_once):
    def in_groups(rows):
        return rows.assign(customer=rows.index % 40)

    keys = {"data": in_groups(noisy(400, 0)), "eval_data": {"group": "customer"}}
    with pytest.raises(FtmagicError, match="cannot be proven on 40 rows"):
        train_once(**KEYS | keys).threshold(0.95, data=in_groups(noisy(900, 1)))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run, _: run.threshold(), "Give exactly one"),
        (lambda run, _: run.threshold(0.9, recall=0.9), "Give exactly one"),
        (lambda run, _: run.threshold(98), "between 0 and 1"),
        (lambda run, _: run.threshold(precision=0.9), "positive one of two labels"),
        (lambda run, _: run.predict(["a b"], threshold=0.9), "This run has .*`accuracy=0.95`"),
        (lambda run, _: run.predict(["a b"], threshold="recall=0.9"), "no threshold `recall=0.9`"),
        (lambda run, _: run.predict(["a b"], fallback=run), "Pass `threshold` too"),
        (lambda run, it: run.predict(["a b"], threshold=it, fallback=7), "takes a teacher"),
        (lambda run, _: run.review(pd.DataFrame({"text": ["a"]})), "no column `prediction`"),
    ],
)
def test_a_mistake_names_its_cure(run, sure, call, words):
    with pytest.raises(FtmagicError, match=words):
        call(run, sure)


@pytest.mark.parametrize(("metric", "always"), [("precision", 0), ("recall", 1)])
def test_two_labels_hold_back_only_the_one_that_can_break_the_promise(
    train_once, sure, metric, always
):
    def rows(*given):
        return noisy(*given, answers=[1, 1, 0, 0])

    run = train_once(**KEYS, data=rows(400, 0), positive=1)
    result = run.predict(rows(900, 2), threshold=run.threshold(data=rows(900, 1), **{metric: 0.95}))
    assert set(result.best_guess[result.reason == UNSURE]) == {1 - always}
    answered = result.dropna(subset="prediction")
    counted = answered[answered["prediction" if metric == "precision" else "team"] == 1]
    assert counted.prediction.eq(counted.team).mean() >= 0.95
    with pytest.raises(FtmagicError, match="proven for another model"):
        run.predict(["a b"], threshold=sure)


def test_tags_are_right_only_as_a_whole(train_once, table):
    def rows(*given):
        return noisy(*given, answers=[["a"], ["a", "b"], ["c"], ["b", "c"]])

    run = train_once(**KEYS, data=rows(900, 0), answers="tags", eval_data=300)
    sure = run.threshold(0.95)
    answered = run.predict(rows(900, 1), threshold=sure).dropna(subset="prediction")
    assert answered.prediction.map(sorted).eq(answered.team).mean() >= 0.95
    assert answered.overall_confidence.min() >= sure.value > 0
    result = run.predict(table, threshold=sure, fallback=lambda prompts: [["c"], []])
    assert result.prediction.tolist() == [["a"], ["c"], [], None]
    assert result.best_guess[:3].map(type).eq(list).all()


def test_a_promise_on_a_teachers_labels_is_one_of_agreement(train_once):
    rows = noisy(600, 0).drop_duplicates("text")
    answers = dict(zip(rows.text, rows.team, strict=True))
    keys = {"labels": LABELS, "teacher": lambda prompts: list(map(answers.get, prompts))}
    shown = repr(train_once(**KEYS, **keys, data=rows[["text"]], eval_data=200).threshold(0.9))
    assert "of those answers agree with the teacher" in shown
    assert "are right" not in shown


def test_a_fallback_answers_only_what_is_held_back_and_is_paid_once(run, sure, table, capsys):
    with MockTeacher(lambda text: "red" if text == VAGUE else "no such label") as mock:
        result = run.predict(table, threshold=sure, fallback=mock.keys)
        calls = len(mock.calls)
        again = pd.read_parquet(
            run.predict(table, threshold=sure, fallback=mock.keys, to="a.parquet")
        )
    assert {each.text for each in mock.calls} == {VAGUE, STRANGE}
    assert (len(mock.calls), cells(again)) == (calls, cells(result))
    assert [turn["role"] for turn in mock.calls[0].body["messages"]] == ["system", "user"]
    assert cells(result[["prediction", "answered_by"]]) == [
        ["blue", "run"],
        ["red", mock.keys["model"]],
        [None, None],
        [None, None],
    ]
    assert pd.isna(result.confidence["c"])
    assert result.reason["b"].endswith("because the answer is not one of the labels.")
    assert "answered 1 of 2 rows" in said(capsys)


def test_the_shell_and_the_magic_give_the_same_table(run, sure, table, train_once, shell, capsys):
    other = train_once(**KEYS, data=noisy(60, 3), eval_data="none")
    table.to_json("rows.jsonl", orient="records", lines=True)
    capsys.readouterr()
    assert main(["threshold", str(run.path), "--accuracy", "0.95", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == sure.to_dict()
    flags = ["--threshold", "accuracy=.950", "--fallback", str(other.path)]
    assert main(["predict", str(run.path), "rows.jsonl", "--to", "out.parquet", *flags]) == 0
    shell.push({"run": run, "other": other, "sure": sure, "table": table})
    ours = shell.run_line_magic(
        "finetune", "predict $run $table --threshold $sure --fallback $other"
    )
    assert cells(pd.read_parquet("out.parquet")) == cells(ours)
    assert ours.prediction[1:3].tolist() == other.predict(table).prediction[1:3].tolist()
    assert ours.answered_by["c"] == f"run/{other.path.name}"


def test_peoples_answers_to_held_back_rows_become_rows_of_the_next_run(run, sure):
    texts = ["my old sky 7", STRANGE, STRANGE, "Où est ma carte ?", "zzz qqq", "kkk", ""]
    predictions = run.predict(pd.DataFrame({"text": texts, "prediction": "old"}), threshold=sure)
    widget = run.review(predictions)
    assert "0 of 4 reviewed" in widget.card.value
    assert "The model guesses</small> <b>white" in widget.card.value
    assert len(options(widget)) == 3
    press(widget, "k/gre\nd")
    assert saved().to_numpy().tolist() == [
        [STRANGE, "white", "add"],
        [texts[3], "green", "add"],
        [texts[4], "", "drop"],
    ]
    predictions.to_csv("out.csv")
    assert "0 of 1 reviewed" in run.review(data="out.csv").card.value
    keys = {"data": noisy(200, 0), "eval_data": 0.9, "corrections": "run-corrections.csv"}
    following = ftmagic.train(ftmagic.Recipe(**KEYS | keys))
    assert following.predict(texts[3:4]).prediction[0] == "green"
    assert "They add 2 rows" in repr(following.report)
    assert not [it for it in following.report.findings if it.level == "warning" and "corr" in it.id]
    assert not {*following.scores.rows.input} & {*texts}
    assert ftmagic.train(ftmagic.Recipe(**KEYS | keys)).path == following.path


def test_a_run_without_closing_scores_is_calibrated_once_and_deleted_whole(monkeypatch):
    run = ftmagic.train(ftmagic.Recipe(**KEYS, data=noisy(400, 0), metrics="none", eval_data=150))
    first, asked, answer = run.predict([VAGUE]), [], Classifier.predict
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(
        Classifier, "predict", lambda it, rows: asked.extend(rows) or answer(it, rows)
    )
    assert cells(ftmagic.open_run(run.path).predict([VAGUE])) == cells(first)
    assert (len(asked), first.attrs["calibration"]["rows"]) == (1, 75)
    for _ in range(2):
        run.threshold(0.8)
    assert len([*run.path.glob("thresholds/*")]) == 1
    run.delete()
    assert not run.path.exists()


@pytest.mark.full_stack
def test_the_served_model_gives_the_table_of_predict(run, sure, table):
    export = run.export("mlflow", Path("served"), threshold=sure)
    assert "150 of 150 rows are answered or held back" in repr(export)
    rows = pd.concat([table, noisy(50, 4)[["text"]]])
    with mlflow_server(export.path) as server:
        reply = server.ask("/invocations", {"dataframe_records": rows.to_dict("records")})
    json.dumps(reply, allow_nan=False)  # which a client in another language would refuse
    served, ours = pd.DataFrame(reply["predictions"]), run.predict(rows, threshold=sure)
    assert [*served] == [*ours][1:]
    assert cells(served.round(9)) == cells(ours[[*served]].round(9))


def test_an_export_that_decides_otherwise_differs(run, sure, monkeypatch):
    lenient = sure._proof.gate.model_copy(update={"least_confidence": 0}).model_dump_json()
    monkeypatch.setattr(Gate, "model_dump_json", lambda _: lenient)
    export = run.export("mlflow", Path("served"), threshold=sure)
    assert (export.ok, export.same_answers) == (False, export.prompts)


def test_a_decoders_records_are_held_back_whole_also_in_mlflow(recipe):
    def rows(*given):
        own = pd.DataFrame(things(*given)).set_axis(["text", "team"], axis=1)
        return own.assign(size=own.team.eq("red").map({True: "L", False: "S"}))

    keys = {"columns": {"prompt": "text", "completion": ["team", "size"]}, "eval_data": 30}
    keys |= {"learning_rate": 4e-3, "max_steps": 100, "quantization": "none", "keep": "last"}
    run = ftmagic.train(recipe(data=rows(200, 0), trainer={"eval_steps": 100}, **keys))
    sure, table = run.threshold(0.8), pd.DataFrame({"text": ["1 2 sky?", STRANGE]}, index=[*"db"])
    result = run.predict(table, threshold=sure)
    assert json.loads(result.prediction["d"]) == {"team": "blue", "size": "S"}
    assert result.loc["b", ["prediction", "team", "size"]].isna().all()
    assert {*json.loads(result.best_guess["b"])} == {"team", "size"}
    export = run.export("mlflow", Path("served"), threshold=sure)
    served = mlflow.pyfunc.load_model(str(export)).predict(table)
    exact = [name for name in result if "confidence" not in name][1:]
    assert (export.ok, cells(served[exact])) == (True, cells(result[exact]))
    assert served.overall_confidence.tolist() == pytest.approx(
        result.overall_confidence.tolist(), abs=0.02
    )
    for call, words in [
        (lambda: run.export("merged", threshold=sure), "Only the format `mlflow`"),
        (lambda: run.predict(table, False, threshold=sure), "proven without `constrain=False`"),
    ]:
        with pytest.raises(FtmagicError, match=words):
            call()
