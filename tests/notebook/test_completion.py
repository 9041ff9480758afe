import inspect
import random
from pathlib import Path

import pandas as pd
import pytest
from IPython.core.completer import provisionalcompleter, rectify_completions

from ftmagic import Recipe
from ftmagic.ui.commands import commands_in
from ftmagic.ui.notebook.completion import complete
from ftmagic.ui.notebook.lines import CELL_FLAGS


@pytest.fixture
def completed(shell):
    """The last line as each of our completions would leave it."""
    shell.push({"tickets": pd.DataFrame({"text": ["a"], "the team": ["b"]}), "title": "x"})
    shell.Completer.use_jedi = False

    def lines(cell):
        with provisionalcompleter():
            found = list(rectify_completions(cell, shell.Completer.completions(cell, len(cell))))
        return {(cell[: each.start] + each.text).rpartition("\n")[2] for each in found}

    return lines


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%%finetune router --ba", "%%finetune router --background"),
        ("%finetune att", "%finetune attach"),
        ("x = 1\n%finetune guard o", "%finetune guard off"),
        ("%finetune export run mer", "%finetune export run merged"),
        ("%finetune form tic", "%finetune form tickets"),
        (
            "%finetune doctor t --ignore gc-reentrant-d",
            "%finetune doctor t --ignore gc-reentrant-ddp",
        ),
        ("%%finetune\nmodel: a\nlearn", "learning_rate: "),
        ("%%finetune\nprecision: b", "precision: bf16"),
        ("%%finetune\ncheckpointing: of", "checkpointing: off"),
        ("%%finetune\neval_data: no", "eval_data: none"),
        ("%%finetune\nlora:\n  r: 4\n  dro", "  dropout: "),
        ("%%finetune\nlora: {r: 4, al", "lora: {r: 4, alpha: "),
        ("%%finetune\nlora: {r: 4}\nse", "seed: "),
        ("%%finetune\ndata: $tic", "data: $tickets"),
        ("%%finetune\ndata: ro", "data: rows.csv"),
        ("%%finetune\ndata:\n  - source: a\n    she", "    sheet: "),
        ("%%finetune\ndata: [a, $tic", "data: [a, $tickets"),
        ("%%finetune\nsystem: $tit", "system: $title"),
        ("%%finetune\ndata: $tickets\ncolumns: {prompt: th", "columns: {prompt: the team"),
        (
            "%%finetune\ndata: $tickets\ncolumns: {prompt: text, com",
            "columns: {prompt: text, completion: ",
        ),
        (
            "%%finetune\nmodel: HuggingFaceTB/SmolLM2-1",
            "model: HuggingFaceTB/SmolLM2-135M-Instruct",
        ),
    ],
)
def test_what_tab_offers(completed, monkeypatch, cell, line):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("rows.csv").touch()
    assert line in completed(cell)


def test_it_offers_every_key_once_and_keeps_out_of_python():
    offered = complete("%%finetune\nmodel: a\n", {})
    assert offered == [f"{key}: " for key in Recipe.model_fields if key != "model"]
    for cell in ("learn", "%%time\nlearn", "%%finetune --python\nlearn"):
        assert complete(cell, {}) is None


def test_no_half_typed_recipe_raises():
    rng = random.Random(0)
    pieces = [*"{}[],:-$#\n\n  ", ": ", "data", "lora", "columns", "trainer", "source", "r", "\0"]
    for _ in range(2000):
        cell = "%%finetune\n" + "".join(rng.choices(pieces, k=rng.randrange(9)))
        assert isinstance(complete(cell, {}), list), cell


def test_reloading_leaves_one_matcher_and_unloading_none(shell):
    shell.run_cell("%reload_ext ftmagic").raise_error()
    assert len(shell.Completer.custom_matchers) == 1
    shell.run_cell("%unload_ext ftmagic").raise_error()
    assert shell.Completer.custom_matchers == []


@pytest.mark.usefixtures("in_process")
def test_the_help_opens_with_a_cell_that_works_and_names_everything(shell, hub, tiny_model):
    hub.add("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    help = inspect.getdoc(shell.find_cell_magic("finetune"))
    shell.run_cell(help.partition("\n\n")[0]).raise_error()
    assert shell.user_ns["router"].status == "finished"
    assert all(flag in help for flag in CELL_FLAGS)
    commands = inspect.getdoc(shell.find_line_magic("finetune"))
    assert all(f"\n{command}" in commands for command in commands_in("notebook"))
