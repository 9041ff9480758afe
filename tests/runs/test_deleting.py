"""A command takes the run that was named, and deleting takes only that run's own files."""

import shutil
from pathlib import Path

import pytest
from IPython.core.error import UsageError

import ftmagic
from ftmagic.records.files import files_under, remove_folder
from ftmagic.ui.cli import main

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture
def trained(recipe):
    return lambda name="run", **keys: ftmagic.train(recipe(**{"max_steps": 1} | keys), name)


def test_a_name_means_a_name_and_a_dollar_a_variable(trained, shell):
    other = trained("other")
    shell.push({"run": other, "number": 3})
    for command in ("delete", "stop", "runs", "attach", "export", "resume", "evaluate"):
        with pytest.raises(UsageError, match=r"holds the run `other`.*write `\$run`"):
            shell.run_line_magic("finetune", f"{command} run")
    with pytest.raises(UsageError, match="No variable `number` holds a run"):
        shell.run_line_magic("finetune", "delete $number")

    named = trained("run")
    assert shell.run_line_magic("finetune", "stop run").path == named.path
    shell.run_line_magic("finetune", "attach run")
    assert shell.user_ns["run"] is other
    shell.run_line_magic("finetune", "delete run")
    assert (named.status, other.status) == ("deleted", "finished")
    shell.run_line_magic("finetune", "delete $run")
    assert not other.path.exists()


def test_exports_and_the_users_files_stay_and_are_named(trained, capsys):
    original = trained()
    export = original.export("adapter")
    shutil.copytree(original.path, "project")
    theirs = ["thesis.docx", "data/survey.csv", "adapter/notes.txt", "mlflow/server.sh"]
    for name in theirs:
        Path("project", name).parent.mkdir(exist_ok=True)
        Path("project", name).write_text("theirs")
    capsys.readouterr()
    assert main(["delete", "./project"]) == 0
    left = {path.relative_to("project").as_posix() for path in files_under(Path("project"))}
    exported = {f"exports/adapter/{path.name}" for path in export.path.iterdir()}
    assert left == {*theirs, *exported}
    said = capsys.readouterr().err
    assert "thesis.docx" in said
    assert "exports/" in said


@pytest.mark.parametrize("name", ["", " ", "run/.", "..", "other/.."])
def test_a_name_that_says_nothing_deletes_nothing(trained, name, monkeypatch):
    run = trained()
    if not name.strip():
        monkeypatch.chdir(run.path.parent)
    assert (main(["delete", name]), run.status) == (1, "finished")


def test_a_copy_beside_the_notebook_is_not_taken_for_the_run_of_its_name(trained, capsys):
    run = trained()
    shutil.copytree(run.path, "run")
    assert main(["delete", "run"]) == 1
    assert "none was deleted" in capsys.readouterr().err


def test_through_a_link_on_drive_the_run_goes_whole_and_nothing_else_is_emptied(trained):
    run, link = trained(output="MyDrive/runs"), Path("shortcut")
    link.symlink_to(run.path)
    remove_folder(link)
    assert (link.exists(), run.generate("sky?", max_new_tokens=1) is not None) == (False, True)
    link.symlink_to(run.path)
    assert main(["delete", "./shortcut"]) == 0
    assert (run.path.exists(), link.is_symlink()) == (False, False)


def test_a_deleted_run_says_so_also_once_its_cell_has_trained_again(trained, shell, capsys):
    shell.push({"run": (run := trained())})
    run.delete()
    with pytest.raises(ftmagic.FtmagicError, match="No run is named"):
        shell.run_line_magic("finetune", "attach run")
    assert trained().path == run.path
    assert (run.status, repr(run)[:7], "Finished" in run._repr_html_()) == (
        "deleted",
        "DELETED",
        False,
    )
    for use in (run.wait, run.resume, run.delete, run.compare, lambda: run.scores):
        with pytest.raises(ftmagic.FtmagicError, match="deleted or moved"):
            use()


def test_next_steps_name_only_what_holds_this_run(trained, shell):
    first, second = trained(), trained(seed=1)
    label = f"run/{first.path.name}"
    shell.push({"run": second})
    assert f'ftmagic.open_run("{label}").compare()' in repr(first)
    shell.push({"best": first})
    assert ("best.compare()" in repr(first), " run." in repr(first)) == (True, False)
    line = next(each for each in repr(first).splitlines() if "%finetune export" in each)
    assert shell.run_cell(line.strip()).result.run == label
