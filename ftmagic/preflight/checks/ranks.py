"""Several devices, and sharding."""

import re

from ftmagic.messages import size
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Device, Plan
from ftmagic.records.host import Host
from ftmagic.records.trainer import OwnTrainer

_DEEPSPEED_WITH_ANY_CHECKPOINTING = (0, 19, 3)


@check("strategy-not-needed")
def sharding_has_a_use(recipe: Recipe, plan: Plan) -> Findings:
    """Whether a sharding strategy has more than one device to shard over."""
    if recipe.strategy != "ddp" and plan.processes == 1:
        yield found(
            "fixed",
            f"Left out `strategy: {recipe.strategy}`. It saves memory by giving each device a "
            f"part, and one device would hold all {size(plan.memory.predicted_bytes)} anyway.",
            "Remove it, or add `devices: all`. On one device, QLoRA is what saves memory.",
            key="strategy",
        )


@check("strategy-unusable", can_be_ignored=False)
def sharding_can_run(plan: Plan, device: Device, host: Host) -> Findings:
    """Whether the devices, and the library, are there that the strategy needs."""
    if plan.processes > 1 and device.kind == "mps":
        yield found("error", "A Mac has one GPU.", "Remove `devices`.", key="devices")
    if plan.strategy == "ddp" or device.is_imagined:
        return
    if device.kind != "cuda":
        message = f"accelerate shards only over GPUs, and this run is on {device.name}."
        yield found("error", message, "Remove `strategy`.", key="strategy")
    elif plan.strategy != "fsdp" and not host.versions.get("deepspeed"):
        fix = "Run `%pip install deepspeed`, or set `strategy: fsdp`, which is part of torch."
        yield found("error", "DeepSpeed is not installed.", fix, key="strategy")


@check("zero3-checkpointing")
def planned_pair_works(recipe: Recipe, plan: Plan, host: Host) -> Findings:
    """Whether adapters under ZeRO-3 recompute in a way that this DeepSpeed can follow."""
    if plan.strategy == "zero3" and lora_of(recipe) and plan.checkpointed and _is_old(host):
        yield found(
            "error",
            _too_old(host),
            "Upgrade DeepSpeed, or set `strategy: fsdp`.",
            key="strategy",
        )


@check("zero3-checkpointing")
def own_pair_works(trainer: OwnTrainer, host: Host) -> Findings:
    """Whether adapters under ZeRO-3 recompute in a way that this DeepSpeed can follow."""
    state = trainer.checkpointing
    is_at_risk = trainer.adapters.tensors and state.is_active and not state.reentrant
    if trainer.deepspeed_stage == 3 and is_at_risk and _is_old(host):
        fix = 'Upgrade it, or pass `gradient_checkpointing_kwargs={"use_reentrant": True}`.'
        yield found("error", _too_old(host), fix)


def _is_old(host: Host) -> bool:
    numbers = re.findall(r"\d+", host.versions.get("deepspeed") or "")[:3]
    return bool(numbers) and tuple(map(int, numbers)) < _DEEPSPEED_WITH_ANY_CHECKPOINTING


def _too_old(host: Host) -> str:
    return (
        f"DeepSpeed {host.versions['deepspeed']} cannot train adapters under ZeRO-3 with "
        "non-reentrant checkpointing. That takes 0.19.3."
    )
