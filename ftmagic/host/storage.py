"""Where runs are kept, and what that place allows."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from ftmagic.records.files import is_on_drive
from ftmagic.records.host import RuntimeName, Storage

_FOLDER = "ftmagic-runs"
_PREFERRED = {
    # Never the working directory: that is /Workspace, which caps a file.
    "databricks": ("/local_disk0", tempfile.gettempdir()),
    "colab": ("/content/drive/MyDrive", "/content"),
    "kaggle": ("/kaggle/working",),
    "local": (),
}
_WORKSPACE, _WORKSPACE_FILE_BYTES = "/Workspace", 500 * 10**6
_DATABRICKS_MOUNTS = ("/Volumes", "/dbfs", _WORKSPACE)
_COLAB_MOUNTS = ("/content/drive", "/gcs")


def default_output(runtime: RuntimeName) -> Path:
    places = (Path(place, _FOLDER) for place in _PREFERRED[runtime] if Path(place).is_dir())
    return next((path for path in places if _is_writable(path)), Path.cwd() / _FOLDER)


def survey_storage(path: Path, runtime: RuntimeName, *, probe: bool = False) -> Storage:
    """With `probe`, try there what a stock trainer does when it saves."""
    path = path.expanduser().resolve()
    existing, on_databricks = _nearest_existing(path), runtime == "databricks"
    is_granted = on_databricks and any(map(path.is_relative_to, _DATABRICKS_MOUNTS))
    is_mount = is_granted or (runtime == "colab" and _is_mounted_on_colab(path))
    refuses = None if _is_writable(path) else "write"
    return Storage(
        path=str(path),
        lasting=runtime == "local" or is_mount,
        free_bytes=None if is_mount else shutil.disk_usage(existing).free,
        refuses=refuses or (_first_refusal(existing) if probe else None),
        largest_file=_WORKSPACE_FILE_BYTES
        if is_granted and path.is_relative_to(_WORKSPACE)
        else None,
        needs_the_kernel=is_granted,
    )


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110


def _is_writable(path: Path) -> bool:
    existing = _nearest_existing(path)
    return existing.is_dir() and os.access(existing, os.W_OK)


def _is_mounted_on_colab(path: Path) -> bool:
    """Without the mount, the same path is a plain folder on the machine's disk."""
    mounts = [each for each in (path, *path.parents) if os.path.ismount(each)]
    if is_on_drive(path):
        return any(each.parent != each and each != Path("/content") for each in mounts)
    return any(each.is_relative_to(root) for each in mounts for root in _COLAB_MOUNTS)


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
