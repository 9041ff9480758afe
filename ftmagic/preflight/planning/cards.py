"""GPUs that can be planned for without having one."""

import re

from ftmagic.messages import FtmagicError, code, shortened
from ftmagic.records.facts import Device

# What a process takes for CUDA itself, before any tensor.
_CONTEXT_GIB = 0.5


def _card(name: str, capability: tuple[int, int], gib: float) -> Device:
    total, free = (round(each * 2**30) for each in (gib, gib - _CONTEXT_GIB))
    return Device(
        kind="cuda",
        name=name,
        capability=capability,
        total_bytes=total,
        free_bytes=free,
        is_imagined=True,
    )


# Memory as CUDA reports it, which is less than the name says. A plain name is the smaller card.
CARDS = {
    "T4": _card("T4", (7, 5), 14.6),
    "V100": _card("V100 16 GB", (7, 0), 15.8),
    "V100-32GB": _card("V100 32 GB", (7, 0), 31.7),
    "L4": _card("L4", (8, 9), 22.0),
    "A10G": _card("A10G", (8, 6), 22.0),
    "RTX4090": _card("RTX 4090", (8, 9), 23.6),
    "L40": _card("L40", (8, 9), 44.3),
    "A100": _card("A100 40 GB", (8, 0), 39.4),
    "A100-80GB": _card("A100 80 GB", (8, 0), 79.1),
    "H100": _card("H100 80 GB", (9, 0), 79.1),
}


def card_named(name: str) -> Device:
    for key, card in CARDS.items():
        if _folded(name) in (_folded(key), _folded(card.name)):
            return card
    raise FtmagicError(
        f"`{shortened(name)}` is not a GPU that can be planned for.",
        f"Choose {code(CARDS, 'or')}; for another, take the nearest and set `memory_limit`.",
    )


def _folded(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|gb$|[\W_]", "", name.lower())
