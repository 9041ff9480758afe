"""Why the kernel could not write a file, and the cure."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ftmagic.messages import FtmagicError

IN_ANOTHER_OUTPUT = "Set `output` to a folder that has space and that you may write to."
IN_ANOTHER_TEMPORARY = "It is made there first, and `TMPDIR` names another folder."
_CURES = {
    errno.EFBIG: "Raise the limit on a file's size (`ulimit -f`), or use a disk that has none.",
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space there."),
}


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
