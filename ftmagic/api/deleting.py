"""`run.delete()`: removing a run's folder."""

from contextlib import suppress

from ftmagic.api.result import release_held_model
from ftmagic.api.views.note import Note
from ftmagic.api.views.panel import Verdict
from ftmagic.records.errors import FtmagicError
from ftmagic.records.files import bytes_under, remove_folder
from ftmagic.records.wording import size
from ftmagic.runs.watch import Watch


def delete(watch: Watch) -> Note:
    folder = watch.folder
    if not folder.exists or folder.manifest().uid != watch.manifest.uid:
        raise FtmagicError(f"This run is no longer in `{folder.path}`.", "Nothing was deleted.")
    watch.refresh()
    if watch.state.status == "running":
        message = f"`{folder.label}` is running, so it is not deleted."
        raise FtmagicError(message, "Call its `stop()` first.")
    freed = bytes_under(folder.path)
    release_held_model()
    remove_folder(folder.path)
    if folder.path.exists():
        message = f"Not all of `{folder.path}` could be deleted."
        raise FtmagicError(message, "Check that it is no link, and your right to write there.")
    with suppress(OSError):  # other runs have its name
        if folder.path.parent.name == watch.manifest.name:
            folder.path.parent.rmdir()
    return Note(Verdict("ok", "Deleted", f"`{folder.label}`, which took {size(freed)}."))
