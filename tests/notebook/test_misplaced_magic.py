"""What people type by mistake gets its cure."""

import pandas as pd
import pytest

from ftmagic.ui.notebook.lines import mend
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
    typed(f"#@title Tune\n%%finetune router\n{BODY}").raise_error()
    assert typed('%finetune chat "hello there"').result.table.rows[0] == ("You", "hello there")
    cell = f"#@title Tune\n%%finetune router\n{BODY}system: Answer for ticket #1 only"
    (lost,) = typed(cell).error_in_exec.findings
    assert (lost.id, lost.line, lost.level) == ("recipe-text-lost", 7, "error")


def test_a_token_in_a_comment_is_not_repeated(typed):
    said = str(typed(f"%%finetune\n{BODY}system: Be brief #hf_{'a' * 34}").error_in_exec)
    assert ("for a comment" in said, "hf_aaa" in said) == (True, False)
