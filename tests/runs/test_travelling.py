"""A run goes on from a copy of its folder, and is deleted."""

import shutil
from pathlib import Path

import pytest

import ftmagic
from ftmagic.runs.worker.job import Job
from ftmagic.ui.cli import main
from tests.support.runs import outcome, paused
from tests.support.tiny import MAY_LEAK, colour_rows


def stopped(asked, name="run"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "should_stop", property(lambda it: len(it.state.steps) >= 2))
        with pytest.raises(KeyboardInterrupt) as caught:
            ftmagic.train(asked, name)
    return caught.value.result


@pytest.mark.usefixtures("in_process")
def test_a_copy_goes_on_without_its_cell_its_data_or_the_bases_place(recipe, tiny_model, shell):
    shutil.copytree(tiny_model, "base")
    asked = recipe(model="base", eval_data=colour_rows()[:2], system="Be brief.")
    unbroken = outcome(ftmagic.train(asked, "whole"))
    shutil.copytree(stopped(asked).path, "elsewhere/copy")
    shutil.rmtree("ftmagic-runs")
    Path("base").rename("moved")
    with pytest.raises(ftmagic.FtmagicError, match="If it has moved"):
        ftmagic.open_run("elsewhere/copy").resume()
    assert main(["resume", "elsewhere/copy", "--model", "moved"]) == 0
    shell.run_line_magic("finetune", "resume elsewhere/copy")
    run = shell.user_ns["run"]
    assert (outcome(run), len(list(run.path.glob("attempts/*")))) == (unbroken, 2)
    assert (run.recipe.system, run.recipe.max_steps) == ("Be brief.", 4)


@pytest.mark.usefixtures("in_process")
def test_code_must_be_what_the_run_began_with(recipe):
    keys, source = (
        {"eval_data": colour_rows()[:2]},
        "def brief(completions): return [1] * len(completions)",
    )
    with pytest.raises(ftmagic.FtmagicError, match="keeps no code"):
        stopped(recipe(**keys, metrics=[lambda completions: [1] * len(completions)])).resume()
    Path("mine.py").write_text(source)
    run = stopped(recipe(**keys, metrics=["mine.py:brief"]))
    Path("mine.py").write_text(source.replace("1", "2"))
    with pytest.raises(ftmagic.FtmagicError, match="has changed"):
        run.resume()
    Path("mine.py").write_text(source)
    assert run.resume().status == "finished"


def test_one_run_is_deleted_at_a_time_and_never_while_it_runs(recipe, forked, shell, capsys):
    first = ftmagic.train(recipe(eval_data=colour_rows(), **MAY_LEAK))
    second = paused(forked, recipe(), step=2)
    with pytest.raises(ftmagic.FtmagicError, match="is running"):
        second.delete()
    Path("go").touch()
    second.wait()
    listed = shell.run_line_magic("finetune", "runs").table
    oldest = dict(zip(listed.headings, listed.rows[1], strict=True))
    assert (oldest["Score"][:9], oldest["Size"][-2:]) == ("accuracy ", "iB")
    assert main(["delete", "run"]) == 1
    assert "none was deleted" in capsys.readouterr().err
    first.delete()
    assert (first.path.exists(), second.path.exists()) == (False, True)
    with pytest.raises(ftmagic.FtmagicError, match="no longer in"):
        first.delete()
    with pytest.raises(ftmagic.FtmagicError, match="deleted or moved"):
        first.generate("sky?")
    shell.run_line_magic("finetune", "delete run")
    assert list(Path("ftmagic-runs").glob("*/")) == []
