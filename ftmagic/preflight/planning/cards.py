"""GPUs that can be planned for without having one, and models that suit a device's memory."""

import re
from dataclasses import dataclass

from ftmagic.messages import FtmagicError, code, shortened
from ftmagic.records.facts import Device
from ftmagic.records.host import Host

# What a process takes for CUDA itself, before any tensor.
_CONTEXT_GIB = 0.5

# Chat models under Apache-2.0 that need no token, with the GiB of a card that has room for their
# 4-bit weights and for rows of a few thousand tokens. None is for a CPU, where time is the limit.
_MODELS = (
    ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", None),
    ("Qwen/Qwen3-0.6B", None),
    ("Qwen/Qwen3-1.7B", 5),
    ("Qwen/Qwen3-4B-Instruct-2507", 10),
    ("Qwen/Qwen3.5-9B", 14),
    ("openai/gpt-oss-20b", 21),
    ("Qwen/Qwen3.6-27B", 39),
)
_SEEING = (
    ("HuggingFaceTB/SmolVLM-256M-Instruct", None),
    ("HuggingFaceTB/SmolVLM-500M-Instruct", None),
    ("Qwen/Qwen3-VL-2B-Instruct", None),
    ("Qwen/Qwen3-VL-4B-Instruct", 10),
    ("Qwen/Qwen3-VL-8B-Instruct", 14),
)
_IN_TRANSFORMERS_4 = {"Qwen/Qwen3.5-9B": "Qwen/Qwen3-8B", "Qwen/Qwen3.6-27B": "Qwen/Qwen3-32B"}
_REMARKS = ("the quickest", "a good balance", "the most able, and the slowest")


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


@dataclass(frozen=True)
class Suggestion:
    model: str
    remark: str

    @property
    def was_run(self) -> bool:
        """Whether the model was run with its real weights.

        Of the others, a tiny copy of the family is tested.
        """
        return self.model.startswith(("HuggingFaceTB/SmolLM2", "HuggingFaceTB/SmolVLM-256M"))


def suggest_models(host: Host, *, sees: bool = False) -> list[Suggestion]:
    """The first is the one to start with."""
    gib = (host.gpu_bytes or 0) / 2**30
    models = _SEEING if sees else _MODELS
    fitting = [model for model, needs in models if gib >= (needs or 0)][-len(_REMARKS) :]
    if (host.versions.get("transformers") or "").startswith("4."):
        fitting = [_IN_TRANSFORMERS_4.get(model, model) for model in fitting]
    quick, balanced, able = map(Suggestion, fitting, _REMARKS)
    return [balanced, quick, able] if host.gpus else [quick, balanced, able]
