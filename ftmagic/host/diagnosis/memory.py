"""Out of memory: what the message's figures say, and what would fit."""

import re
from dataclasses import dataclass

from ftmagic.messages import Finding, size

LESS_MEMORY = (
    "Set a lower `memory_limit` and leave `checkpointing` on `auto`, which keeps the rows of each "
    "step. If that is not enough, lower `max_length` or choose a smaller model."
)

_SIGNS = re.compile(
    r"out of memory|OutOfMemoryError|can't allocate memory|\bMemoryError|STATUS_ALLOC_FAILED"
)
_AMOUNT = r"(\d[\d.]{0,20} (?:bytes|[KMGT]iB))"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# torch changed its wording in 2.1, and spelt one word two ways since.
_FIGURES = {
    "asked": rf"[Tt]ried to allocate {_AMOUNT}",
    "total": rf"total capaci?ty of {_AMOUNT}|{_AMOUNT} total capacity",
    "free": rf"of which {_AMOUNT} is free|{_AMOUNT} free",
    "tensors": rf"{_AMOUNT} is allocated by PyTorch|{_AMOUNT} already allocated",
    "unused": rf"{_AMOUNT} is reserved by PyTorch but unallocated",
    "reserved": rf"{_AMOUNT} reserved in total",
}
# What CUDA itself takes in a process, at most.
_CONTEXT_BYTES = 2**30
# For each parameter, as NF4 with a 16-bit head and LoRA's state; and room for a short step.
_QLORA_BYTES, _STEP_BYTES = 0.85, 3 * 2**30


@dataclass(frozen=True)
class Load:
    """What the trainer that failed was asked to hold."""

    weight_bytes: int
    rows: int
    accumulation: int
    checkpointing: bool
    quantized: bool


def explain_memory(text: str, load: Load | None, in_recipe: bool) -> Finding | None:
    if not _SIGNS.search(text):
        return None
    figures = _figures(text)
    if not {"asked", "total", "free", "tensors"} <= figures.keys():
        when = f" when it asked for {size(figures['asked'])}" if "asked" in figures else ""
        fix = LESS_MEMORY if in_recipe else _smaller_step(load, share=0.5)
        return _finding(f"Memory ran out{when}. The message does not say what held it.", fix)
    asked, total, free, tensors = (figures[name] for name in ("asked", "total", "free", "tensors"))
    unused = figures.get("unused", figures.get("reserved", tensors) - tensors)
    others = total - free - tensors - unused
    short = max(asked - free, 0)
    message = (
        f"The GPU has {size(total)}, and this process's tensors held {size(tensors)}. The next "
        f"needed {size(asked)}, with {size(free)} free: at least {size(short)} too little."
    )
    cures = []
    if others > max(_CONTEXT_BYTES, short) + _CONTEXT_BYTES / 2:
        message += f" {size(others)} is held outside this process's tensors."
        cures.append("First end the other notebooks or jobs on this GPU; `nvidia-smi` lists them.")
    elif unused > asked:
        message += f" {size(unused)} was reserved but in pieces too small to use."
        cures.append(
            "That would be enough if it could be joined: restart, and set "
            "`PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True` before importing torch."
        )
    # The step had not reached its peak, so its need is at least this.
    weights = load.weight_bytes if load else 0
    share = (tensors + unused + free - weights) / max(tensors + asked - weights, 1)
    cures.append(LESS_MEMORY if in_recipe else _smaller_step(load, share))
    if total > _STEP_BYTES:
        billions = (total - _STEP_BYTES) / _QLORA_BYTES / 1e9
        cures.append(f"In 4 bits and on short rows, this card trains up to about {billions:.0f}B.")
    if not in_recipe:
        cures.append("Run `%finetune free` before the next try: this error still holds the memory.")
    return _finding(message, " ".join(cures))


def _finding(message: str, fix: str) -> Finding:
    return Finding(id="out-of-memory", level="error", message=message, fix=fix)


def _figures(text: str) -> dict[str, int]:
    found = {name: re.search(pattern, text) for name, pattern in _FIGURES.items()}
    amounts = {name: each[each.lastindex or 1].split() for name, each in found.items() if each}
    return {
        name: round(float(number) * _UNITS[unit])
        for name, (number, unit) in amounts.items()
        if number.count(".") < 2
    }


def _smaller_step(load: Load | None, share: float) -> str:
    """`share` is the most of the failed step that can fit."""
    if load is None:
        return (
            f"Divide `per_device_train_batch_size` by {max(2, round(1 / max(share, 0.01) + 0.5))} "
            "or more, multiply `gradient_accumulation_steps` by the same, and turn checkpointing "
            "on. Neither changes what is learnt."
        )
    cures = []
    if not load.checkpointing:
        cures.append("Turn checkpointing on, which usually saves most of a step's activations.")
    if load.rows > 1:
        most = max(1, min(load.rows // 2, int(load.rows * share)))
        rows = max(count for count in range(1, most + 1) if load.rows % count == 0)
        cures.append(
            f"`per_device_train_batch_size={rows}, gradient_accumulation_steps="
            f"{load.accumulation * load.rows // rows}` keeps the batch, and is the next to try."
        )
    if not load.quantized:
        cures.append(f"The weights take {size(load.weight_bytes)}; 4 bits would save most of that.")
    return " ".join(cures) or "One row at a time does not fit: lower `max_length`."
