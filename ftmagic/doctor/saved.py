"""The checkpoint that `train()` is asked to resume from."""

import json
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ftmagic.records.trainer import SavedCheckpoint

if TYPE_CHECKING:
    from transformers import Trainer


def read_checkpoint(trainer: "Trainer", asked: object) -> SavedCheckpoint | None:
    if not asked or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None  # those have files of their own
    beside = Path(trainer.args.output_dir) if asked is True else Path(str(asked)).parent
    numbered = (p for p in beside.glob("checkpoint-*") if p.name.partition("-")[2].isdecimal())
    newest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    if asked is True and not newest_first:
        return None  # the trainer says so plainly
    path = newest_first[0] if asked is True else Path(str(asked))
    return SavedCheckpoint(
        path=str(path),
        lacks=_lacking(path),
        last_whole=next((str(each) for each in newest_first if not _lacking(each)), None),
        step=_state(path).get("global_step", 0),
        updates=_state(path).get("max_steps", 0),
    )


def _state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "trainer_state.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _lacking(folder: Path) -> list[str]:
    lacking = [] if _state(folder) else ["trainer_state.json"]
    # torch's files are zip archives, whose index stands at the end.
    for name in ("optimizer.pt", "scheduler.pt", "rng_state*.pth"):
        if not (paths := list(folder.glob(name))) or not all(map(zipfile.is_zipfile, paths)):
            lacking.append(name.replace("*", ""))
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt"):  # type: ignore[no-untyped-call,unused-ignore]
                pass
        except SafetensorError:
            lacking.append(path.name)
    return lacking
