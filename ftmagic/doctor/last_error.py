"""What a notebook still knows about its last error: the cell, and the trainer that was running."""

import linecache
import sys
import traceback
from typing import TYPE_CHECKING

from ftmagic.host.diagnosis.memory import Load
from ftmagic.host.tensor_memory import storages_under

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell
    from transformers import Trainer


_CELLS_SEARCHED = 50


def last_error() -> BaseException | None:
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, BaseException) else None


def failing_cell(error: BaseException, shell: "InteractiveShell") -> str:
    """The innermost of the user's own code that the error passed through."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if frame.f_globals is shell.user_global_ns]
    return "".join(linecache.getlines(own[-1].f_code.co_filename)) if own else ""


def latest_cell_with(word: str, shell: "InteractiveShell") -> str:
    for cell in reversed(shell.history_manager.input_hist_raw[-_CELLS_SEARCHED:]):
        first_line, _, body = cell.lstrip().partition("\n")
        if word in cell and "explain" not in first_line:
            is_guarded = first_line.startswith("%%finetune")
            return "\n" + shell.transform_cell(body) if is_guarded else shell.transform_cell(cell)  # type: ignore[no-any-return]
    return ""


def failing_load(error: BaseException) -> Load | None:
    if not (module := sys.modules.get("transformers.trainer")):
        return None
    selves = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    trainer = next((each for each in selves if isinstance(each, module.Trainer)), None)
    return load_of(trainer) if hasattr(trainer, "model_wrapped") else None


def load_of(trainer: "Trainer") -> Load:
    model = trainer.model
    return Load(
        weight_bytes=sum(storages_under(p.data for p in model.parameters()).values()),
        rows=trainer.args.per_device_train_batch_size,
        accumulation=trainer.args.gradient_accumulation_steps,
        checkpointing=bool(trainer.args.gradient_checkpointing)
        or any(getattr(each, "gradient_checkpointing", False) for each in model.modules()),
        quantized=bool(getattr(model, "is_quantized", False)),
    )
