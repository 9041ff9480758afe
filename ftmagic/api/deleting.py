"""`run.delete()`: removing the files that a run wrote, and no others."""

from contextlib import suppress
from pathlib import Path

from ftmagic.api.views.blocks import Verdict
from ftmagic.api.views.rendering import Note
from ftmagic.messages import FtmagicError, code, size
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.files import remove_empty_folders, remove_file
from ftmagic.records.folder import ADAPTER_WEIGHTS, THRESHOLD_FILES, WHOLE_WEIGHTS
from ftmagic.runs.held_model import release_held_model
from ftmagic.runs.watch import Watch

_HEX = "[0-9a-f]"
# As in docs/run-folder.md. A run may have been copied into a folder that has a `data` of its own.
_OWN_FILES = (
    "data/train.jsonl", "data/eval.jsonl", "data/earlier-rows.bin", f"data/images/{_HEX * 32}-*",
    "start/adapter_config.json", f"start/{ADAPTER_WEIGHTS}", f"start/{WHOLE_WEIGHTS}",
    f"bases/{_HEX * 16}", f"mlflow/{_HEX * 12}-*", "tensorboard/**/events.out.tfevents.*",
    "chat_template.jinja", "earlier-runs.json", "reward-values.json", "history.json", "scores.json",
    "task.json", "data/eval-rows.json", "attempts/[0-9][0-9][0-9]*/**/*",
    "rungs/[0-9][0-9]/*", "calibrations/adapter.json", "calibrations/attempts-*.json",
    THRESHOLD_FILES, "run.json",
)  # fmt: skip


def delete(watch: Watch) -> Note:
    label, link = watch.folder.label, watch.folder.path
    watch.refresh()
    if watch.state.status == "running":
        message = f"`{label}` is running, so it is not deleted."
        raise FtmagicError(message, "Call its `stop()` first.")
    release_held_model()
    root = link.resolve()
    files = _own_files(root)
    freed = sum(path.lstat().st_size for path in files)
    try:
        for path in files:
            remove_file(path)
    except OSError as error:
        message = f"`{error.filename}` cannot be deleted: {error.strerror}."
        raise FtmagicError(message, "Check your right to write there.") from None
    for name in {pattern.partition("/")[0] for pattern in (*_OWN_FILES, "adapter", "exports")}:
        remove_empty_folders(root / name)
    kept = sorted(f"{each.name}/" if each.is_dir() else each.name for each in root.iterdir())
    if not kept:
        _remove_the_folder(link, watch.manifest.name)
    verdict = Verdict("ok", "Deleted", f"`{label}`, which took {size(freed)}.")
    stays = f"{code(kept)} in `{root}`, since exports and your own files are never deleted"
    return Note(verdict, rows=[("Kept", stays)] if kept else [])


def _own_files(root: Path) -> list[Path]:
    """What ftmagic wrote, with `run.json` last. A folder behind a link is not the run's."""
    named = [path for pattern in _OWN_FILES for path in sorted(root.glob(pattern))]
    files = [*Checkpoint(root / "adapter").files(), *named]
    return [path for path in files if path.is_file() and path.parent.resolve() == path.parent]


def _remove_the_folder(path: Path, name: str) -> None:
    with suppress(OSError):  # it is a mount, or other runs have its name
        path.resolve().rmdir()
        if path.is_symlink():
            path.unlink()
        if path.parent.name == name:
            path.parent.rmdir()
