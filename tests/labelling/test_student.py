"""A run on a teacher's answers: its scores, its reports, and what never leaves it."""

import os
from pathlib import Path

import pytest

import ftmagic
from ftmagic import Recipe
from tests.support import forks
from tests.support.encoders import LEARNS, make_encoder, tickets
from tests.support.mock_teacher import MockTeacher, error
from tests.support.reports import both_forms, finding
from tests.support.runs import failing
from tests.support.teaching import LABELS, colour_of, unlabelled

pytestmark = pytest.mark.usefixtures("in_process")

KEY = "0123456789abcdefghij"


@pytest.fixture
def mock():
    """It is wrong wherever a row has a 7."""
    with MockTeacher(lambda text: "red" if "7" in text else colour_of(text)) as mock:
        yield mock


@pytest.fixture
def student(mock):
    usual = {"model": "tfidf", "data": unlabelled(200), "labels": LABELS, "teacher": mock.keys}
    return lambda **keys: Recipe(**usual | keys)


def forms_of(report):
    return both_forms({"text/plain": repr(report), "text/html": report._repr_html_()})


def checked(rows, decision):
    return rows.assign(completion=rows.prompt.map(colour_of), decision=decision)


def test_a_plan_says_what_would_go_where_and_a_check_shows_a_few_rows(student, mock):
    plan = ftmagic.plan(student())
    for form in forms_of(plan):
        assert "sends 200 rows, about" in form
        assert mock.host in form
    assert (plan.ok, plan.to_dict()["teacher"]["to_ask"], mock.calls) == (True, 200, [])
    for form in forms_of(ftmagic.check(student())):
        assert all(text in form for text in mock.asked)
    assert len(mock.calls) == 5


def test_no_teacher_is_paid_for_answers_that_cannot_be_stored(student, mock):
    Path("file").touch()
    with pytest.raises(ftmagic.FtmagicError, match="`output`"):
        ftmagic.train(student(output="file/runs"))
    assert mock.calls == []


def test_the_score_is_agreement_until_there_is_a_random_sample(student, mock, capsys):
    first = ftmagic.train(student(), "router")
    assert first.scores.to_dict()["metric"] == "agreement"
    for shown in (first, first.scores, first.evaluate(), first.candidates):
        assert "accuracy" not in repr(shown).lower()
    assert "agreement with the teacher" in repr(first)
    assert first.evaluate(tickets(30, seed=9)).to_dict()["metric"] == "accuracy"
    capsys.readouterr()
    first.predict(["my sky"])
    assert "have a teacher's answers" in " ".join("".join(capsys.readouterr()).split())
    assert ftmagic.train(student(), "router").path == first.path

    sample = checked(unlabelled(200)[:60], "sample")
    second = ftmagic.train(student(corrections=sample), "router")
    scores, right = second.scores.to_dict(), sample.prompt.map(mock.answer) == sample.completion
    assert sorted(second.scores.rows.input) == sorted(sample.prompt)
    assert scores["metric"] == "accuracy"
    assert scores["teacher"]["accuracy"]["value"] == pytest.approx(right.mean())
    assert scores["tuned"]["accuracy"]["value"] > right.mean()
    assert "and 10 tokens" in " ".join(repr(second).split())
    assert len(mock.calls) == 200


@pytest.mark.parametrize("model", ["tfidf", "decoder"])
def test_the_teacher_sees_answered_rows_and_none_that_evaluates(student, mock, tiny_model, model):
    table = tickets(120).drop_duplicates("prompt")
    table.loc[40:, "completion"] = None
    keys = {"model": tiny_model, "max_steps": 2, "precision": "fp32"} if model == "decoder" else {}
    run = ftmagic.train(student(data=table, eval_data=0.5, keep="last", **keys))
    turns = [turn for call in mock.calls for turn in call.body["messages"][1:-1]]
    shown = {turn["content"] for turn in turns if turn["role"] == "user"}
    assert len(shown) == 16
    assert shown <= set(table.prompt[:40])
    assert not shown & set(run.scores.rows.input)
    assert run.scores.to_dict()["metric"] == "agreement"


def test_unanswered_rows_are_counted_and_neither_key_nor_row_leaves(student, mock):
    import mlflow

    odd = unlabelled(200).prompt[3]
    mock.refuses = lambda call: call.text == odd and error(400, f"{odd} with {KEY} is too long.")
    os.environ |= {"TEACHER_KEY": KEY, "MLFLOW_TRACKING_URI": Path("mlruns").absolute().as_uri()}
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    teacher = mock.keys | {"api_key_env": "TEACHER_KEY"}
    run = ftmagic.train(student(teacher=teacher, tracking="mlflow"))
    assert "1 row" in finding(run.report, "teacher-unanswered").message
    assert len(mlflow.MlflowClient().search_experiments()) > 0
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert any("mlruns" in path.parts and path.name == "report.json" for path in files)
    assert [path for path, content in files.items() if KEY.encode() in content] == []
    holders = {path.parts[:2] for path, content in files.items() if odd.encode() in content}
    assert holders == {("ftmagic-runs", "run")}


def test_the_card_says_which_labels_are_a_models(student, tmp_path):
    fixes = checked(unlabelled(200)[:7], "change")
    keys = LEARNS | {"model": make_encoder(tmp_path / "encoder"), "eval_data": "none"}
    run = ftmagic.train(student(corrections=fixes, precision="fp32", **keys))
    card = (run.export("merged").path / "README.md").read_text()
    assert "193 are model-labelled, by `big`; 7 come from corrections" in card
    assert "127.0.0.1" not in card


@pytest.mark.slow
def test_a_killed_student_resumes_without_its_teacher(student, mock, tiny_model, forked):
    forked.faults += [(forks.kill_at, "event", 2)]
    keys = {"model": tiny_model, "max_steps": 4, "precision": "fp32", "data": unlabelled(20)}
    run = failing(student(**keys))
    forked.faults.clear()
    assert run.resume().status == "finished"
    assert len(mock.calls) == 20
    assert run.report.to_dict()["teacher"]["answered"] == 20
