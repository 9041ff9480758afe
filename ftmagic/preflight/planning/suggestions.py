"""A few models to start from, by the memory that there is to tune them in."""

from dataclasses import dataclass

from ftmagic.records.host import Host


@dataclass(frozen=True)
class Suggestion:
    model: str
    remark: str

    @property
    def was_run(self) -> bool:
        """With its real weights. Of the others, a tiny copy of the family is tested."""
        return self.model.startswith(("HuggingFaceTB/SmolLM2", "HuggingFaceTB/SmolVLM-256M"))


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


def suggest_models(host: Host, *, sees: bool = False) -> list[Suggestion]:
    """The first is the one to start with."""
    gib = (host.gpu_bytes or 0) / 2**30
    models = _SEEING if sees else _MODELS
    fitting = [model for model, needs in models if gib >= (needs or 0)][-len(_REMARKS) :]
    if (host.versions.get("transformers") or "").startswith("4."):
        fitting = [_IN_TRANSFORMERS_4.get(model, model) for model in fitting]
    quick, balanced, able = map(Suggestion, fitting, _REMARKS)
    return [balanced, quick, able] if host.gpus else [quick, balanced, able]
