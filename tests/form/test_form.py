import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import ftmagic
from ftmagic import Recipe
from ftmagic.preflight.planning.cards import suggest_models
from ftmagic.ui.form.fields import schema_fields
from ftmagic.ui.form.row_preview import PREVIEWER
from tests.support.forks import pause_before_step
from tests.support.forms import User, descendants, words_in
from tests.support.kernels import wait_until
from tests.support.recorded import GIB, HOST
from tests.support.tiny import colour_feedback, colour_pairs, share_of_vowels

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def small(hub, tiny_model):
    hub.add(SMALL, tiny_model)


@pytest.mark.usefixtures("no_tokens", "small")
def test_one_press_trains_the_newest_table_and_stop_keeps_the_work(variables, forked, tmp_path):
    forked.faults = [(pause_before_step, 2, tmp_path / "go")]
    user = User(variables)
    assert user.cell == "%%finetune\ndata: $table\ncolumns: {prompt: asked, completion: said}\n"
    user.set("Model", SMALL)
    user.press("Train")
    user.sees("Step 1 of 12")
    assert variables["run"].status == "running"
    assert user.control("Train").disabled
    user.set("Epochs", "5")  # it answers while it trains
    user.sees("from earlier settings")
    user.set("Epochs", "")
    user.press("Stop")
    user.press("Stop without saving")  # a double click, which must not lose the steps
    user.sees("Stopping")
    (tmp_path / "go").touch()
    user.sees("Train resumes it")
    assert "Ready" not in words_in(user.box)
    user.press("Train")
    user.sees("The result is in run")
    user.sees("after step 2")
    assert list(variables["run"].history["step"]) == [*range(1, 13)]

    # After a restart, the run's own copy of the rows stands in, and makes the same run.
    reopened = User({}, "run")
    assert "data/train.jsonl" in reopened.cell
    reopened.press("Train")
    reopened.sees("run already existed")
    assert User(variables, "run").cell == user.cell
    variables["table"] = variables["table"].head(3)
    assert "own copy of its rows" in User(variables, "run").beside("File")


@pytest.mark.usefixtures("no_tokens", "small", "forked")
def test_what_a_plan_finds_stands_beside_its_field_until_it_is_changed(variables):
    user = User(variables)
    user.set("Model", SMALL)
    user.set("Checkpointing", "[7]")
    user.press("Plan")
    wait_until(lambda: "no layer 7" in user.beside("Checkpointing"))
    wait_until(lambda: not user.control("Plan").disabled)
    assert user.control("Train").disabled
    user.control("Plan for").value = "T4"
    assert "from earlier settings" in words_in(user.box)
    user.control("Plan for").value = ""
    assert "from earlier settings" not in words_in(user.box)
    user.set("Checkpointing", "on")
    assert "no layer" not in user.beside("Checkpointing")
    variables["table"]["asked"] = [["a", "list"] if row == 9 else "a" for row in range(16)]
    user.press("Check")
    wait_until(lambda: "row 9" in user.beside("Variable"))
    assert "run" not in variables


@pytest.mark.usefixtures("no_tokens")
@pytest.mark.parametrize(
    ("label", "text", "words"),
    [
        ("Epochs", "-1", "must be auto or a number above 0"),
        ("Learning rate", "$rate", "no variable named rate"),
        ("LoRA dropout", "1", "from 0 to below 1"),
        ("Data limit", "few", "whole number"),
        ("Evaluation set", "absent.csv", "There is no file"),
        ("Trainer", "{warmup_steps: 1", "not valid YAML"),
        ("Trainer", "hub_token: abc", "HF_TOKEN"),
        ("Name", "my run", "cannot name a variable"),
        ("Name", "number", "would replace your number"),
    ],
)
def test_a_mistake_shows_beside_its_field_and_holds_the_buttons(variables, label, text, words):
    user = User(variables)
    before = user.cell
    user.set(label, text)
    assert words in user.beside(label)
    assert user.control(label).value == text
    assert (user.control("Train").disabled, user.can_insert) == (True, False)
    assert user.cell != before  # a cell that is copied must not look as if nothing were typed
    user.set(label, "")
    assert (user.cell, user.control("Train").disabled, user.can_insert) == (before, False, True)


@pytest.mark.usefixtures("no_tokens")
def test_tabs_say_which_of_them_hold_mistakes(variables):
    user = User(variables)
    for label in ("Seed", "LoRA r", "Devices"):
        user.set(label, "some")
    assert user.tabs() == ["Learning · 2 mistakes", "Rows", "Running · 1 mistake"]
    user.set("Strategy", "fsdp")
    user.form.draft.set("max_length", "long")  # a mistake in another tab than the one in use
    user.set("Strategy", "ddp")
    assert (user.tabs()[1], bool(user.shows("Devices"))) == ("Rows · 1 mistake", True)
    user.set("Max length", "")
    user.set("Devices", "")
    assert user.tabs() == ["Learning · 2 mistakes", "Rows", "Running"]
    user.press("More settings (2 set) · 2 mistakes")
    assert user.tabs() == []


@pytest.mark.usefixtures("no_tokens")
def test_a_source_that_needs_an_option_is_answered_with_its_control(variables):
    with pd.ExcelWriter("book.xlsx") as book:
        for month in ("March", "2024"):
            variables["table"].assign(said=f"in {month}").to_excel(
                book, sheet_name=month, index=False
            )
    user = User({}, "book.xlsx")
    wait_until(lambda: user.shows("Sheet"))
    assert user.control("Sheet").options == ("March", "2024")
    assert user.beside("Sheet").endswith("has the sheets March and 2024. Choose one.")
    assert (user.control("Train").disabled, user.can_insert) == (True, False)
    user.set("Sheet", "2024")
    user.sees("in 2024")
    assert (user.form.draft.read().data[0].sheet, user.can_insert) == ("2024", True)

    Path("rows.csv").write_text("a,b\nc,d\n")
    user.set("File", "rows.csv")
    user.set("Data encoding", "utf-32")
    assert not user.shows("Sheet")
    assert user.beside("Data encoding").endswith("or name its encoding.")
    user.set("File", "book.xlsx")
    user.sees("in 2024")


@pytest.mark.usefixtures("no_tokens")
def test_the_cell_says_what_was_typed(variables):
    user, system = User(variables), '{"answer": "#1: $yes"}\n<script>alert(1)</script> '
    typed = {
        "System prompt": system,
        "Epochs": "$number",
        "LoRA targets": "q_proj, v_proj",
        "Data limit": "5",
        "Precision": "fp32",
        "Trainer": "warmup_steps: 2\nlr_scheduler_type: cosine",
        "Name": "router",
    }
    for label, text in typed.items():
        user.set(label, text)
    first, _, body = user.cell.partition("\n")
    read = Recipe.from_yaml(body, variables)
    assert (first, read.system, read.epochs) == ("%%finetune router", system, 3)
    assert (read.lora.targets, read.data[0].limit) == (("q_proj", "v_proj"), 5)
    assert read.trainer == {"warmup_steps": 2, "lr_scheduler_type": "cosine"}
    assert not any(
        "<script" in str(getattr(w, "value", ""))
        for w in descendants(user.box)
        if type(w).__name__ == "HTML"
    )


@pytest.mark.usefixtures("no_tokens", "small", "forked")
def test_what_is_left_of_a_form_has_its_last_cell_and_says_which_one_was_run(variables):
    user, kept = User(variables), []
    user.form.stage.keep = lambda copy: kept.append(copy["text/html"])
    user.set("Model", SMALL)
    user.press("Plan")
    wait_until(lambda: not user.control("Plan").disabled)
    variables["table"].loc[3, "said"] = "edited in place"
    assert "has changed" not in words_in(user.box)
    user.form.look_again()
    user.sees("The table has changed")
    user.set("Epochs", "7")
    assert re.search("epochs: 7.*of this earlier cell.*Planned", kept[-1], re.DOTALL)


def test_every_key_has_a_field():
    with_a_field = {path.partition(".")[0] for path, _ in schema_fields()}
    assert Recipe.model_fields.keys() - with_a_field == {"model", "method"}


@pytest.mark.usefixtures("no_tokens")
def test_sources_and_their_columns(variables):
    user = User(variables)
    user.set("Prompt", "said")
    assert "{prompt: said, completion: asked}" in user.cell
    user.set("Each row is", ("text",))
    assert "columns: {text: said}" in user.cell
    user.set("Variable", "known")
    assert ("columns" in user.cell, user.control("Answer").value) == (False, "completion")

    Path("rows.csv").write_text("Export\nwhat: it;<b>\nsky;blue\ngrass;green\n")
    user.set("From", "files")
    user.sees("Choose the data first")
    user.set("File", "row.csv")
    assert "Did you mean rows.csv" in user.beside("File")
    user.set("File", "rows.csv")
    assert user.form.draft.read().columns.by_role() == {"prompt": "what: it", "completion": "<b>"}
    user.set("From", "table")
    user.set("Table", "main.default.tickets")
    assert "data: table:main.default.tickets" in user.cell
    assert "Spark" in user.beside("Table")


@pytest.mark.usefixtures("no_tokens")
def test_it_opens_from_a_recipe_or_a_file_and_loses_nothing(variables):
    Path("more.jsonl").write_text('{"text": "a"}')
    body = (
        "model: some/other\ndata:\n"
        "  - {source: $table, columns: {prompt: said, completion: asked}}\n"
        "  - more.jsonl\neval_data: $known\nsystem: '$5'\nlora: {r: 4}\ncheckpointing: [0, 2]\n"
        "precision: bfloat16\ntrainer: {run_name: '7', warmup_steps: 0.1}\n"
    )
    Path("recipe.yaml").write_text(f"%%finetune\n{body}")
    variables["recipe"] = Recipe.from_yaml(body, variables)
    for subject in ("recipe.yaml", "recipe"):
        user = User(variables, subject)
        user.set("Seed", "1")
        assert user.form.draft.read().model_dump() == variables["recipe"].model_dump() | {"seed": 1}
    with pytest.raises(ftmagic.FtmagicError, match="No run is named `absent`"):
        User(variables, "absent")


@pytest.mark.usefixtures("no_tokens")
def test_what_an_opened_recipe_gets_wrong_can_be_mended(variables):
    body = "model: a/b\ndata: $table\nepoch: 3\nlora: {rank: 8}\n"
    body += "columns: {prompt: said, completion: x}"
    Path("a.yaml").write_text(f"%%finetune router\n{body}")
    user = User(variables, "a.yaml")
    assert "no column x" in user.beside("Answer")
    user.set("Answer", "asked")
    user.press("Remove epoch and lora.rank")
    assert not user.control("Train").disabled
    assert user.cell.startswith("%%finetune router")

    variables["twin"] = variables["table"].assign(asked="changed")
    user.press("Refresh")
    user.set("Variable", "twin")
    assert "{prompt: said, completion: asked}" in user.cell
    variables["twin"] = pd.DataFrame({"c": ["new"], "d": ["rows"]})
    user.set("Epochs", "2")
    assert "{prompt: c, completion: d}" in user.cell


@pytest.mark.usefixtures("no_tokens")
def test_the_cell_survives_ipython_and_an_odd_file_name(variables):
    from IPython.core.inputtransformer2 import TransformerManager

    Path("[2024] rows.csv").write_text("prompt,completion\na,b\n")
    user = User(variables | {"test": variables["table"]})
    assert "$table" in user.cell
    user.set("From", "files")
    user.set("File", "[2024] rows.csv")
    user.set("System prompt", "Like so:\n>>> 1 + 1\n2")
    body = ast.parse(TransformerManager().transform_cell(user.cell)).body[0].value.args[2].value
    assert Recipe.from_yaml(body).system == "Like so:\n>>> 1 + 1\n2"


def test_an_opened_recipe_reaches_no_mirror_until_a_button_is_pressed(variables, monkeypatch):
    started = []
    monkeypatch.setattr(PREVIEWER, "previews", lambda recipe: started.append(recipe))
    Path("a.yaml").write_text("model: a/b\ndata: $known\nhub_endpoint: http://127.0.0.1:9\n")
    user = User(variables, "a.yaml")
    assert "Preparing" not in words_in(user.box)
    assert started == []
    user.set("Hub endpoint", "")
    wait_until(lambda: started)


@pytest.mark.usefixtures("small")
def test_the_tokens_come_from_a_process_without_torch(variables):
    try:
        user = User(variables)
        user.set("Model", SMALL)
        user.sees("<|im_start|>assistant blue as can be<|im_end|>")
        maps = Path(f"/proc/{PREVIEWER._helper.process.pid}/maps")
        assert not maps.exists() or "libtorch" not in maps.read_text()
        user.set("System prompt", "Be brief.")
        user.sees("<|im_start|>system Be brief.")
        Path("bad.jinja").write_text("Hello")
        for template, words in (("bad.jinja", "does not write"), ("no/template", "cannot be read")):
            user.set("Chat template", template)
            wait_until(lambda: words in user.beside("Chat template"))  # noqa: B023
            assert (user.control("Train").disabled, "Error" in user.beside("Model")) == (
                True,
                False,
            )
        user.set("Chat template", "")
        user.set("Model", "")
        user.set("Id or folder", "no/such-model")
        wait_until(lambda: "no/such-model" in user.beside("Id or folder"))
    finally:
        PREVIEWER.close()


@pytest.mark.parametrize(
    ("gib", "first"),
    [
        (None, SMALL),
        (8, "Qwen/Qwen3-0.6B"),
        (15, "Qwen/Qwen3-4B-Instruct-2507"),
        (80, "openai/gpt-oss-20b"),
    ],
)
def test_suggestions_follow_the_card(gib, first):
    card = {"gpus": ["a card"], "gpu_bytes": gib * GIB} if gib else {}
    assert suggest_models(HOST.model_copy(update=card))[0].model == first


@pytest.mark.usefixtures("no_tokens")
def test_it_offers_each_method_and_full_tuning(variables):
    variables |= {"vowels": share_of_vowels, "pairs": pd.DataFrame(colour_pairs())}
    user = User(variables)
    wait_until(lambda: user.control("Better").value == "chosen")
    assert user.cell == "%%finetune\nmethod: dpo\ndata: $pairs\n"
    user.set("Model", SMALL)
    user.set("Learn from", "grpo")
    user.set("Tune", True)
    assert user.cell.endswith("data: $pairs\nrewards: [$vowels]\nlora: none\n")
    assert not user.control("Train").disabled
    user.set("Rewards", "")
    assert "there are none" in user.beside("Rewards")


@pytest.mark.usefixtures("small")
def test_it_offers_kto_with_a_picker_for_the_label_and_previews_its_tokens(variables):
    variables["votes"] = pd.DataFrame(colour_feedback()).rename(columns={"label": "vote"})
    try:
        user = User(variables)
        user.set("Model", SMALL)
        user.set("Learn from", "kto")
        wait_until(lambda: user.shows("Thumbs up") and user.control("Thumbs up").value == "vote")
        assert "method: kto\n" in user.cell
        assert "columns: {prompt: prompt, completion: completion, label: vote}" in user.cell
        user.sees("<|im_start|>assistant blue as can be<|im_end|>")
        assert "Error" not in words_in(user.box)
        user.set("Learn from", "sft")
        wait_until(lambda: "label" not in user.cell)
    finally:
        PREVIEWER.close()


def test_each_form_has_a_name_of_its_own(shell, variables, no_tokens, monkeypatch):
    request = {}
    monkeypatch.setattr(shell, "kernel", SimpleNamespace(get_parent=lambda: request), False)
    monkeypatch.setattr("ftmagic.ui.form.form.Form.display", lambda form: form.draft.name)
    shell.push(variables)

    def opened_in(cell):
        request["metadata"] = {"cellId": cell}
        return shell.run_line_magic("finetune", "")

    assert [*map(opened_in, "abab")] == ["run", "run_2", "run", "run_2"]
    shell.push({"run_3": object.__new__(ftmagic.Run)})
    assert opened_in("c") == "run_4"
