"""A run that was copied, moved or damaged loses no work, and never passes for whole."""

import errno
import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ftmagic
from ftmagic.records.folder import Process
from ftmagic.runs.migration import _fingerprint
from ftmagic.runs.user_code import Contents, PackedCode
from ftmagic.ui.cli import main
from ftmagic.ui.form.draft import open_draft
from tests.support import forks
from tests.support.reports import complaints, errors, finding
from tests.support.runs import failing, outcome, paused, state_of, whole_steps

KEYS = {"max_steps": 7, "batch_size": 3, "learning_rate": 3e-3, "eval_data": 0.25, "save_every": 2}
WEIGHTS = "adapter_model.safetensors"


def remove(run, pattern):
    paths = list(run.path.glob(pattern))
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut_short(run, pattern):
    (path,) = run.path.glob(pattern)
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-3]))


def killed(recipe, forked, **keys):
    forked.faults = [(forks.kill_at, "list", 3)]
    run = failing(recipe(**KEYS, **keys))
    assert whole_steps(run) == [4, 2]
    return run


@pytest.mark.slow
def test_a_killed_run_resumes_whatever_a_copy_lost(recipe, forked, monkeypatch):
    unbroken, first = outcome(ftmagic.train(recipe(**KEYS), "whole")), killed(recipe, forked)
    shutil.copytree(first.path, "kept")
    monkeypatch.setattr("ftmagic.runs.watch._LAUNCH_SECONDS", 0)
    for damage in (
        [(remove, "attempts/001/events")],
        [(remove, "attempts/001/request.json"), (cut_short, "data/train.jsonl")],
        [(remove, "attempts/001/events/0000?[2468].json"), (remove, "run.json")],
        [(remove, "attempts/001/[erw]*"), (remove, "data")],
    ):
        shutil.rmtree(first.path)
        shutil.copytree("kept", first.path)
        for harm, pattern in damage:
            harm(first, pattern)
        run = ftmagic.train(recipe(**KEYS))
        assert (run.path, state_of(run).began_after, outcome(run)) == (first.path, 4, unbroken)
        assert finding(run.report, "run-restored").level == "fixed"


def test_a_run_whose_events_cannot_be_read_is_not_begun_again(recipe, forked, capsys):
    run = killed(recipe, forked)
    (segment := run.path / "attempts/001/events/000002.json").write_text('[{"kind": "new"}]')
    for call in (lambda: ftmagic.train(recipe(**KEYS)), lambda: ftmagic.open_run("run")):
        with pytest.raises(ftmagic.FtmagicError, match="Upgrade ftmagic"):
            call()
    capsys.readouterr()
    assert main(["runs"]) == 0
    assert segment.name in capsys.readouterr().out
    segment.unlink()
    assert state_of(ftmagic.train(recipe(**KEYS))).began_after == 4


@pytest.mark.usefixtures("in_process")
def test_a_finished_run_opens_without_its_attempts(recipe, monkeypatch):
    first = ftmagic.train(recipe(**KEYS))
    expected = outcome(first), first.report.settings
    remove(first, "attempts")
    cut_short(first, "data/train.jsonl")
    monkeypatch.setattr("ftmagic.runs.watch._LAUNCH_SECONDS", 0)
    run = ftmagic.open_run("run")
    assert (run.status, outcome(run), run.report.settings) == ("finished", *expected)
    for call in (run.compare, lambda: run.export("script")):
        with pytest.raises(ftmagic.FtmagicError, match="copy of its rows"):
            call()
    assert ftmagic.train(recipe(**KEYS)).path == run.path
    assert not list(run.path.glob("attempts/*"))
    assert len(run.compare()) == 4


@pytest.mark.usefixtures("in_process")
def test_a_damaged_adapter_is_used_for_nothing(recipe):
    run = ftmagic.train(recipe())
    run.generate(["a"], max_new_tokens=1)
    whole = (weights := run.adapter / WEIGHTS).read_bytes()
    for damaged in (whole[:-2000] + bytes(2000), whole[:-2000]):
        weights.write_bytes(damaged)
        for use in (
            lambda: run.export("merged"),
            lambda: run.generate(["a"]),
            lambda: ftmagic.train(recipe(model=run), "next"),
        ):
            with pytest.raises(ftmagic.FtmagicError, match=f"damaged.*`{WEIGHTS}`"):
                use()
    again = ftmagic.train(recipe())
    assert complaints(again.report) == ["adapter-damaged"]
    assert (again.adapter / WEIGHTS).read_bytes() == whole
    (again.adapter / "README.md").write_text("Mine.")
    assert again.generate(["a"], max_new_tokens=1)


@pytest.mark.usefixtures("in_process")
def test_weights_that_do_not_fit_are_refused(recipe, tiny_model):
    run = ftmagic.train(recipe(max_steps=1))
    tensors = load_file(weights := run.adapter / WEIGHTS)
    tensors = {name: each.clone() for name, each in tensors.items()}
    first, *others = tensors
    (run.adapter / "whole.json").unlink()
    for changed, words in (
        ({name: tensors[name] for name in others}, "1 tensor missing"),
        (tensors | {first.replace(".0.", ".9."): tensors[first].clone()}, "without a place"),
        (tensors | {first: torch.zeros(3, 3)}, "size mismatch"),
    ):
        save_file(changed, weights)
        for use in (run.load, lambda: ftmagic.train(recipe(model=run), "next")):
            with pytest.raises(ftmagic.FtmagicError, match=f"do not fit.*{words}"):
                use()

    whole = ftmagic.train(recipe(max_steps=1, lora="none"), "whole")
    (whole.adapter / "whole.json").unlink()
    tensors = load_file(weights := whole.adapter / "model.safetensors")
    kept = {name: each.clone() for name, each in tensors.items() if "layers.1.mlp" not in name}
    save_file(kept, weights, {"format": "pt"})
    for use in (whole.load, lambda: ftmagic.train(recipe(model=whole), "later")):
        with pytest.raises(ftmagic.FtmagicError, match="3 tensors missing"):
            use()


def as_release_0_1_stored_it(run, asked):
    """It took the digest of each of the base's files that had one of a few endings."""
    from ftmagic.data.snapshot import write_snapshot
    from ftmagic.records.folder import RunFolder

    manifest, digest = json.loads((run.path / "run.json").read_text()), hashlib.sha256()
    for path in sorted(Path("base").iterdir()):
        digest.update(f"{path.name} {path.stat().st_size}".encode() + path.read_bytes())
    rows = write_snapshot(asked, RunFolder(Path("rows")), lambda done: None)[1]
    changes = {"format": 1, "model_digest": digest.hexdigest()}
    manifest["experiment"]["defaults"] = 2
    (run.path / "run.json").write_text(json.dumps(manifest | changes))
    key = _fingerprint(RunFolder(run.path), asked, Contents(rows, PackedCode(), ""), None)
    assert key != manifest["fingerprint"]
    changes["fingerprint"] = key
    (run.path / "run.json").write_text(json.dumps(manifest | changes))


@pytest.mark.parametrize("is_older", [False, True])
def test_a_base_is_the_same_wherever_it_lies(recipe, forked, tiny_model, monkeypatch, is_older):
    shutil.copytree(tiny_model, "project/base")
    Path("project/base/all_results.json").write_text("{}")
    monkeypatch.chdir("project")
    first = killed(recipe, forked, model=str(Path("base").absolute()))
    if is_older:
        as_release_0_1_stored_it(first, recipe(**KEYS, model="base"))
    monkeypatch.chdir("..")
    Path("project").rename("moved")
    Path("moved/base/notes.txt").write_text("mine")
    adapter = ftmagic.open_run("moved/ftmagic-runs/run").export("adapter")
    config = json.loads((adapter.path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(Path("moved/base").absolute())

    monkeypatch.chdir("moved")
    draft = open_draft("run", {})
    assert draft.get("model") == str(Path("base").absolute())
    Path("base").rename("elsewhere")
    with pytest.raises(ftmagic.FtmagicError, match="If it has moved, say where"):
        ftmagic.open_run("run").export("merged")
    with pytest.raises(ftmagic.FtmagicError, match="does not hold the base"):
        ftmagic.open_run("run", model=adapter)
    assert main(["export", "run", "adapter", "--model", "elsewhere"]) == 0
    assert ftmagic.open_run("run").generate(["a"], max_new_tokens=1)
    Path("elsewhere").rename("again")
    run = ftmagic.train(recipe(**KEYS, model="again"))
    assert (run.path.name, state_of(run).began_after) == (first.path.name, 4)


@pytest.mark.parametrize("most_bytes", [2_000, 100_000, 400_000])
def test_a_limit_on_a_files_size_is_named(recipe, forked, most_bytes):
    forked.faults = [(forks.limit_file_size, most_bytes)]
    run = failing(recipe(**KEYS))
    assert errors(run.report) == ["output-unwritable"]
    assert "limit" in str(finding(run.report, "output-unwritable"))


@pytest.mark.parametrize(
    ("step", "status", "number"),
    [(5, "stopped", errno.EPERM), (7, "finished", errno.EPERM), (5, "stopped", errno.ENOENT)],
)
def test_a_worker_that_loses_its_folder_saves_to_local_disk(
    recipe, forked, monkeypatch, step, status, number
):
    unbroken = outcome(ftmagic.train(recipe(**KEYS), "whole"))
    output, go = Path("volume").absolute(), Path("go").absolute()
    forked.faults = [(forks.lose_access, output, str(go), number)]
    with monkeypatch.context() as patch:  # a background run on Databricks, whose kernel has gone
        patch.setenv("DATABRICKS_RUNTIME_VERSION", "17.3")
        patch.setattr("ftmagic.host.storage._DATABRICKS_MOUNTS", (str(output),))
        patch.setattr("ftmagic.runs.start.identify", lambda pid: Process(pid=pid, started=-99))
        first = paused(forked, recipe(**KEYS, output=output, tracking="none"), step)
    assert "only while the kernel" in finding(first.report, "output-lost").message
    go.touch()
    forked.started[-1].join(60)
    assert (first.status, len(first.history)) == (status, step)
    if status == "stopped":
        assert whole_steps(first)[0] == 5
        assert "saved its work to local disk" in finding(first.report, "output-lost").message
    assert outcome(ftmagic.train(recipe(**KEYS, output=output))) == unbroken
    scratch = json.loads((first.path / "attempts/001/request.json").read_text())["scratch"]
    assert not os.path.exists(f"{scratch}-unsent")  # noqa: PTH110
