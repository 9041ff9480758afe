"""Where runs are kept, and what that place allows."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ftmagic.records.host import RuntimeName, Storage

_FOLDER = "ftmagic-runs"
_PREFERRED = {
    # Never the working directory: that is /Workspace, which caps a file at 500 MB.
    "databricks": ("/local_disk0", tempfile.gettempdir()),
    "colab": ("/content/drive/MyDrive", "/content"),
    "kaggle": ("/kaggle/working",),
    "local": (),
}
_MOUNTS = ("/Volumes", "/dbfs", "/Workspace", "/content/drive")
_LASTING = {
    "databricks": _MOUNTS,
    "colab": (*_MOUNTS, "/gcs"),
    "kaggle": ("/kaggle/working",),
}


def default_output(runtime: RuntimeName) -> Path:
    existing = (path for path in map(Path, _PREFERRED[runtime]) if path.is_dir())
    return next(existing, Path.cwd()) / _FOLDER


def survey_storage(path: Path, runtime: RuntimeName, *, probe: bool = False) -> Storage:
    """With `probe`, try there what a stock trainer does when it saves."""
    path = path.expanduser().resolve()
    existing = next(each for each in (path, *path.parents) if each.exists())
    is_mount = runtime != "local" and any(map(path.is_relative_to, _MOUNTS))
    refuses = None if existing.is_dir() and os.access(existing, os.W_OK) else "write"
    return Storage(
        path=str(path),
        lasting=runtime == "local" or any(map(path.is_relative_to, _LASTING[runtime])),
        free_bytes=None if is_mount else shutil.disk_usage(existing).free,
        refuses=refuses or (_first_refusal(existing) if probe else None),
    )


def _first_refusal(folder: Path) -> str | None:
    file = folder / f".ftmagic-probe-{os.getpid()}"
    renamed = file.with_suffix(".renamed")
    try:
        for operation, mode in (("write", "wb"), ("append", "ab"), ("seek", "r+b")):  # noqa: B007
            with file.open(mode) as handle:
                handle.write(b"probe")
        operation = "rename"
        file.rename(renamed)
    except OSError:
        return operation
    finally:
        for each in (file, renamed):
            with suppress(OSError):
                each.unlink()
    return None
