"""A delivery that fails or is killed at any point costs no file of the user's, and no rerun."""

import errno
import itertools
import shutil
from pathlib import Path

import pytest

from ftmagic.records import files
from ftmagic.records.files import Delivery

CONTENTS = {"config.json": b"{}", "model.safetensors": b"weights" * 9, "inner/code.py": b"pass"}


@pytest.fixture
def staged():
    for name, content in CONTENTS.items():
        files.write_once(Path("staged", name), content)
    return Path("staged")


def held(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in files.files_under(folder)}


def cut_off(place, staged, monkeypatch, at, *, is_killed, can_rename):
    """Whether the `at`-th copy or move failed. A copy then has half of its bytes."""
    steps, rename = itertools.count(), shutil.os.rename

    def copy(reader, writer):
        content = reader.read()
        if is_cut := next(steps) == at:
            content = content[: len(content) // 2]
        writer.write(content)
        if is_cut:
            raise OSError(errno.ENOSPC, "No space left on device")

    def move(source, target):
        if not can_rename:
            raise OSError(errno.ENOTSUP, "Operation not supported")
        if next(steps) == at:
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", copy)
        patch.setattr(shutil.os, "rename", move)
        if is_killed:  # so that nothing is cleaned up
            patch.setattr(Delivery, "_clear", lambda self: None)
            patch.setattr(files, "remove_empty_folders", lambda folder: None)
        try:
            place.deliver(staged)
        except (OSError, KeyboardInterrupt):
            return True
    return False


@pytest.mark.parametrize("name", ["", "model.safetensors"], ids=["a folder", "a file"])
@pytest.mark.parametrize("can_rename", [True, False])
@pytest.mark.parametrize("is_killed", [True, False])
def test_at_any_point(staged, monkeypatch, name, can_rename, is_killed):
    due = {key: each for key, each in CONTENTS.items() if name in ("", key)}
    for at in range(2 * len(due)):
        place = Delivery(Path(f"out{at}"), name)
        assert cut_off(place, staged, monkeypatch, at, is_killed=is_killed, can_rename=can_rename)
        assert is_killed or not place.folder.exists()
        assert held(place.folder).get("config.json") != b"{}"
        assert not place.is_taken()
        place.deliver(staged)
        assert (held(place.folder), place.is_taken()) == (due, True)


@pytest.mark.parametrize("is_killed", [True, False])
def test_what_the_user_saves_there_afterwards_is_theirs(staged, monkeypatch, is_killed):
    place = Delivery(Path("out"), "model.safetensors")
    assert cut_off(place, staged, monkeypatch, 1, is_killed=is_killed, can_rename=False)
    place.folder.mkdir(exist_ok=True)
    place.path.write_bytes(b"weights, edited")
    assert place.is_taken()
    with pytest.raises(FileExistsError):
        place.deliver(staged)
    assert held(place.folder) == {"model.safetensors": b"weights, edited"}


def test_a_failure_leaves_what_was_saved_beside_it_meanwhile(staged, monkeypatch):
    files.write_once(Path("out/thesis.docx"), b"theirs")
    assert cut_off(Delivery(Path("out")), staged, monkeypatch, 4, is_killed=False, can_rename=False)
    assert held(Path("out")) == {"thesis.docx": b"theirs"}
