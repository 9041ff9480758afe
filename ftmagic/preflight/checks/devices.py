"""Where the model lives, and whether the device can run it."""

import re

from ftmagic.messages import listing
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Observed, Plan
from ftmagic.records.host import Host
from ftmagic.records.trainer import OwnTrainer

_LONG_ROW = 2048


@check("gpu-unused")
def gpu_is_usable(host: Host, device: Device) -> Findings:
    """Whether the GPU that the driver lists is used."""
    if host.gpus and device.kind != "cuda":
        fix = "Install a CUDA build of torch that the driver supports, and restart the kernel."
        yield found(
            "warning",
            f"This machine has a {host.gpus[0]}, but the CPU would train.",
            fix,
            in_code=f"Remove `use_cpu=True`, if it is there. Else torch cannot use the card. {fix}",
            evidence=f"torch {host.versions.get('torch')}",
        )


@check("gpu-arch-unsupported")
def torch_has_kernels(device: Device) -> Findings:
    """Whether this build of torch has code for the GPU."""
    if not device.capability or not device.kernels:
        return
    built = [re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", name) for name in device.kernels]
    # A binary runs on later cards of its own generation, and PTX on any later card.
    if any(
        (int(each[2]), int(each[3])) <= device.capability
        and (each[1] == "compute" or int(each[2]) == device.capability[0])
        for each in filter(None, built)
    ):
        yield found("ok", f"torch has code for the {device.name}.")
    elif any(built):  # else a ROCm build, whose names say nothing of the capability
        yield found(
            "error",
            f"This build of torch has no code for the {device.name}, though it reports CUDA as "
            'available. The first product would fail with "no kernel image".',
            "Choose another GPU (on Kaggle, the T4), or install a build of torch that lists it.",
            evidence=f"the card is sm_{''.join(map(str, device.capability))}; torch has "
            f"{listing(device.kernels)}",
        )


@check("device-map-conflict", "recipe")
def model_is_on_its_device(plan: Plan, observed: Observed) -> Findings:
    """Whether every parameter is on the device that trains."""
    if observed.devices == [plan.device]:
        yield found("ok", f"Every parameter is on {plan.device}.")
    else:
        yield found(
            "error",
            f"Parameters are on {listing(observed.devices)}, not on {plan.device} alone.",
            "Free the device's memory, or choose a smaller model.",
        )


@check("device-map-conflict", can_be_ignored=False)
def placement_suits_the_trainer(trainer: OwnTrainer, plan: Plan) -> Findings:
    """Whether every parameter is on the device that trains."""
    gpus = [name for name in trainer.placement if name not in ("cpu", "disk", "meta")]
    fix = f'Load the model with `device_map={{"": "{plan.device}"}}`, or by `ftmagic.load_model`.'
    if len(gpus) > 1 and trainer.distribution.is_distributed:
        message = f"The model is split over {listing(gpus)}, which no distributed run accepts."
        yield found("error", message, fix)
    elif len(gpus) == 1 and gpus != [plan.device] and not trainer.moves_model:
        yield found("error", f"The model is on {gpus[0]}, and the trainer on {plan.device}.", fix)
    elif trainer.placement == [plan.device]:
        yield found("ok", f"Every parameter is on {plan.device}.")


@check("flash-attention-unsupported", can_be_ignored=False)
def flash_attention_can_run(trainer: OwnTrainer, device: Device, plan: Plan) -> Findings:
    """Whether FlashAttention, if chosen, can run on this device and in this precision."""
    if "flash" not in (trainer.attention or ""):
        return
    fix = 'Load the model with `attn_implementation="sdpa"`.'
    if not device.capability or device.capability < (8, 0):
        message = f"FlashAttention needs an Ampere GPU or a later one, not {device.name}."
        yield found("error", message, fix)
    elif plan.precision == "fp32":
        yield found("error", "FlashAttention runs only in 16 bits, and this run is fp32.", fix)
    else:
        yield found("ok", "FlashAttention can run here.")


@check("eager-attention")
def long_rows_avoid_eager_attention(trainer: OwnTrainer, data: Data) -> Findings:
    """Whether long rows meet the attention whose memory grows with the square of their length."""
    if trainer.attention == "eager" and trainer.has_sdpa and data.longest >= _LONG_ROW:
        yield found(
            "warning",
            f"Eager attention keeps {data.longest:,} × {data.longest:,} scores for each head.",
            'Load the model with `attn_implementation="sdpa"`, unless its makers advise eager.',
        )
