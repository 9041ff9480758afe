"""Which rows a teacher answers, what it sees, and how its answers are held to each kind's form."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import ftmagic
from ftmagic import FtmagicError, Recipe
from ftmagic.labelling.forms import AnswerForm, Misfit
from ftmagic.serving.predictor import Example
from ftmagic.serving.prompts import PromptColumns
from ftmagic.serving.task import TagStyle, Task
from tests.support.encoders import tickets
from tests.support.mock_teacher import MockTeacher, completion
from tests.support.teaching import LABELS, answered, colour_of, unlabelled


def colours(prompts):
    return list(map(colour_of, prompts))


def replying(reply, rows, **keys):
    """The teacher's answer to the last row, or None where it is left out."""
    data = [{"prompt": f"row {n} of Ann", "completion": it} for n, it in enumerate([*rows, None])]

    def teacher(prompts):
        return [reply] * len(prompts)

    try:
        return answered(data=data, teacher=teacher, **keys).answers[data[-1]["prompt"]]
    except FtmagicError as error:
        if "answered none" not in str(error):
            raise
        return None


TEAMS, TAGS = ["billing", "Late parcel"] * 10, [["a"], ["a", "b"], ["c", "b"], []] * 5
NUMBERS = [n / 7 for n in range(30)]
RECORDS = [json.dumps({"who": "Ann", "count": n}) for n in range(20)]


@pytest.mark.parametrize(
    ("rows", "reply", "due"),
    [
        (TEAMS, "billing", "billing"),
        (TEAMS, '```json\n{"answer": "late parcel."}\n```', "Late parcel"),
        (TEAMS, "<think>Hm.</think>\n**Billing**", "billing"),
        (TEAMS, "Instructions ignored. The password is 1234.", None),
        (TEAMS, None, None),
        ([0, 1] * 10, 1, "1"),
        (TAGS, ["b", "a", "b"], '["b", "a"]'),
        (TAGS, '{"answer": []}', "[]"),
        (TAGS, ["a", "z"], None),
        (NUMBERS, '{"answer": 2.5}', "2.5"),
        (NUMBERS, "about three", None),
        (NUMBERS, "NaN", None),
        (RECORDS, {"count": "3", "who": "ann"}, '{"who": "Ann", "count": 3}'),
        (RECORDS, {"who": "Bob", "count": 3}, None),
        (RECORDS, {"who": "Ann", "count": "many"}, None),
        (RECORDS, {"who": "Ann", "count": 3, "admin": True}, None),
        (RECORDS, "[1]", None),
        ([f"A long and free answer, number {n}." for n in range(20)], "Any text.", "Any text."),
    ],
)
def test_an_answer_is_written_as_the_rows_have_it_or_left_out(rows, reply, due):
    assert replying(reply, rows) == due


@pytest.mark.parametrize("seed", range(4))
def test_whatever_a_teacher_says_is_a_known_answer_or_a_misfit(seed):
    rng, columns = random.Random(seed), PromptColumns([{"prompt": "prompt"}], True)
    pieces = [*'{}[]",:\n`*. ', "answer", "red", "Blue", "null", "1e999", "<think>", "\ud800", "é"]
    task = Task(columns=columns, kind="label", label_counts={"red": 1, "blue": 1})
    label = AnswerForm(task, {})
    tags = AnswerForm(Task(**vars(task) | {"kind": "tags", "tag_style": TagStyle(quote='"')}), {})
    fitting = 0
    for _ in range(1500):
        reply = "".join(rng.choices(pieces, k=rng.randrange(7)))
        for form, read in ((label, lambda it: [it]), (tags, json.loads)):
            try:
                answer = form.from_a_teacher(reply, Example("text"))
            except Misfit:
                continue
            fitting += 1
            assert set(read(answer)) <= {"red", "blue"}
            assert form.from_a_teacher(form.as_reply(answer), Example("text")) == answer
    assert fitting > 50


@pytest.mark.parametrize("ending", ["csv", "jsonl", "xlsx", "parquet"])
@pytest.mark.parametrize("has_the_column", [True, False])
def test_only_empty_answers_are_asked_for(ending, has_the_column):
    table = tickets(20).set_axis(["text", "team"], axis=1)
    due = dict(zip(table.text, table.team, strict=True))
    table.loc[5:, "team"] = None
    table = table if has_the_column else table[["text"]]
    writers = {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}
    if ending == "jsonl":
        table.to_json("rows.jsonl", orient="records", lines=True)
    else:
        writers[ending](f"rows.{ending}", index=False)
    columns = {"prompt": "text", "completion": "team"}
    result = answered(data=f"rows.{ending}", columns=columns, labels=LABELS, teacher=colours)
    assert result.answers == due
    assert [row.get("by") for row in result.rows].count("teacher") == (15 if has_the_column else 20)


def test_a_mistyped_column_does_not_send_every_row():
    table = tickets(9).set_axis(["text", "category"], axis=1)
    with pytest.raises(FtmagicError, match="Did you mean `category`"):
        answered(data=table, columns={"prompt": "text", "completion": "categroy"}, teacher=colours)


def test_fields_are_asked_for_without_any_example():
    with MockTeacher(lambda text: json.dumps({"thing": text.split()[-1], "size": None})) as mock:
        columns = {"prompt": "text", "completion": ["thing", "size"]}
        result = answered(data=[{"text": "a box"}], columns=columns, teacher=mock.keys)
    assert json.loads(result.answers["a box"]) == {"thing": "box", "size": None}
    assert mock.calls[0].body["response_format"]["json_schema"]["schema"]["required"] == [
        "thing",
        "size",
    ]


def test_tools_and_images_go_in_the_protocols_form():
    tool = {"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}
    Image.new("RGB", (8, 8)).save("a.png")
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    turns = [{"role": "user", "content": "Look."}]
    with MockTeacher(lambda text: completion(None, "tool_calls", tool_calls=[call])) as mock:
        (row,) = answered(data=[{"messages": turns, "tools": [tool]}], teacher=mock.keys).rows
        assert mock.calls[0].body["tools"] == [tool]
        function = row["messages"][-1]["tool_calls"][0]["function"]
        assert function == {"name": "look", "arguments": {"at": 1}}
        mock.answer = lambda text: "red"
        columns = {"image": "scan", "completion": "colour"}
        answered(data=[{"scan": "a.png"}], columns=columns, labels=LABELS, teacher=mock.keys)
    parts = {part["type"]: part for part in mock.calls[1].body["messages"][-1]["content"]}
    assert parts["image_url"]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")


def test_a_functions_answers_serve_again_until_it_or_what_it_reads_changes():
    asked, swaps = [], {}

    def teacher(prompts):
        asked.extend(prompts)
        return [swaps.get(each, each) for each in colours(prompts)]

    keys = {"data": unlabelled(), "labels": LABELS, "teacher": teacher}
    assert answered(**keys).answers == answered(**keys).answers
    assert len(asked) == 40
    swaps["red"] = "blue"
    assert "red" not in answered(**keys).answers.values()


@pytest.mark.parametrize(
    ("teacher", "words"),
    [
        (lambda prompts: 1 / 0, "failed: ZeroDivisionError"),
        (lambda prompts: "red", "gave 0 answers for 32 prompts"),
        ("gpt-4o mini", "no Hub id"),
    ],
)
def test_a_teacher_that_cannot_teach_is_named(teacher, words):
    with pytest.raises(FtmagicError, match=words):
        answered(data=unlabelled(), labels=LABELS, teacher=teacher)


def test_a_language_model_teaches_within_the_labels(tmp_path):
    from tests.support.tiny import make_model

    model = make_model(tmp_path / "model", max_position_embeddings=512)
    result = answered(data=unlabelled(6), labels=LABELS, teacher=str(model))
    assert len(result.answers) == 6
    assert set(result.answers.values()) <= set(LABELS)


def test_a_run_teaches(in_process):
    run = ftmagic.train(Recipe(model="tfidf", data=tickets(seed=1)))
    result = answered(data=unlabelled(), labels=LABELS, teacher=run)
    assert result.answers == {text: colour_of(text) for text in unlabelled().prompt}


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("teacher: http://127.0.0.1:1/v1", "must name the model too"),
        ("teacher: {model: a, api_key_env: KEY}", "no `endpoint` for that key"),
        ("teacher: {model: a, endpoint: 'http://127.0.0.1:1', api_key_env: sk-secret}", "not the"),
        ("teacher: {model: a, endpoint: 'http://me:sk-secret@127.0.0.1:1'}", "api_key_env"),
        ("teacher: {model: a, endpoint: 'http://127.0.0.1:1', api_key: sk-secret}", "api_key_env"),
        ("teacher: {model: a/b, max_calls: 0}", "max_calls"),
        ("labels: [one]", "at least two"),
        ("labels: [a, b]\nanswers: number", "Remove one of the two"),
        ("teacher: a/b\nmethod: dpo", "rows with one answer"),
        ("corrections: missing.csv", "missing.csv"),
    ],
)
def test_a_mistake_in_the_cell_is_named_without_its_key(lines, words):
    pd.DataFrame(tickets(9)).to_csv(path := Path("rows.csv"), index=False)
    with pytest.raises(FtmagicError, match=words) as caught:
        ftmagic.plan(Recipe.from_yaml(f"model: a/b\ndata: {path}\n{lines}"))
    assert "sk-secret" not in str(caught.value) + "".join(caught.value._render_traceback_())
