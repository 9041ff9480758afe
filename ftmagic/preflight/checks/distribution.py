"""One process or several, and what an accidentally distributed attempt leaves behind."""

from ftmagic.host.variables import rank_variables
from ftmagic.messages import code, counted, listing
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Device, Observed, Plan
from ftmagic.records.host import Host
from ftmagic.records.trainer import OwnTrainer

USE_A_GUARD = "Put `%%finetune --python` on top of the cell, or use `with ftmagic.guard():`."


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
