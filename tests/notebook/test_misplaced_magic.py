"""What people type by mistake gets its cure."""

import random
from pathlib import Path

import pandas as pd
import pytest

import ftmagic
from ftmagic import Recipe, RecipeError
from ftmagic.recipe.recipe import notes_of
from ftmagic.recipe.writing import write_values
from ftmagic.ui.notebook.misplaced_magic import mend
from tests.support.reports import errors, finding
from tests.support.tiny import colour_rows

BODY = "model: $model\ndata: $table\nmax_steps: 1\nprecision: fp32\n"
HEAD = "model: owner/name\ndata: owner/rows\n"


@pytest.fixture
def typed(shell, tiny_model, in_process):
    shell.push({"model": str(tiny_model), "table": pd.DataFrame(colour_rows())})
    return lambda cell: shell.run_cell(cell)


@pytest.mark.parametrize(
    ("cell", "cure"),
    [
        (f"# tune it\n\n%%finetune\n{BODY}epoch: 2", "line 8: `epoch`"),
        (f"import os\n%%finetune\n{BODY}", "must begin its cell"),
        (f"%finetune\n{BODY}", "two percent signs: `%%finetune`"),
        ("%finetune v --plan\nmodel: a/b-135M\ndata: x", "`%%finetune v --plan`"),
        ("%finetune router", "two percent signs"),
        ("%%finetune\nimport torch\nfor x in y:\n    trainer.train()", "%%finetune --python"),
        ("%%finetune\nargs = {'a': 1}\n%time trainer.train()", "%%finetune --python"),
        ("%%finetune\n" + BODY.replace("$table", "$table[:10]"), "{source: $table, limit: 10}"),
        ("%%finetune\n" + BODY.replace("$table", "$table.sample(3)"), "value = table.sample(3)"),
        (f"%%finetune\n{BODY}system: $model.strip()", "takes only a name"),
        ("%finetune export v my-model", "`%finetune export v merged my-model`"),
        ("%finetune export v merge", "Did you mean `merged`"),
        (f"%%finetune\n{BODY}packing: true", "Remove it: the fast path packs"),
        (f"%%finetune\n{BODY}logging_steps: 5", "Remove it: every step"),
        (f"%%finetune\n{BODY}gradient_accumulation_steps: 4", "`batch_size: N` instead. It counts"),
        (f"%%finetune\n{BODY}batch_size: 2\ngradient_accumulation_steps: 4", "`batch_size: 8`"),
        (
            f"%%finetune\n{BODY}gradient_accumulation_steps: 4\ndevices: 2\n"
            "trainer: {per_device_train_batch_size: 3}",
            "`batch_size: 24`",
        ),
        (f"%%finetune\n{BODY}columns:\n  prompt: Ticket #\n  completion: b", 'prompt: "Ticket #"'),
    ],
)
def test_a_slip_gets_its_cure(typed, cell, cure):
    assert cure in str(typed(cell).error_in_exec)


def test_other_cells_are_left_alone(shell):
    for cell in (
        'text = """\n%%finetune\nmodel: a\n"""',
        "%%writefile a\n%%finetune\nmodel: a",
        "%finetune runs\ndata: list = []",
        "# only a comment",
    ):
        assert mend(lines := cell.splitlines(keepends=True)) == lines
    shell.run_cell("%reload_ext ftmagic\n%unload_ext ftmagic").raise_error()
    assert mend not in shell.input_transformers_cleanup


def test_a_comment_may_stand_above_and_a_chat_needs_no_name(typed):
    typed(f"#@title Tune\n%%finetune router\n{BODY}system: Answer for ticket #1 only").raise_error()
    assert typed('%finetune chat "hello there"').result.table.rows[0] == ("You", "hello there")
    lost = finding(typed("router.report").result, "recipe-text-lost")
    assert (lost.line, lost.level) == (7, "warning")


@pytest.mark.parametrize(
    ("line", "pasted"),
    [
        ("system: Answer for ticket #1 only", 'system: "Answer for ticket #1 only"'),
        ("system: Use # for headings", 'system: "Use # for headings"'),
        ("system: #1 rule", 'system: "#1 rule"'),
        ("system: !important be brief", 'system: "!important be brief"'),
        ('system: &co say "no" #2', 'system: "&co say \\"no\\" #2"'),
        ("output: runs #2", 'output: "runs #2"'),
        ("eval_data:\n- prompt: Order #7?\n  completion: a", 'prompt: "Order #7?"'),
        ("eval_data: [{prompt: Hi, you, there, completion: a}]", 'prompt: "Hi, you, there"'),
        ("system: Be brief.  # for now", None),
        ("system: 'Ticket #1' #2", None),
        ("system: Use C# and F#!", None),
        ("system: &a text\nrevision: *a", None),
        ("system: |\n  # Rules\n  Ticket #1", None),
        ("epochs: 2 #more\noutput: runs # here", None),
    ],
)
def test_text_that_yaml_leaves_out_is_named_with_the_line_to_paste(line, pasted):
    notes = notes_of(Recipe.from_yaml(HEAD + line))
    assert [each.fix.partition("`")[2][:-1] for each in notes] == [pasted] * bool(pasted)


def test_a_system_prompt_arrives_whole_or_is_named_with_a_line_that_does():
    chance = random.Random(0)
    for _ in range(400):
        signs = [*"ab  #!&,'\\", " #", "é"]
        text = " ".join("".join(chance.choices(signs, k=chance.randint(1, 9))).split())
        try:
            recipe = Recipe.from_yaml(f"{HEAD}system: {text}\n")
        except RecipeError:
            continue
        if notes := notes_of(recipe):
            recipe = Recipe.from_yaml(HEAD + notes[0].fix.partition("`")[2][:-1])
        assert (recipe.system or "") == text or text.startswith(("'", "!!")), text
        assert notes_of(Recipe.from_yaml(HEAD + write_values({"system": text or None}))) == []


@pytest.mark.usefixtures("in_process")
def test_unclear_columns_are_a_finding_and_errors_come_first_in_text(recipe):
    for goal in (ftmagic.plan, ftmagic.check):
        report = goal(recipe(data=[{"a": "x", "b": "y"}]))
        assert (report.ok, errors(report)) == (False, ["columns"])
    lines = repr(ftmagic.plan(recipe(checkpointing=[9]))).splitlines()
    assert "no layer 9" in lines[3]


def test_a_token_in_a_comment_is_not_stored(typed):
    typed(f"%%finetune\n{BODY}system: Be brief #hf_{'a' * 34}").raise_error()
    stored = "".join(path.read_text() for path in Path("ftmagic-runs").rglob("*.json"))
    assert "recipe-text-lost" in stored
    assert "hf_aaa" not in stored
