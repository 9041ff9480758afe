"""Where the model lives: on one device or several, on purpose or by a host's accident."""

import re

from ftmagic.host.variables import rank_variables
from ftmagic.messages import code, counted, listing, size
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Observed, Plan
from ftmagic.records.host import Host
from ftmagic.records.trainer import OwnTrainer

_LONG_ROW = 2048

USE_A_GUARD = "Put `%%finetune --python` on top of the cell, or use `with ftmagic.guard():`."

_DEEPSPEED_WITH_ANY_CHECKPOINTING = (0, 19, 3)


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


def _effect(stray: dict[str, str]) -> str:
    world_size = stray.get("WORLD_SIZE", "")
    if world_size.isdecimal() and int(world_size) > 1:
        return f"could wait forever for {world_size} processes to join"
    if "LOCAL_RANK" in stray:
        return "would wrap the model in DDP, even on one GPU"
    return "could take settings from outside the code"


def spelt_out(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={value}" for name, value in variables.items())


@check("stray-distributed-env", "recipe")
def launcher_variables_are_hidden(host: Host) -> Findings:
    """Whether launcher variables would turn one process into a distributed job."""
    if stray := host.launcher_variables:
        message = f"Hid {code(stray)} from the worker. Here a stock trainer {_effect(stray)}."
        yield found("fixed", message, evidence=spelt_out(stray))
    else:
        yield found("ok", "No launcher variables are set.")


@check("stray-distributed-env", "trainer", "host")
def no_stray_launcher(host: Host, trainer: OwnTrainer | None = None) -> Findings:
    """Whether launcher variables would turn one process into a distributed job."""
    stray = rank_variables(host.launcher_variables)
    if host.launcher:
        yield found("ok", f"This process was started by {host.launcher}, and is left as it is.")
    elif trainer and trainer.distribution.sharded_by:
        return  # on one GPU, DeepSpeed is given those variables on purpose
    elif stray:
        message = f"Found {code(stray)}, and no launcher. A stock trainer {_effect(stray)}."
        yield found("warning", message, USE_A_GUARD, evidence=spelt_out(stray))
    elif trainer and trainer.distribution.is_distributed:
        message = "This trainer was built while launcher variables were set, and still uses DDP."
        yield found("warning", message, USE_A_GUARD)
    else:
        yield found("ok", "No launcher variables are set.")


@check("leftover-process-group", "trainer", "host")
def no_old_group(host: Host, trainer: OwnTrainer | None = None) -> Findings:
    """Whether a process group is left over from an earlier cell."""
    is_used = host.launcher or (trainer and trainer.distribution.is_distributed)
    if host.process_group and not is_used:
        yield found(
            "warning",
            "A process group of an earlier cell is still open, so libraries take this for a "
            "distributed job.",
            "Call `torch.distributed.destroy_process_group()`. A guard does so too.",
        )


@check("leftover-ddp-hooks", can_be_ignored=False)
def no_old_hooks(trainer: OwnTrainer) -> Findings:
    """Whether an earlier attempt's DDP hooks are still on the parameters."""
    if trainer.distribution.old_wrappers:
        yield found(
            "error",
            "An earlier attempt wrapped this model in DDP, and its hooks are still on the "
            "parameters. They fail the next backward pass, whatever the new settings.",
            USE_A_GUARD,
        )
    else:
        yield found("ok", "No earlier attempt left DDP hooks on the parameters.")


@check("accelerator-state-reset", can_be_ignored=False)
def accelerator_is_whole(trainer: OwnTrainer) -> Findings:
    """Whether newer training arguments have wiped the state that this trainer shares."""
    if trainer.distribution.state_is_lost:
        yield found(
            "error",
            "Training arguments were built after this trainer, and that replaced the accelerate "
            "state which it relies on.",
            f"Build the trainer again. Or: {USE_A_GUARD}",
        )
    else:
        yield found("ok", "The trainer's accelerate state is its own.")


@check("gc-reentrant-ddp", "recipe")
def no_wrapper(observed: Observed) -> Findings:
    """Whether DDP meets reentrant checkpointing, which ends in "ready only once"."""
    if observed.wrapper is None:
        yield found("ok", "The model trains without a DDP wrapper.")
        return
    crash = ' With reentrant checkpointing, that can end in "ready only once".'
    yield found(
        "error" if observed.reentrant else "warning",
        f"The model is wrapped in {observed.wrapper}.{crash if observed.reentrant else ''}",
        "Remove whatever starts a process group when Python starts, such as a `sitecustomize`.",
    )


def marks_twice(trainer: OwnTrainer) -> bool:
    how, checkpointing = trainer.distribution, trainer.checkpointing
    searches = how.is_distributed and how.finds_unused and not (how.static_graph or how.sharded_by)
    return searches and checkpointing.is_active and checkpointing.reentrant


@check("gc-reentrant-ddp", can_be_ignored=False)
def hooks_fire_once(trainer: OwnTrainer) -> Findings:
    """Whether DDP meets reentrant checkpointing, which ends in "ready only once"."""
    if marks_twice(trainer):
        yield found(
            "error",
            "DDP, reentrant checkpointing and `find_unused_parameters` are all on. Together they "
            'end in "Expected to mark a variable ready only once".',
            f'{USE_A_GUARD} Or pass `gradient_checkpointing_kwargs={{"use_reentrant": False}}`.',
        )
    else:
        yield found("ok", "DDP does not meet reentrant checkpointing.")


@check("dataparallel-multi-gpu", "recipe")
def one_gpu_is_used(host: Host, device: Device, recipe: Recipe) -> Findings:
    """Whether several visible GPUs would put the trainer into DataParallel."""
    if device.kind == "cuda" and len(host.gpus) > 1 and recipe.devices == 1:
        yield found(
            "fixed",
            f"Showed the worker only the first of {len(host.gpus)} GPUs. With all of them, a "
            "stock trainer picks DataParallel, which TRL refuses.",
            "Set `devices: all` to use them. To use another, name it first in "
            "`CUDA_VISIBLE_DEVICES`.",
            evidence=listing(host.gpus),
        )


@check("dataparallel-multi-gpu", "trainer", "host")
def one_gpu_is_seen(
    host: Host, trainer: OwnTrainer | None = None, plan: Plan | None = None
) -> Findings:
    """Whether several visible GPUs would put the trainer into DataParallel."""
    gpus = trainer.distribution.gpus if trainer else 0 if host.launcher else len(host.gpus)
    if gpus > 1:
        batch = f", and makes its batch {plan.batch_size:,} rows" if plan else ""
        yield found(
            "warning",
            f"One process sees {counted(gpus, 'GPU')}, so a trainer picks DataParallel{batch}. "
            "TRL refuses that.",
            'Restart, and set `os.environ["CUDA_VISIBLE_DEVICES"] = "0"` before any import.',
        )


@check("notebook-launcher-fork", "host")
def kernel_can_fork(host: Host) -> Findings:
    """Whether this kernel has started CUDA, after which `notebook_launcher` cannot fork it."""
    if len(host.gpus) > 1 and host.cuda_bytes is not None and not host.launcher:
        yield found(
            "warning",
            "This kernel has started CUDA, so accelerate's `notebook_launcher` would fail with "
            '"Cannot re-initialize CUDA in forked subprocess".',
            "Restart the kernel and touch no GPU before it, or launch a script with torchrun.",
        )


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
