"""What is known of each method without torch. Its trainer is in `training/methods`."""

from dataclasses import dataclass, field
from typing import Any

from ftmagic.records.facts import MethodName


@dataclass(frozen=True)
class Method:
    title: str
    config: str
    """TRL's class, whose fields go under `trainer`."""
    lora_rate: float
    """Full tuning takes a tenth of it."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Of fields under `trainer`, where the plan depends on them."""


METHODS: dict[MethodName, Method] = {
    "sft": Method("supervised fine-tuning", "SFTConfig", 2e-4),
    "dpo": Method("DPO", "DPOConfig", 1e-5, {"beta": 0.1, "precompute_ref_log_probs": False}),
    "grpo": Method(
        "GRPO",
        "GRPOConfig",
        1e-5,
        {
            "num_generations": 4,
            "num_generations_eval": 1,
            "max_completion_length": 256,
            "beta": 0.0,
            "use_vllm": False,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.3,
        },
    ),
}
