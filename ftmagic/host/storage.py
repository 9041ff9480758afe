"""Where runs are kept when the recipe does not say."""

import tempfile
from pathlib import Path

from ftmagic.records.facts import RuntimeName

_FOLDER = "ftmagic-runs"
_PREFERRED = {
    # Never the working directory: that is /Workspace, which caps a file at 500 MB.
    "databricks": ("/local_disk0", tempfile.gettempdir()),
    "colab": ("/content/drive/MyDrive", "/content"),
    "kaggle": ("/kaggle/working",),
    "local": (),
}


def default_output(runtime: RuntimeName) -> Path:
    existing = (path for path in map(Path, _PREFERRED[runtime]) if path.is_dir())
    return next(existing, Path.cwd()) / _FOLDER
