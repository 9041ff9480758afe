"""What the form guesses, and that no control undoes what was chosen with another."""

from pathlib import Path

import pandas as pd
import pytest

from ftmagic import DataError
from ftmagic.data.guessing import peek
from ftmagic.methods.sft.method import Sft
from ftmagic.recipe.sources import Source
from ftmagic.recipe.writing import read_values
from tests.support.forms import User, descendants
from tests.support.rows import read
from tests.support.seeing import painted
from tests.support.tiny import colour_pairs, share_of_vowels

pytestmark = pytest.mark.usefixtures("no_tokens")

MESSAGES = ["I was charged twice for it.", "My parcel has not come.", "I cannot sign in today."]
TEAMS = ["billing", "delivery", "billing"]


@pytest.fixture
def user(variables):
    variables |= {"vowels": share_of_vowels, "pairs": pd.DataFrame(colour_pairs())}
    variables["wide"] = pd.DataFrame(dict.fromkeys("abcd", MESSAGES))
    return User(variables)


@pytest.mark.parametrize(
    "columns",
    [
        {"Ticket #": [0, 1, 2], "message": MESSAGES, "team": TEAMS},
        {
            "Ref": ["T-17", "T-4", "T-9"],
            "Priority": ["low"] * 3,
            "message": MESSAGES,
            "team": TEAMS,
        },
        {"Key": [f"{n:032x}" for n in (7, 8, 9)], "message": MESSAGES, "team": [0, 1, 0]},
        {"message": MESSAGES, "team": TEAMS, "Opened": pd.to_datetime(["2024-03-01"] * 3)},
        {"message": MESSAGES, "team": TEAMS, "Number": [31, 32, 33]},
        {"No.": [1, 2, 3], "message": MESSAGES, "team": [12, 7, 40]},
    ],
)
def test_ids_and_dates_are_not_guessed_as_the_prompt_or_the_answer(columns):
    seen = peek(Source(source=pd.DataFrame(columns)), {}, Sft.rows)
    assert seen.guess == {"prompt": "message", "completion": "team"}


def test_nor_is_an_id_in_the_line_that_a_cell_is_given():
    with pytest.raises(DataError, match='prompt: Customer message, completion: "Team: name"'):
        read([{"Ticket #": 0, "Customer message": MESSAGES[0], "Team: name": TEAMS[0]}])


CHOICES = {
    "columns": {"Prompt": "c", "Answer": "b", "LoRA r": "4", "LoRA targets": "[q_proj"},
    "shape": {"Each row is": ("text",), "Text": "c", "Model": "", "Id or folder": "some/other"},
    "several": {"Columns": "{prompt: [c, a], completion: b}", "Evaluation set": "0.2"},
    "typed": {"Columns": "{prompt: c, completion: b, system: a}"},
    "pairs": {"Variable": "pairs", "Learn from": "dpo", "Better": "rejected"},
    "rewards": {"Learn from": "grpo", "Rewards": "$vowels, $vowels", "Prompt": "d"},
    "file": {"From": "files", "Data encoding": "cp1252", "File": "rows.csv", "Prompt": "y"},
}


@pytest.mark.parametrize("choices", CHOICES.values(), ids=CHOICES)
def test_going_through_any_list_and_back_loses_nothing(user, choices):
    """The arrow keys choose each entry that they pass."""
    Path("rows.csv").write_text("x,y,z\n1,2,3\n")
    for label, value in choices.items():
        user.set(label, value)
    chosen = user.cell
    lists = ("From", "Variable", "Learn from", "Each row is", "Prompt", "Answer", "Model", "Tune")
    for label in (*lists, "Score on", "Answers are"):
        for control in user.shows(label):
            before = control.value
            for value in control._options_values:
                user.set(label, value)
            user.set(label, before)
            assert user.cell == chosen, label


def test_the_prompt_stays_the_prompt_under_another_method(user):
    user.set("Prompt", "c")
    user.set("Learn from", "dpo")
    assert "{prompt: c, chosen: d, rejected: a}" in user.cell


def test_each_table_keeps_its_columns(variables):
    variables |= {name: pd.DataFrame(dict.fromkeys(name, MESSAGES)) for name in ("xby", "abc")}
    user = User(variables)
    for label, value in (
        ("Prompt", "b"),
        ("Variable", "xby"),
        ("Prompt", "x"),
        ("Variable", "abc"),
    ):
        user.set(label, value)
    assert "{prompt: b, completion: c}" in user.cell


def test_a_chosen_method_is_not_guessed_again(user):
    user.set("Variable", "pairs")
    assert "method: dpo" in user.cell
    user.set("Variable", "known")
    assert "method" not in user.cell
    for label, value in (("Variable", "pairs"), ("Learn from", "sft"), ("Learn from", "dpo")):
        user.set(label, value)
    user.set("Variable", "known")
    assert "method: dpo" in user.cell


def test_a_lora_value_does_not_undo_tuning_every_weight(user):
    user.set("Model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    user.set("Tune", True)
    assert user.control("LoRA r").disabled
    user.set("LoRA r", "4")  # typed before the field was disabled
    assert "lora: none" in user.cell
    user.set("Tune", False)
    assert "lora: {r: 4}" in user.cell


def test_a_field_adds_to_a_section_that_is_a_variable(variables):
    Path("a.yaml").write_text("model: a/b\ndata: $table\nlora: $lora\ncolumns: $roles\n")
    roles = {"prompt": "said", "completion": "asked"}
    user = User(variables | {"lora": {"alpha": 8}, "roles": roles}, "a.yaml")
    user.set("LoRA r", "4")
    assert user.cell.endswith("columns: $roles\nlora: {alpha: 8, r: 4}\n")


def test_mending_a_hub_id_keeps_its_split(user):
    user.set("Hub endpoint", "http://127.0.0.1:9")  # so that nothing is fetched
    user.set("From", "hub")
    user.set("Data split", "test")
    for name in ("owner/nam", "", "owner/name"):
        user.set("Hub id", name)
    assert "data: {source: owner/name, split: test}" in user.cell


def test_several_columns_are_picked_and_previewed(user):
    user.press("Add to the prompt")
    user.press("Add to the answer")
    assert "{prompt: [a, b], completion: [d, c]}" in user.cell
    user.sees(f'a: {MESSAGES[0]} b: {MESSAGES[0]} {{"d": "{MESSAGES[0]}", "c"')
    assert not user.shows("Add to the prompt")
    user.press("Remove answer 2")
    user.set("Prompt 2", "c")
    assert "{prompt: [a, c], completion: d}" in user.cell
    user.set("Columns", "{prompt: [b, c, a], completion: d}")
    assert [user.control(it).value for it in ("Prompt", "Prompt 2", "Prompt 3")] == [*"bca"]


def test_another_shape_keeps_each_column_in_its_role(user):
    for label, value in (
        ("Prompt", "c"),
        ("Answer", "b"),
        ("Each row is", ("image", "completion")),
    ):
        user.set(label, value)
    assert "{image: a, completion: b, prompt: c}" in user.cell


def test_a_teacher_tags_and_a_grouped_split_need_no_yaml(variables):
    variables["bare"] = pd.DataFrame({"note": MESSAGES, "customer_id": [1, 2, 3]})
    user = User(variables | {"ask": lambda prompts: prompts})
    typed = {"Teacher": "$ask", "Answer": "", "Labels": "billing, delivery", "Answers are": "tags"}
    for label, value in (typed | {"Score on": "group"}).items():
        user.set(label, value)
    assert read_values(user.form.draft.body("eval_data", "columns", "labels", "answers")) == {
        "eval_data": {"group": "customer_id"},
        "columns": {"prompt": "note"},
        "labels": ["billing", "delivery"],
        "answers": "tags",
    }
    user.sees(f"as the model gets it. {MESSAGES[0]}")
    assert not user.control("Train").disabled
    variables["bare"] = variables["bare"][["note"]]
    user = User(variables)
    user.set("Teacher", "databricks:large")
    assert (user.control("Prompt").value, user.control("Answer").value) == ("note", "")


def test_an_image_table_can_have_a_prompt_and_keeps_its_model(variables):
    paints = pd.DataFrame(painted(3)).rename(columns={"image": "scan"})
    variables["paints"] = paints.assign(asks=MESSAGES)[["scan", "asks", "label"]]
    user = User(variables)
    assert "{image: scan, completion: label}" in user.cell
    pages = [each.value for each in descendants(user.box) if type(each).__name__ == "HTML"]
    assert "".join(pages).count("<img") == 3
    user.set("Prompt", "asks")
    user.set("Model", "HuggingFaceTB/SmolVLM-500M-Instruct")
    chosen = user.cell
    user.press("Refresh")
    for table in ("paints", "table", "paints"):
        user.set("Variable", table)
        assert (user.cell == chosen, "VLM" in user.cell) == (table == "paints",) * 2
    assert "{image: scan, completion: label, prompt: asks}" in chosen
