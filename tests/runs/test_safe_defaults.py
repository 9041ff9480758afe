"""What would train or answer something other than was meant is put right, or refused."""

import json
from pathlib import Path

import pytest
from PIL import Image
from transformers import AutoTokenizer

import ftmagic
from ftmagic.serving.cells import BadRow
from ftmagic.serving.images import read_image
from ftmagic.serving.turns import message
from tests.support.reports import complaints, errors, finding
from tests.support.rows import TOOL, chat
from tests.support.runs import model_of, state_of
from tests.support.seeing import make_seeing
from tests.support.tiny import CHATML, make_model, make_tokenizer, things

pytestmark = pytest.mark.usefixtures("in_process")

ROWS, SYSTEM = things(40, 1), "Name the colour."


def test_what_every_row_shares_is_given_to_a_bare_prompt_and_to_every_export(recipe, tmp_path):
    template = "{{ tools[0].function.name if tools }}" + CHATML
    model = make_model(tmp_path / "base", tokenizer=make_tokenizer(template))
    rows = [{"messages": chat(*row.values(), system=SYSTEM), "tools": [TOOL]} for row in ROWS]
    run = ftmagic.train(recipe(model=model, data=rows, max_steps=1))
    tuned = model_of(run)
    prompt = tuned.tokenizer.decode(tuned.encode("sky?", None).ids)
    assert prompt.startswith(f"weather<|im_start|>system\n{SYSTEM}")
    assert tuned.encode("sky?", []).ids < tuned.encode("sky?", None).ids
    bare = {"tokenize": False, "add_generation_prompt": True}
    for format in ("adapter", "merged"):
        exported = AutoTokenizer.from_pretrained(run.export(format).path)
        assert exported.apply_chat_template([message("user", "sky?")], **bare) == prompt
    rows[3]["messages"][0]["content"] = "Another."
    assert ftmagic.plan(recipe(model=model, data=rows)).to_dict()["data"]["system"] is None


@pytest.mark.parametrize(
    ("id", "row"),
    [
        ("empty-answers", {"prompt": "coal?", "completion": " "}),
        ("empty-prompts", {"prompt": "", "completion": "black"}),
        ("stop-token-not-trained", {"prompt": "coal?", "completion": "black " * 30}),
        ("special-tokens-in-text", {"prompt": "coal?", "completion": "black<|im_end|>"}),
    ],
)
def test_a_harmful_row_is_left_out_and_counted_unless_that_is_ignored(recipe, id, row):
    keys = {"data": [row, *ROWS], "max_length": 40, "max_steps": 1}
    run = ftmagic.train(recipe(**keys))
    data = run.report.to_dict()["data"]
    assert (data["rows"], data["rows_dropped"], complaints(run.report)) == (40, 1, [id])
    assert finding(run.report, id).message.startswith("Left out 1 row")
    assert run.report.settings["answers"].reason.count("4 labels") == 1
    kept = ftmagic.train(recipe(**keys, ignore=[id]))
    assert (kept.report.to_dict()["data"]["rows"], kept.path != run.path) == (41, True)
    assert id in errors(ftmagic.plan(recipe(data=[row, row, ROWS[0]], max_length=40)))


def test_a_long_conversation_keeps_the_answers_that_are_whole(recipe):
    rows = [{"messages": chat("sky?", "blue", "snow?", "white " * 30)}]
    (preview,) = ftmagic.plan(recipe(data=rows, max_length=40)).to_dict()["data"]["previews"]
    assert "".join(p["text"] for p in preview["pieces"] if p["trained"]) == "blue<|im_end|>"


def test_no_evaluation_row_trains_the_model_or_the_baseline(recipe):
    again = [row | {"prompt": row["prompt"].upper()} for row in ROWS[:12]]
    run = ftmagic.train(recipe(data=ROWS, eval_data=again, max_steps=1))
    data, remarks = run.report.to_dict()["data"], dict(state_of(run).scored.summary.remarks)
    assert (data["rows"], data["eval_rows"], data["rows_dropped"]) == (28, 12, 12)
    assert ("from 28 training rows" in remarks["Baseline"], "Seen before" in remarks) == (
        True,
        False,
    )
    assert "eval-rows-in-training" in errors(ftmagic.plan(recipe(data=ROWS, eval_data=ROWS)))


@pytest.mark.parametrize(
    ("id", "keys"),
    [
        ("system-prompt-unused", {"data": [{"text": "The sky is blue."}], "system": SYSTEM}),
        ("system-prompt-unused", {"data": [ROWS[0] | {"system": "Own."}], "system": SYSTEM}),
        ("labels-near-duplicate", {"data": [*ROWS, {"prompt": "sea?", "completion": "Blue"}]}),
        (
            "columns-swapped",
            {"data": things(60, 0), "columns": {"prompt": "completion", "completion": "prompt"}},
        ),
    ],
)
def test_what_cannot_be_put_right_is_refused(recipe, id, keys):
    assert errors(ftmagic.plan(recipe(**keys))) == [id]


def test_a_prompt_that_yaml_cut_starts_no_run(tiny_model):
    text = f"model: {tiny_model}\ndata: $rows\nsystem: You are the #1 agent\n"
    with pytest.raises(ftmagic.RecipeError, match=r'line 3.*system: "You are the #1 agent"'):
        ftmagic.train(ftmagic.Recipe.from_yaml(text, {"rows": ROWS}))
    assert not list(Path().glob("**/run.json"))


def test_when_a_run_evaluates_is_part_of_what_it_is(recipe):
    asked = [recipe(eval_data=4, max_steps=2, trainer={"eval_steps": n}) for n in (1, 2, 1)]
    first, second, again = (ftmagic.train(each).path for each in asked)
    assert first == again != second


@pytest.mark.parametrize(
    ("answer", "side", "is_refused"),
    [
        ("[10, 20, 60, 90]", 100, True),
        (json.dumps({"xmin": 10, "ymin": 20}), 100, True),
        ("[0.1, 0.2, 0.6, 0.9]", 100, False),
        ("[100, 200, 600, 900]", 100, False),
        ("[1, 2, 16, 20]", 32, False),
    ],
)
def test_boxes_in_the_pixels_of_an_image_that_is_shrunk(recipe, tmp_path, answer, side, is_refused):
    rows = [{"image": Image.new("RGB", (side, side)), "answer": answer}]
    report = ftmagic.plan(recipe(model=make_seeing("idefics3", tmp_path / "smol"), data=rows))
    assert errors(report) == ["pixel-boxes"] * is_refused


def test_a_huge_file_that_is_named_like_an_image_is_not_read(monkeypatch):
    for name, size in {"huge.png": 2**31, "large.png": 2**27}.items():
        with Path(name).open("wb") as file:
            file.truncate(size)
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail(f"{path} was read"))
    for name, words in {"huge.png": "limit of 256", "large.png": "no image"}.items():
        with pytest.raises(BadRow, match=words):
            read_image(name, Path())
