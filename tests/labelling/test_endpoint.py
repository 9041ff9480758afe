"""A teacher behind an endpoint: what is sent, what is survived, and what is paid for."""

import json
import multiprocessing
import os
import random
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import pytest

from ftmagic import FtmagicError
from ftmagic.labelling import endpoint
from tests.support.kernels import wait_until
from tests.support.mock_teacher import FAULTS, MockTeacher, Response, at_random, completion, error
from tests.support.teaching import LABELS, answered, colour_of, unlabelled

KEY = "sk-0123456789abcdefghij"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_BACKOFF_SECONDS", 0.002)
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "DATABRICKS_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def mock():
    with MockTeacher(colour_of) as mock:
        yield mock


def taught(mock, count=40, goal="train", teacher=None, **keys):
    usual = {"data": unlabelled(count), "labels": LABELS, "teacher": mock.keys | (teacher or {})}
    return answered(goal, **usual | keys)


def truth(count=40):
    return {text: colour_of(text) for text in unlabelled(count).prompt}


def test_each_row_is_asked_alone_with_the_system_prompt_and_the_labels(mock):
    mock.latency = 0.02
    labels = dict.fromkeys(LABELS) | {"red": "Like blood"}
    result = taught(mock, labels=labels, system="Name the colour.")
    assert result.answers == truth()
    assert sorted(mock.asked) == sorted(truth())
    assert mock.most_at_once > 4
    call = mock.calls[0]
    system, _ = call.body["messages"]
    assert system["content"].startswith("Name the colour.")
    assert "- red: Like blood" in system["content"]
    schema = call.body["response_format"]["json_schema"]["schema"]
    assert sorted(schema["properties"]["answer"]["enum"]) == sorted(LABELS)
    assert (call.path, call.body["model"]) == ("/v1/chat/completions", "big")
    assert (result.teaching.calls, result.teaching.tokens) == (40, 400)


def test_calls_side_by_side_share_their_time(mock):
    mock.latency = 0.2
    seconds = taught(mock).teaching.seconds
    assert mock.latency < seconds < len(mock.calls) * mock.latency


def test_an_answer_is_paid_for_once(mock):
    taught(mock, 30)
    shuffled = unlabelled(40).sample(frac=1, random_state=0)
    result = taught(mock, data=shuffled, seed=5, epochs=2, teacher={"max_calls": 99})
    assert result.answers == truth()
    assert sorted(mock.asked) == sorted(truth())
    assert len(list(Path("runs/.teachers").rglob("*.jsonl"))) == 1


@pytest.mark.parametrize(
    "keys", [{"system": "Other."}, {"labels": [*LABELS, "pink"]}, {"teacher": {"model": "bigger"}}]
)
def test_another_question_or_teacher_is_asked_anew(mock, keys):
    taught(mock, 5)
    taught(mock, 5, **keys)
    assert len(mock.calls) == 10


def test_a_plan_sends_nothing_and_a_check_a_few_rows_that_count_later(mock):
    plan = taught(mock, goal="plan").teaching
    assert (plan.to_ask, mock.calls, Path("runs").exists()) == (40, [], False)
    check = taught(mock, goal="check").teaching
    assert dict(check.tried) == {text: colour_of(text) for text in mock.asked}
    assert (len(mock.calls), check.to_ask) == (5, 35)
    taught(mock)
    sent = sum(len(turn["content"]) for call in mock.calls for turn in call.body["messages"])
    assert (len(mock.calls), plan.tokens_to_send) == (40, pytest.approx(sent / 4, rel=0.05))


def test_max_calls_counts_failures_and_earlier_runs(mock):
    mock.answer = at_random(colour_of, 0.3)
    first = taught(mock, teacher={"max_calls": 25})
    assert len(mock.calls) == 25
    assert first.teaching.over_the_limit > 0
    mock.answer = colour_of
    taught(mock, teacher={"max_calls": 25})
    assert len(mock.calls) == 25
    assert taught(mock, teacher={"max_calls": 200}).answers.keys() > first.answers.keys()


def test_more_rows_than_auto_allows_are_refused_before_any_call(mock, monkeypatch):
    monkeypatch.setattr("ftmagic.recipe.labelling.AUTO_CALLS", 39)
    with pytest.raises(FtmagicError, match=r"40 rows need an answer, and `max_calls: auto` is 39"):
        taught(mock)
    assert mock.calls == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_survived(mock, fault):
    odd, times = unlabelled(6).prompt[3], iter([FAULTS[fault]])
    mock.answer = lambda text: (text == odd and next(times, None)) or colour_of(text)
    assert taught(mock, 6).answers == truth(6)
    assert Counter(mock.asked).most_common(2)[0] == (odd, 2)


@pytest.mark.parametrize(
    ("response", "reason", "calls", "is_asked_later"),
    [
        (completion("purple"), "not one of the labels", 3, False),
        (FAULTS["empty"], "empty", 3, False),
        (FAULTS["cut"], "cut", 3, False),
        (FAULTS["refused"], "refused", 3, False),
        (FAULTS["down"], "status 503", 6, True),
        (error(400, "This row is too long."), "status 400", 1, True),
    ],
)
def test_a_row_that_keeps_failing_is_left_out_and_named(
    mock, response, reason, calls, is_asked_later
):
    odd = unlabelled(6).prompt[3]
    mock.answer = lambda text: response if text == odd else colour_of(text)
    result = taught(mock, 6)
    ((why, places),) = result.teaching.unanswered.items()
    assert (reason in why, places) == (True, [result.rows[3]["at"]])
    assert (len(result.answers), mock.asked.count(odd)) == (5, calls)
    mock.answer = colour_of
    assert (odd in taught(mock, 6).answers) == is_asked_later


def test_a_call_that_hangs_is_given_up_and_repeated(mock, monkeypatch):
    monkeypatch.setattr(endpoint, "_SHORTEST_TIMEOUT", 0.2)
    mock.answer = lambda text: (
        Response(200, completion("red").body, delay=60) if len(mock.calls) == 3 else colour_of(text)
    )
    assert taught(mock, 6).answers == truth(6)


@pytest.mark.parametrize(
    "header",
    [
        lambda: {"Retry-After": "0.4"},
        lambda: {"retry-after-ms": "400"},
        lambda: {"Retry-After": formatdate(time.time() + 1.5, usegmt=True)},
    ],
)
def test_no_call_is_made_before_retry_after(mock, header):
    mock.refuses = lambda call: len(mock.calls) == 1 and error(429, "Wait.", **header())
    assert taught(mock, 6).answers == truth(6)
    assert mock.calls[1].at - mock.calls[0].at >= 0.4


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (error(401, f"Incorrect key {KEY}."), r"refuses the key \(401\).*`TEACHER_KEY`"),
        (error(404, "No such model."), "answers 404.*model's name"),
        (error(429, "insufficient_quota"), "no credit left"),
        (error(429, "Tomorrow.", **{"Retry-After": 86400}), "allows no call for"),
    ],
)
def test_what_no_repeat_can_mend_fails_at_the_first_call(mock, monkeypatch, response, words):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    mock.refuses = lambda call: response
    with pytest.raises(FtmagicError, match=f"(?s){words}") as caught:
        taught(mock, teacher={"api_key_env": "TEACHER_KEY"})
    assert len(mock.calls) == 1
    assert KEY not in str(caught.value)


def test_a_teacher_that_answers_nothing_is_not_asked_every_row(mock):
    mock.answer = lambda text: "purple"
    with pytest.raises(FtmagicError, match="answered none of the rows: the answer is not one of"):
        taught(mock, 400)
    assert len(set(mock.asked)) < 100


def test_an_endpoint_that_is_not_there_is_named():
    with MockTeacher(colour_of) as gone:
        pass
    with pytest.raises(FtmagicError, match=f"at `{gone.host}/v1` cannot be reached"):
        taught(gone)


def test_a_key_goes_only_to_its_own_endpoint(mock, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Secret: {KEY}")
    taught(mock, 3)
    assert not any(KEY in json.dumps(each.headers) for each in mock.calls)
    assert "authorization" not in mock.calls[-1].headers
    monkeypatch.setenv("OPENAI_BASE_URL", mock.keys["endpoint"])
    taught(mock, 4)
    assert mock.calls[-1].headers["authorization"] == f"Bearer {KEY}"
    monkeypatch.setenv("OWN", "own-key")
    taught(mock, 5, teacher={"api_key_env": "OWN"})
    assert mock.calls[-1].headers["authorization"] == "Bearer own-key"
    with pytest.raises(FtmagicError, match="`UNSET` is not set"):
        taught(mock, 6, teacher={"api_key_env": "UNSET"})


def test_rows_do_not_follow_a_redirect(mock):
    with MockTeacher(colour_of) as other:
        mock.refuses = lambda call: Response(307, "", {"Location": other.host + call.path})
        with pytest.raises(FtmagicError, match="answers 307"):
            taught(mock)
    assert other.calls == []


@pytest.mark.parametrize("option", ["response_format", "temperature", "max_tokens"])
def test_an_option_that_the_server_refuses_is_left_off(mock, option):
    mock.refuses = lambda call: option in call.body and error(400, f"Unsupported: '{option}'.")
    assert taught(mock).answers == truth()
    assert len(mock.calls) == 41


def test_databricks_is_asked_with_the_sdks_sign_in(mock, monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", mock.host)
    monkeypatch.setenv("DATABRICKS_TOKEN", KEY)
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", os.devnull)
    parts = [{"type": "reasoning", "summary": []}, {"type": "text", "text": "red"}]
    mock.answer = lambda text: completion(parts)
    result = answered(data=unlabelled(3), labels=LABELS, teacher="databricks:my-endpoint")
    assert set(result.answers.values()) == {"red"}
    call = mock.calls[0]
    assert (call.path, call.body["model"]) == ("/serving-endpoints/chat/completions", "my-endpoint")
    assert call.headers["authorization"] == f"Bearer {KEY}"


def _teach_until_killed(keys, count):
    endpoint._FIRST_BACKOFF_SECONDS, endpoint._SHORTEST_TIMEOUT = 0.002, 0.5
    answered(data=unlabelled(count), labels=LABELS, teacher=keys)


@pytest.mark.slow
def test_through_faults_and_kills_every_row_is_answered_or_named(mock, monkeypatch):
    monkeypatch.setattr(endpoint, "_SHORTEST_TIMEOUT", 0.5)
    count, kills, paid, rng = 600, 3, Counter(), random.Random(0)

    def answer(text):
        paid[text] += 1
        return colour_of(text)

    mock.answer, mock.latency = at_random(answer, 0.25), 0.02
    for _ in range(kills):
        until = len(mock.calls) + rng.randrange(60, 200)
        process = multiprocessing.get_context("spawn").Process(
            target=_teach_until_killed, args=(mock.keys, count)
        )
        process.start()
        wait_until(lambda: len(mock.calls) >= until or not process.is_alive())  # noqa: B023
        process.kill()
        process.join()
    assert 0 < len(paid) < len(truth(count))
    result = taught(mock, count)
    named = [place for places in result.teaching.unanswered.values() for place in places]
    assert sorted(named) == sorted(row["at"] for row in result.rows if row.get("left_out"))
    assert result.answers.items() <= truth(count).items()
    assert len(named) < 10
    assert paid.total() - len(result.answers) <= kills * endpoint.MOST_IN_FLIGHT
