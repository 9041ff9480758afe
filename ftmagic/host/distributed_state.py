"""What an accidentally distributed attempt leaves in the process. Nothing here imports torch."""

import gc
import os
import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from ftmagic.host import internals
from ftmagic.host.variables import named_launcher

_unhooked: "WeakSet[Any]" = WeakSet()


def process_group_size() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return None


def real_launcher() -> str | None:
    """Peers that have joined are proof of a launch, whatever started them."""
    joined = (process_group_size() or 0) > 1
    return named_launcher(os.environ) or ("another launcher" if joined else None)


def end_process_group() -> bool:
    # DeepSpeed and vLLM open a group of one on purpose.
    if process_group_size() is None or {"deepspeed.comm", "vllm"} & sys.modules.keys():
        return False
    sys.modules["torch.distributed"].destroy_process_group()
    return True


def make_accelerate_single() -> bool:
    if internals.accelerate_distribution() in ("NO", "DEEPSPEED", "XLA"):
        return False
    internals.decide_accelerate_anew()
    return True


def hooked_wrappers() -> list[Any]:
    """Every DDP wrapper that is alive, in a traceback too: its hooks sit on the parameters."""
    module = sys.modules.get("torch.nn.parallel.distributed")
    if not module:
        return []
    # By `type`, because `isinstance` asks objects for `__class__`, and lazy ones then import.
    alive = (o for o in gc.get_objects() if issubclass(type(o), module.DistributedDataParallel))
    return [each for each in alive if "reducer" in vars(each) and each not in _unhooked]


def unhook(wrappers: Iterable[object]) -> None:
    for wrapper in wrappers:
        internals.remove_ddp_hooks(wrapper)
        _unhooked.add(wrapper)
