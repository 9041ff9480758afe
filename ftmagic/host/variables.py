"""Environment variables that would start a distributed job, and hiding them for a while."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

# accelerate's `PartialState` and torch's `env://` rendezvous read these.
_RANK_NAMES = (
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_WORLD_SIZE",
    "NODE_RANK", "GROUP_RANK", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS",
)  # fmt: skip
_RANK_PREFIXES = ("MV2_COMM_WORLD_", "OMPI_COMM_WORLD_")
_STRATEGY_NAMES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")
# `ACCELERATE_` also covers what an earlier `TrainingArguments` left behind, such as its precision.
_SETTING_PREFIXES = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_", "TORCHELASTIC_")

# Each is set by its launcher alone: nobody copies one from a tutorial.
_LAUNCHER_MARKS = {
    "TORCHELASTIC_RUN_ID": "torchrun",
    "CROSS_RANK": "the deepspeed launcher",
    "PMIX_RANK": "mpirun",
    "PMI_FD": "mpirun",
    "SLURM_STEP_NUM_TASKS": "srun",
}

KEEPING_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""Else glibc gives a step's tensors back to the system, and the next step faults them in again."""

FOLKLORE = {
    "ACCELERATE_USE_DDP": "no library reads it",
    "ACCELERATE_DISABLE_RICH": "accelerate no longer reads it",
    "DISABLE_MLFLOW_AUTOLOGGING": "MLflow does not read it",
    "ACCELERATE_USE_FSDP": "false is its default, and DDP ignores it",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "it only hides warnings",
}

_STACK = {
    "accelerate", "bitsandbytes", "datasets", "ftmagic", "peft", "torch", "transformers", "trl",
}  # fmt: skip
_PLUMBING = {"os", "collections.abc", "_collections_abc"}


def rank_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a trainer distributed, and change nothing else."""
    names = [name for name in _RANK_NAMES if name in environ]
    names += sorted(name for name in environ if name.startswith(_RANK_PREFIXES))
    names += [name for name in _STRATEGY_NAMES if _is_true(environ.get(name))]
    return {name: environ[name] for name in names}


def launcher_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The rank variables, and the settings that a launcher hands to its processes."""
    settings = sorted(name for name in environ if name.startswith(_SETTING_PREFIXES))
    return rank_variables(environ) | {name: environ[name] for name in settings}


def named_launcher(environ: Mapping[str, str]) -> str | None:
    """What started this process. `TorchDistributor` and `accelerate launch` go through torchrun."""
    for mark, launcher in _LAUNCHER_MARKS.items():
        # A notebook server is often itself a job of one task.
        if environ.get(mark) and (launcher == "torchrun" or _has_peers(environ)):
            return launcher
    return None


def folklore_variables(environ: Mapping[str, str]) -> list[str]:
    real = rank_variables(environ)
    return [name for name in FOLKLORE if name in environ and name not in real]


def visible_gpus(environ: Mapping[str, str]) -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, or None where every GPU is visible."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return None
    entries = [entry.strip() for entry in environ["CUDA_VISIBLE_DEVICES"].split(",")]
    # CUDA reads up to the first entry that names no device.
    end = next((i for i, entry in enumerate(entries) if entry in ("", "-1")), len(entries))
    return entries[:end]


def without_launcher(environ: Mapping[str, str]) -> dict[str, str]:
    stray = launcher_variables(environ)
    return {name: value for name, value in environ.items() if name not in stray}


def single_process(environ: Mapping[str, str]) -> dict[str, str]:
    """A copy in which a trainer sees no launcher, and one GPU at most."""
    cleaned, visible = without_launcher(environ), visible_gpus(environ)
    cleaned["CUDA_VISIBLE_DEVICES"] = "0" if visible is None else "".join(visible[:1])
    return cleaned


def allocator_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Settings for CUDA's allocator.

    Each packed micro-batch has another size, which would fragment segments of a fixed one.
    """
    is_chosen = environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    is_supported = sys.platform == "linux" and "WSL_DISTRO_NAME" not in environ
    wanted = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    return wanted if is_supported and not is_chosen else {}


def _has_peers(environ: Mapping[str, str]) -> bool:
    sizes = (environ.get(name, "") for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    is_peered = any(size.isdecimal() and int(size) > 1 for size in sizes)
    return is_peered and environ.get("SLURM_STEP_NUM_TASKS") != "1"


def _is_true(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "y", "on", "t")


class Hidden:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self.afterwards = dict(os.environ)

    def hide(self, names: Iterable[str]) -> None:
        self.variables |= {name: os.environ.pop(name) for name in names}


@contextmanager
def restored_environment() -> Iterator[Hidden]:
    """Undo what ftmagic and the training libraries set. What the user's own code set stays."""
    hidden, plain = Hidden(), type(os.environ)

    def set_item(environ: "os._Environ[str]", name: str, value: str) -> None:
        plain.__setitem__(environ, name, value)
        if _is_users(sys._getframe()):
            hidden.afterwards[name] = value

    def delete_item(environ: "os._Environ[str]", name: str) -> None:
        plain.__delitem__(environ, name)
        if _is_users(sys._getframe()):
            hidden.afterwards.pop(name, None)

    # The object stays the same, because modules hold it through `from os import environ`.
    members = {"__setitem__": set_item, "__delitem__": delete_item}
    os.environ.__class__ = type(plain.__name__, (plain,), members)
    try:
        yield hidden
    finally:
        os.environ.__class__ = plain
        for name in os.environ.keys() - hidden.afterwards.keys():
            del os.environ[name]
        os.environ.update(hidden.afterwards)


def _is_users(frame: FrameType) -> bool:
    """Whether the caller is neither the training stack nor a module that is being imported."""
    caller = frame.f_back
    while caller and caller.f_globals.get("__name__") in _PLUMBING:
        caller = caller.f_back
    names = caller.f_globals if caller else {}
    is_importing = getattr(names.get("__spec__"), "_initializing", False)
    return not is_importing and str(names.get("__name__")).partition(".")[0] not in _STACK
