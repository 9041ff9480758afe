import ast
import json
import random
import runpy
from pathlib import Path

import pytest

import ftmagic
from ftmagic.ui.cli import main
from tests.support.importing import Import, source
from tests.support.kernels import write_recipe
from tests.support.reports import finding
from tests.support.tiny import colour_rows

OLD, UNSLOTH, VISION = "llama2_qlora.py", "unsloth_grpo.py", "unsloth_vision.py"


@pytest.fixture(autouse=True)
def rows(isolated):
    write_recipe("unused", colour_rows())


def test_a_script_of_2023_imports_and_trains(tiny_model, in_process):
    imported = Import(OLD)
    recipe = ftmagic.Recipe.from_yaml(imported.result.recipe)
    assert (recipe.model, recipe.quantization) == ("meta-llama/Llama-2-7b-hf", "4bit")
    assert tuple(recipe.lora.model_dump().values())[:4] == (64, 16, 0.1, ("q_proj", "v_proj"))
    assert (recipe.batch_size, recipe.epochs, recipe.max_length) == (4, 1, 200)
    assert (recipe.eval_data[0].split, recipe.columns.text) == ("test", "text")
    assert (recipe.trainer["warmup_steps"], recipe.trust_remote_code) == (0.03, False)
    left = {"device_map", "optim", "group_by_length", "evaluation_strategy", "tokenizer", "fp16"}
    assert left <= set(imported.keys("auto"))
    calls = [each for each in ast.walk(ast.parse(source(OLD))) if isinstance(each, ast.Call)]
    named = {k.arg for call in calls for k in call.keywords} - {"split"}
    assert named <= {each.key for each in imported.result.notes}

    texts = [{"text": " ".join(row.values())} for row in colour_rows()]
    small = {"model": tiny_model, "data": texts, "eval_data": texts[:2], "precision": "fp32"}
    assert recipe.tracking == "tensorboard"
    small["tracking"] = "none"
    assert len(ftmagic.train(ftmagic.Recipe(**imported.values | small)).history) == 4


def test_an_unsloth_script_imports_and_trains_in_a_notebook(shell, tiny_model, in_process):
    Import(UNSLOTH, source(UNSLOTH, **{"unsloth/Qwen2.5-3B-Instruct": str(tiny_model)}))
    view = shell.run_cell(f"%finetune import {UNSLOTH}").result
    assert "unsloth" not in view.code
    shell.run_cell(view.code).raise_error()
    shell.run_cell(view.cell + "precision: fp32\nignore: [completions-cut-off]").raise_error()
    run = shell.user_ns["run"]
    assert run.history.reward.count() == 3
    assert "checkpointing: offload" in view.cell
    assert finding(run.report, "offload-needs-cuda").level == "fixed"
    assert run.report.to_dict()["observed"]["layers_recomputed"] == 4
    assert run.report.to_dict()["plan"]["batch_size"] == 8  # raised to whole groups, as there


def test_from_a_shell_the_scripts_code_goes_into_a_file(capsys):
    Import(UNSLOTH)
    assert main(["import", UNSLOTH, "--code", "parts.py"]) == 0
    text = capsys.readouterr().out
    runpy.run_path("parts.py", run_name="__main__")
    recipe = ftmagic.Recipe.from_yaml(text)
    assert [each.label for each in recipe.rewards] == [
        "parts.py:has_vowels",
        "parts.py:starts_alike",
    ]
    assert len(Path(recipe.data[0].source).read_text().splitlines()) == 16
    assert main(["import", UNSLOTH, "--code", "parts.py"]) == 1


def test_a_script_is_never_run():
    Import(OLD, "open('ran', 'w')\nimport os\nos.mkdir('ran')\n" + source(OLD))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "setting",
    [
        "rank = int(os.environ['RANK'])",
        "rank = 64\nif torch.cuda.is_available():\n    rank = 8",
        "rank = 1\nfor _ in range(3):\n    rank *= 2",
        "rank = 9**9**9",
    ],
)
def test_what_is_known_only_at_run_time_is_marked_and_stops_the_recipe(setting):
    imported = Import(OLD, source(OLD, **{"rank = 64": setting}))
    assert imported.keys("to fill in") == ["r", "lora_alpha"]
    with pytest.raises(ftmagic.RecipeError, match=r"`lora\.r` is still to be filled in"):
        ftmagic.Recipe.from_yaml(imported.result.recipe)


def test_a_notebook_gives_the_scripts_recipe():
    parts = ["!pip install trl\n%env A=1", *source(OLD).split("\n\n"), "%%bash\nls |"]
    cells = [{"cell_type": "code", "source": part.splitlines(True)} for part in parts]
    cells.append({"cell_type": "markdown", "source": "rank = 1"})
    notebook = Import("a.ipynb", json.dumps({"cells": cells}))
    assert notebook.values == Import(OLD).values
    assert notebook.note("optim").place.startswith("cell ")


def test_functions_command_lines_and_dataclasses_are_followed():
    text = """
import argparse
from dataclasses import dataclass, field
import datasets, trl

@dataclass
class Settings:
    beta: float = field(default=0.25)

def main(options):
    shared = dict(learning_rate=options.rate, beta=Settings().beta)
    config = trl.DPOConfig("out", **shared, max_prompt_length=64)
    config.num_train_epochs = 2
    pairs = datasets.load_dataset("example/pairs")["train"].select(range(100))
    trl.DPOTrainer("example/base", args=config, train_dataset=pairs).train()

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=float, default=3e-6)
    main(parser.parse_args())
"""
    imported = Import("a.py", text)
    recipe = ftmagic.Recipe.from_yaml(imported.result.recipe)
    assert (recipe.method, recipe.lora, recipe.learning_rate) == ("dpo", "none", 3e-6)
    assert (recipe.trainer["beta"], recipe.epochs, recipe.data[0].limit) == (0.25, 2, 100)
    assert imported.keys("not supported") == ["max_prompt_length"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (source(OLD, SFTTrainer="ORPOTrainer"), "ORPO"),
        (source(OLD, LoraConfig="PromptTuningConfig"), "another kind of adapter"),
        ("print('hello')", "builds no trainer"),
        ("def broken(:", "is not Python"),
        ("x = " + "(" * 5000, "is not Python"),
        ("def f():\n" + "    f()\n" * 40 + "f()", "too intricate"),
        ("x = 1\n" * 100_000, "more than 500,000 characters"),
    ],
    ids=range(7),
)
def test_other_scripts_are_refused_by_name(text, words):
    with pytest.raises(ftmagic.FtmagicError, match=words):
        Import("a.py", text)


@pytest.mark.parametrize("name", [OLD, UNSLOTH])
def test_any_expression_in_any_argument_gives_notes_or_a_refusal(name):
    odd = ["None", "f()", "[]", "[g, 1]", "{}", "'x'", "-1", "a.b[0]", "lambda: 1", "{**h}", "True"]
    draw, accounted = random.Random(name), 0
    for _ in range(120):
        tree = ast.parse(source(name))
        keywords = [node for node in ast.walk(tree) if isinstance(node, ast.keyword)]
        for keyword in draw.sample(keywords, 4):
            keyword.value = ast.parse(draw.choice(odd), mode="eval").body
        try:
            imported = Import(name, ast.unparse(tree))
        except ftmagic.FtmagicError as error:
            assert error.findings[0].id.startswith("import-")  # noqa: PT017
            continue
        compile(imported.result.code, "code", "exec")
        accounted += 1
    assert accounted > 90


def test_a_vision_script_imports_with_its_rows_and_its_tower():
    imported = Import(VISION)
    lora = {"r": "8", "alpha": "8", "targets": "all-linear", "vision": "true"}
    assert imported.values["lora"] == lora
    assert (imported.keys("not supported"), "columns" in imported.values) == ([], False)
    assert "data: $chats" in imported.result.recipe
    frozen = Import(VISION, source(VISION, **{"layers=True": "layers=False"}))
    assert "vision" not in frozen.values["lora"]


def test_audio_behind_a_collator_of_its_own_is_refused_by_name():
    changes = {"UnslothVisionDataCollator(model, processor)": "collate", '"image"': '"audio"'}
    text = "def collate(rows):\n    return rows\n" + source(VISION, **changes)
    with pytest.raises(ftmagic.FtmagicError, match=r"audio \(`data_collator=collate`\)"):
        Import(VISION, text)


@pytest.mark.parametrize(
    ("callbacks", "patience", "fate"),
    [
        ("[EarlyStoppingCallback(early_stopping_patience=3)]", "3", "translated"),
        ("[EarlyStoppingCallback()]", "1", "translated"),
        ("[Logger(), EarlyStoppingCallback(2)]", "2", "not supported"),
        ("[EarlyStoppingCallback(guess())]", "FILL_IN", "translated"),
        ("make_callbacks()", None, "not supported"),
        ("[]", None, "no effect"),
    ],
)
def test_early_stopping_becomes_patience(callbacks, patience, fate):
    imports = "from transformers import EarlyStoppingCallback\nfrom trl import SFTTrainer\n"
    imports += "from datasets import load_dataset\nrows = load_dataset('a/b', split='test')\n"
    call = f"SFTTrainer('a/b', eval_dataset=rows, callbacks={callbacks})"
    imported = Import("a.py", imports + call)
    assert (imported.values.get("patience"), imported.note("callbacks").fate) == (patience, fate)
    assert ("patience" in imported.keys("to fill in")) == (patience == "FILL_IN")
