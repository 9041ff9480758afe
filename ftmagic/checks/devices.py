"""Where the model lives, and whether it fits."""

from ftmagic.checks.registry import Findings, check, found
from ftmagic.records.facts import Device, Host, Observed, Plan
from ftmagic.records.wording import listing, size


@check("dataparallel-multi-gpu")
def one_gpu_is_used(host: Host, device: Device) -> Findings:
    """Whether several visible GPUs would put the trainer into DataParallel."""
    if device.kind == "cuda" and len(host.gpus) > 1:
        yield found(
            "fixed",
            f"Showed the worker only the first of {len(host.gpus)} GPUs. With all of them, a "
            "stock trainer picks DataParallel, which TRL refuses.",
            "To use another, name it first in `CUDA_VISIBLE_DEVICES`.",
            evidence=listing(host.gpus),
        )


@check("gpu-unused")
def gpu_is_usable(host: Host, device: Device) -> Findings:
    """Whether torch can use the GPU that the driver lists."""
    if host.gpus and device.kind != "cuda":
        yield found(
            "warning",
            f"This machine has a {host.gpus[0]}, but torch cannot use it, so the CPU would train.",
            "Install a CUDA build of torch that the driver supports, and restart the kernel.",
            evidence=f"torch {host.versions.get('torch')}",
        )


@check("quantized-model-spills")
def weights_fit(plan: Plan) -> Findings:
    """Whether the weights, adapters and optimizer fit in the memory that is free."""
    parts, free = plan.memory.by_component, plan.memory.limit_bytes
    held = plan.memory.predicted_bytes - parts["activations"] - parts["logits"]
    if held <= free:
        yield found("ok", f"Weights, adapters and optimizer take {size(held)} of {size(free)}.")
        return
    smaller = "Set `quantization: 4bit`, free" if plan.quantization == "none" else "Free"
    yield found(
        "error",
        f"Weights, adapters and optimizer alone need {size(held)}, and {plan.device} has "
        f"{size(free)} free.",
        f"{smaller} the memory that other notebooks hold, or choose a smaller model.",
        key="model",
    )


@check("device-map-conflict")
def model_is_on_its_device(plan: Plan, observed: Observed) -> Findings:
    """Whether every parameter is on the one planned device."""
    if observed.devices == [plan.device]:
        yield found("ok", f"Every parameter is on {plan.device}.")
    else:
        yield found(
            "error",
            f"Parameters are on {listing(observed.devices)}, not on {plan.device} alone.",
            "Free the device's memory, or choose a smaller model.",
        )


@check("gc-reentrant-ddp")
def no_wrapper(observed: Observed) -> Findings:
    """Whether the model is wrapped for distribution, with reentrant checkpointing."""
    if observed.wrapper is None:
        yield found("ok", "The model trains unwrapped, in one process.")
        return
    crash = ' With reentrant checkpointing, that can end in "ready only once".'
    yield found(
        "error" if observed.reentrant else "warning",
        f"The model is wrapped in {observed.wrapper}.{crash if observed.reentrant else ''}",
        "Remove whatever starts a process group when Python starts, such as a `sitecustomize`.",
    )
