"""The user's rewards, metrics and callbacks, as a worker receives them."""

import pickle
import traceback
from pathlib import Path
from typing import Any

from ftmagic.host.scratch import code_in
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError, shortened


def receive_code(scratch: Path, key: str) -> dict[str, Any]:
    """The kernel that started this worker wrote them, to a folder that only its user can read."""
    path, received, noun = code_in(scratch), {}, key.removesuffix("s")
    for name, pickled in pickle.loads(path.read_bytes())[key].items() if path.exists() else ():
        try:
            received[name] = pickle.loads(pickled)
        except Exception as error:
            fix = "Install what it needs where the worker runs, or define that in the notebook."
            what = f"The {noun} `{name}` cannot be rebuilt in the worker"
            raise code_failure(noun, what, error, fix) from None
    return received


def code_failure(noun: str, what: str, error: Exception, fix: str) -> FtmagicError:
    trace = error.__traceback__ and error.__traceback__.tb_next
    return FtmagicError(
        scrubbed(f"{what}: {type(error).__name__}: {shortened(str(error), 300)}"),
        scrubbed(fix),
        id=f"{noun}-failed",
        evidence=scrubbed("".join(traceback.format_exception(type(error), error, trace)))[-3000:],
    )
