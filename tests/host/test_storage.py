"""What each host's file systems allow, from their documentation. Nothing is written to them."""

import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from filelock import FileLock

import ftmagic
from ftmagic.host import storage
from ftmagic.host.helper import child_environment
from ftmagic.host.scratch import keep_log_and_clean_up, make_scratch, note_download
from ftmagic.preflight.checks import run_checks
from ftmagic.records.files import files_under
from ftmagic.records.host import Runtime
from tests.support.recorded import healthy_facts
from tests.support.recorded import recipe as recorded_recipe
from tests.support.reports import finding


def said_of(path, id, runtime, **model):
    facts = healthy_facts(host={"runtime": runtime}, model=model)
    place = storage.survey_storage(Path(path), runtime.name).model_copy(update={"refuses": None})
    findings = run_checks(facts.model_copy(update={"storage": place}), recorded_recipe())
    return next(each for each in findings if each.id == id)


@pytest.mark.parametrize(
    ("path", "runtime", "mounts", "words"),
    [
        ("/content/drive/MyDrive/a", {"name": "colab"}, ["/content/drive"], "outlives"),
        ("/content/gdrive/MyDrive/a", {"name": "colab"}, ["/content/gdrive"], "outlives"),
        ("/content/drive/MyDrive/a", {"name": "colab"}, ["/", "/content"], "not mounted"),
        ("/gcs/bucket", {"name": "colab"}, ["/"], "own disk"),
        ("/Volumes/a/b/c", {"name": "colab"}, ["/"], "own disk"),
        ("/kaggle/working/a", {"name": "kaggle", "job": False}, [], "Persistence"),
        ("/kaggle/working/a", {"name": "kaggle", "job": True}, [], "version's output"),
    ],
)
def test_only_what_is_really_kept_outlives_the_session(monkeypatch, path, runtime, mounts, words):
    monkeypatch.setattr(os.path, "ismount", lambda each: str(each) in mounts)
    said = said_of(path, "ephemeral-output", Runtime(**runtime))
    assert words in said.message
    assert (said.level == "ok") == (words in ("outlives", "version's output"))


def test_checkpoints_that_the_workspace_cannot_hold_are_refused():
    large = {"adapter_parameters": 160_000_000}
    levels = [
        said_of(path, "output-unwritable", Runtime(name="databricks"), **model).level
        for path, model in (("/Workspace/a", large), ("/Workspace/a", {}), ("/Volumes/a", large))
    ]
    assert levels == ["error", "ok", "ok"]


def test_a_local_disk_that_cannot_be_written_is_passed_over(tmp_path, monkeypatch):
    places = [tmp_path / "local_disk0", tmp_path / "tmp"]
    for each in places:
        each.mkdir()
    monkeypatch.setitem(storage._PREFERRED, "databricks", places)
    assert storage.default_output("databricks").parent == places[0]
    monkeypatch.setattr(os, "access", lambda path, mode: path != places[0])
    assert storage.default_output("databricks").parent == places[1]


@pytest.mark.usefixtures("in_process")
def test_drives_trash_gets_only_empty_files(recipe, monkeypatch):
    unlink, trash = os.unlink, []

    def to_the_trash(path, *, dir_fd=None):
        if "MyDrive" in (os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd else str(path)):  # noqa: PTH115
            trash.append(os.stat(path, dir_fd=dir_fd).st_size)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "unlink", to_the_trash)
    ftmagic.train(recipe(output="drive/MyDrive", save_every=1))
    assert len(trash) > 20
    assert sum(trash) == 0


@pytest.mark.usefixtures("in_process")
def test_on_kaggle_a_run_leaves_few_files(recipe, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    keys = {"output": "working", "max_steps": 30, "save_every": 1}
    with pytest.raises(ftmagic.RunError, match="goes when the machine does"):  # as in any job
        ftmagic.train(recipe(**keys), "lost")
    run = ftmagic.train(recipe(**keys, ignore=["ephemeral-output"]))
    assert len(files_under(run.path / "attempts")) < 10
    assert len(ftmagic.open_run(run.path).history) == 30


def test_a_colab_secret_that_is_added_later_is_found(monkeypatch):
    secrets, userdata = {}, ModuleType("google.colab.userdata")
    userdata.get, userdata.SecretNotFoundError = secrets.__getitem__, KeyError
    userdata.NotebookAccessError = PermissionError
    modules = {"google.colab": SimpleNamespace(userdata=userdata)}
    for name, module in (modules | {"google.colab.errors": SimpleNamespace(Error=OSError)}).items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
    monkeypatch.setattr("huggingface_hub.utils._auth.is_google_colab", lambda: True)
    monkeypatch.setattr("huggingface_hub.utils._auth._GOOGLE_COLAB_SECRET", None)
    assert "HF_TOKEN" not in child_environment(None)
    for secrets["HF_TOKEN"] in ("added", "replaced"):
        assert child_environment(None)["HF_TOKEN"] == secrets["HF_TOKEN"]


@pytest.mark.usefixtures("in_process")
def test_a_pyarrow_that_was_replaced_asks_for_a_restart(recipe, shell, monkeypatch, capsys):
    monkeypatch.setattr("pyarrow.__version__", "18.1.0")
    shell.run_cell("%reload_ext ftmagic").raise_error()
    assert "pyarrow 18.1.0 (now" in capsys.readouterr().err
    assert "Restart" in finding(ftmagic.plan(recipe()), "notebook-install-broken").message
    Path("rows.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)  # whose binary would not match
    with pytest.raises(ftmagic.FtmagicError, match="Restart the kernel"):
        ftmagic.plan(recipe(data="rows.parquet"))


def test_only_partial_downloads_that_no_one_will_finish_are_removed(tmp_path):
    blobs, locks = tmp_path / "models--a--b/blobs", tmp_path / ".locks/models--a--b"
    kept = {"whole", "resumable.incomplete", "busy.12345678.incomplete"}
    blobs.mkdir(parents=True)
    for name in (*kept, "killed.12345678.incomplete"):
        (blobs / name).touch()
    note_download(scratch := make_scratch(), blobs.parent)
    with FileLock(locks / "busy.lock"):
        keep_log_and_clean_up(scratch, tmp_path / "worker.log")
    assert {path.name for path in blobs.iterdir()} == kept
