import pandas as pd
import pytest
from IPython.core.error import UsageError

import ftmagic
from ftmagic.ui.notebook.lines import command_parser
from tests.support.tiny import colour_rows

pytestmark = pytest.mark.usefixtures("in_process")

BODY = "\nmodel: $model\ndata: $table\nmax_steps: 2\nprecision: fp32\n"


@pytest.fixture(autouse=True)
def variables(shell, tiny_model):
    shell.push({"model": str(tiny_model), "table": pd.DataFrame(colour_rows())})


def test_a_cell_trains_and_binds_the_run(shell, capsys):
    shell.run_cell("%reload_ext ftmagic").raise_error()
    shell.run_cell("%%finetune router  # two steps" + BODY).raise_error()
    assert shell.user_ns["router"].status == "finished"
    printed = capsys.readouterr().out
    assert printed.index("READY") < printed.index("FINISHED") < printed.index("router.generate")


@pytest.mark.parametrize(("flag", "observed"), [("--plan", None), ("--check", "fp32")])
def test_a_flag_binds_the_report(shell, flag, observed):
    shell.run_cell(f"%%finetune {flag}" + BODY).raise_error()
    assert isinstance(shell.user_ns["run"], ftmagic.Report)
    assert shell.user_ns["run"].settings["precision"].observed == observed


def test_a_mistake_has_its_line_in_the_cell_and_no_traceback(shell, capsys):
    result = shell.run_cell("%%finetune" + BODY + "epoch: 2")
    assert isinstance(result.error_in_exec, ftmagic.RecipeError)
    printed = capsys.readouterr().out
    assert "line 6: `epoch`" in printed
    assert "Traceback" not in printed


def test_an_error_finding_fails_the_cell_and_replaces_an_earlier_result(shell):
    shell.user_ns["run"] = "an earlier run"
    result = shell.run_cell("%%finetune --check" + BODY + "checkpointing: [7]")
    assert "line 6: This model has no layer 7" in str(result.error_in_exec)
    assert not shell.user_ns["run"].ok


@pytest.mark.parametrize(
    "line", ["--plan --check", "--fast", "my-run", "class", "a b", "'open", "table", "$table"]
)
def test_a_bad_first_line_is_a_usage_error(shell, line):
    assert type(shell.run_cell(f"%%finetune {line}" + BODY).error_in_exec) is UsageError
    assert isinstance(shell.user_ns["table"], pd.DataFrame)


def test_the_line_magic(shell, capsys):
    assert shell.run_cell("%finetune env").result.runtime == "local"
    assert type(shell.run_cell("%finetune evn").error_in_exec) is UsageError
    shell.run_cell("%finetune").raise_error()
    assert "%%finetune router" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        (r"C:\me\a.yaml", r"C:\me\a.yaml"),
        ("C#/a.yaml  # mine", "C#/a.yaml"),
        ("'a #1.yaml'", "a #1.yaml"),
    ],
)
def test_a_path_arrives_as_typed(typed, path):
    assert command_parser("import").read(typed).file == path
