"""An exception in the worker, as a finding."""

import errno
import traceback

import torch

from ftmagic.host.secrets import scrubbed
from ftmagic.recipe.trainer_keys import LESS_MEMORY
from ftmagic.records.findings import Finding


def explain_failure(error: Exception) -> Finding:
    text = scrubbed(str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        words in text for words in ("out of memory", "can't allocate memory")
    ):
        id, message, fix = "out-of-memory", "The device ran out of memory.", LESS_MEMORY
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        id, message = "output-unwritable", "A disk is full."
        fix = "Free some space, or set `output` to a folder on another disk."
    else:
        id, message = "worker-failed", f"The worker raised {type(error).__name__}: {text[:300]}"
        fix = "If the recipe has fields under `trainer`, try without them. Else report this trace."
        text = scrubbed("".join(traceback.format_exception(error)))
    return Finding(id=id, level="error", message=message, fix=fix, evidence=text[-6000:])
