"""GPUs that can be planned for without having one, and models that suit a device's memory."""

import math
import re
from dataclasses import dataclass

from ftmagic.messages import FtmagicError, code, shortened
from ftmagic.records.facts import Device, Facts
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


# Dense 16-bit TFLOPS, from NVIDIA's data sheets.
_TERAFLOPS = {"T4": 65, "V100": 112, "V100-32GB": 112, "L4": 121, "A10G": 70, "RTX4090": 165}
_TERAFLOPS |= {"L40": 181, "A100": 312, "A100-80GB": 312, "H100": 756}
# At best and at worst: the share of that peak that training reaches, and the seconds that Python
# takes to launch one layer's kernels, which limits small batches. An H100 had 0.55 and 0.0045.
_UTILIZATION, _LAYER_SECONDS = (0.6, 0.1), (0.002, 0.006)
_FP32_SLOWDOWN, _EXPERTS_IN_USE = 8, 1 / 8


def estimated_seconds(facts: Facts) -> tuple[float, float] | None:
    """The least and the most time of the steps on a card that is not here."""
    plan, model, device = facts.plan, facts.model, facts.device
    if not (plan and model and device and device.is_imagined and plan.updates):
        return None
    peak = next(1e12 * _TERAFLOPS[key] for key, card in CARDS.items() if card.name == device.name)
    peak /= _FP32_SLOWDOWN if plan.precision == "fp32" else 1
    active = model.parameters - model.idle_parameters
    active -= int((1 - _EXPERTS_IN_USE) * model.expert_parameters)
    # Forward and backward, the weights' own gradients, and a checkpointed layer's second forward.
    passes = 2 + (not model.adapter_parameters) + len(plan.checkpointed) / max(model.layers, 1)
    length = facts.data.max_length if facts.data else 0
    tokens = (plan.tokens_per_update or plan.batch_size * length) / plan.processes
    calls = passes * math.ceil(tokens / plan.micro_batch_tokens)
    calls += tokens / plan.sampled_at_once if plan.sampled_at_once else 0  # one a sampled token
    least, most = (
        plan.updates
        * max(2 * active * passes * tokens / (share * peak), calls * model.layers * wait)
        for share, wait in zip(_UTILIZATION, _LAYER_SECONDS, strict=True)
    )
    return least, most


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
