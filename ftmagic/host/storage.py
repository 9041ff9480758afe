"""Where runs are kept, what that place allows, and why a file could not be written there."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ftmagic.messages import FtmagicError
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

IN_ANOTHER_OUTPUT = "Set `output` to a folder that has space and that you may write to."
IN_ANOTHER_TEMPORARY = "It is made there first, and `TMPDIR` names another folder."
_CURES = {
    errno.EFBIG: "Raise the limit on a file's size (`ulimit -f`), or use a disk that has none.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space there."),
}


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


@contextmanager
def writing(what: str, place: Path, otherwise: str) -> Iterator[None]:
    """`otherwise` says how to choose another place."""
    try:
        yield
    except FtmagicError:
        raise
    except Exception as error:
        # safetensors and tokenizers raise errors of their own, with the system's number inside.
        quoted = re.search(r"(?:os error|Errno) (\d+)", str(error))
        if not (number := getattr(error, "errno", None) or (quoted and int(quoted[1]))):
            raise
        raise FtmagicError(
            f"{what} cannot be written to `{place}`: {os.strerror(number)}.",
            f"{_CURES.get(number, '')} {otherwise}".lstrip(),
            id="output-unwritable",
        ) from None
