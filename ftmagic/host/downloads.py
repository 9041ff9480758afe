"""What a killed download leaves in the Hub's cache."""

from contextlib import suppress
from pathlib import Path

from filelock import FileLock


def remove_stranded(repository: Path) -> None:
    """The Hub's client names each partial file anew, and so never resumes or removes one.

    Before version 1 it has one name, without the second dot, and does resume it.
    """
    for partial in repository.glob("blobs/*.*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{partial.name.split('.')[0]}.lock"
        # A living download holds it, and a killed one until its last thread has gone.
        with suppress(OSError), FileLock(lock, timeout=2):
            partial.unlink()
