"""Putting back what a trial changes: random streams, and all that a trainer's copy shares."""

import copy
import inspect
import random
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from transformers import DefaultFlowCallback, Trainer, TrainerControl
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType

from ftmagic.host import autologging, internals
from ftmagic.host.autologging import bypassed
from ftmagic.host.distributed_state import unhook
from ftmagic.models.libraries import bare_optimizer, keep_4bit_layout

# Far enough for a data set inside a subset, with a transform that has a generator.
_DEPTH = 4

# Deep enough for TRL's running metrics: lists, in a dict for each mode, in a dict.
_BOOKKEEPING_DEPTH = 3
# Larger buffers are masks and tables, which no step changes.
_LARGEST_STATISTIC = 2**20


@contextmanager
def rng_state_kept(device: torch.device, owners: Iterable[object] = ()) -> Iterator[None]:
    devices = [] if device.type == "cpu" else [device]
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for each in _reachable_from(owners):
            if isinstance(each, random.Random) and not isinstance(each, random.SystemRandom):
                stack.callback(each.setstate, each.getstate())
            elif isinstance(each, np.random.RandomState | torch.Generator):
                stack.callback(each.set_state, each.get_state())  # type: ignore[arg-type]
            elif isinstance(each, np.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield


def _reachable_from(owners: Iterable[object]) -> list[object]:
    found: dict[int, object] = {}
    level = list(owners)
    for _ in range(_DEPTH + 1):
        fresh = {id(each): each for each in level if id(each) not in found}
        found |= fresh
        level = [part for each in fresh.values() for part in _parts(each)]
    return list(found.values())


def _parts(owner: object) -> list[object]:
    """Attributes, and the variables that a function or a data set's own method names."""
    if isinstance(owner, type | ModuleType | torch.nn.Module):
        return []
    if isinstance(owner, partial):
        return [owner.func, *owner.args, *owner.keywords.values()]
    if inspect.isfunction(owner):
        with suppress(ValueError):  # a variable of its closure is not bound yet
            names = inspect.getclosurevars(owner)
            return [*names.nonlocals.values(), *names.globals.values()]
    if inspect.ismethod(owner):
        return [owner.__self__, owner.__func__]
    if isinstance(owner, dict):  # a `datasets` transform stands in one
        return [owner["transform"]] if "transform" in owner else []
    methods = (vars(type(owner)).get(name) for name in ("__getitem__", "__iter__", "__call__"))
    return [*getattr(owner, "__dict__", {}).values(), *filter(inspect.isfunction, methods)]


@contextmanager
def copied_trainer(trainer: Trainer) -> Iterator[Trainer]:
    """A shallow copy: the same class, model and accelerator, with bookkeeping of its own.

    Whatever it does, bar changing weights, `trainer` afterwards trains as if it had not existed.
    """
    with ExitStack() as stack:
        stack.enter_context(autologging.suspended())
        stack.enter_context(bypassed(type(trainer)))
        stack.enter_context(rng_state_kept(trainer.args.device, vars(trainer).values()))
        stack.enter_context(_modules_kept(trainer.model))
        keep_4bit_layout(trainer.model)  # repacking cannot be undone, and this switch is put back
        stack.enter_context(_accelerator_kept(trainer.accelerator))
        trainer_copy = _copy_of(trainer)
        try:
            yield trainer_copy
        finally:
            wrapper = trainer_copy.model_wrapped
            is_ddp = isinstance(wrapper, torch.nn.parallel.DistributedDataParallel)
            unhook([wrapper] if is_ddp and wrapper is not trainer.model_wrapped else [])


def _copy_of(trainer: Trainer) -> Trainer:
    trainer_copy = copy.copy(trainer)
    for name, value in vars(trainer).items():
        if not name.endswith("_dataset"):
            setattr(trainer_copy, name, _own(value, _BOOKKEEPING_DEPTH))
    args = trainer_copy.args = copy.copy(trainer.args)
    args.gradient_accumulation_steps = 1
    # A warm-up would make the first rate zero, in the arguments or in a subclass.
    args.lr_scheduler_type, args.lr_scheduler_kwargs = SchedulerType.CONSTANT, {}
    trainer_copy.create_scheduler = partial(Trainer.create_scheduler, trainer_copy)
    args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
    args.save_strategy, args.push_to_hub = SaveStrategy.NO, False
    args.logging_strategy, args.logging_steps = IntervalStrategy.STEPS, 1
    args.logging_nan_inf_filter = args.auto_find_batch_size = False
    args.dataloader_num_workers, args.dataloader_persistent_workers = 0, False
    args.dataloader_prefetch_factor = None
    trainer_copy.control, trainer_copy.state = TrainerControl(), copy.copy(trainer.state)
    trainer_copy.data_collator = copy.copy(trainer.data_collator)  # it may yet make a random stream
    trainer_copy.model_init = trainer_copy.lr_scheduler = None
    trainer_copy.optimizer = trainer.optimizer and _fresh_optimizer(trainer.optimizer)
    trainer_copy.callback_handler = CallbackHandler(
        [DefaultFlowCallback()], trainer.model, trainer.processing_class, None, None
    )
    return trainer_copy


def _own(value: Any, depth: int) -> Any:
    """Plain containers are copied; whatever else they hold is shared."""
    if depth and type(value) in (dict, defaultdict):
        copied = copy.copy(value)
        copied.update({key: _own(item, depth - 1) for key, item in value.items()})
        return copied
    return copy.copy(value) if type(value) in (list, set, deque) else value


def _fresh_optimizer(optimizer: object) -> Any:
    """The user's own, without its state. `copy` would drop what a subclass adds."""
    optimizer = bare_optimizer(optimizer)
    fresh = object.__new__(type(optimizer))
    vars(fresh).update(vars(optimizer))
    vars(fresh).pop("step", None)  # a scheduler's patch, bound to the original
    fresh.state = defaultdict(dict)
    fresh.param_groups = [
        group | {"lr": group.get("initial_lr", group["lr"])} for group in optimizer.param_groups
    ]
    return fresh


@contextmanager
def _modules_kept(model: torch.nn.Module) -> Iterator[None]:
    """`train()` sets modes, checkpointing flags, hooks and an autocast `forward` on modules."""
    attributes = {module: dict(vars(module)) for module in model.modules()}
    hooks = [
        (registry, dict(registry))
        for names in attributes.values()
        for name, registry in names.items()
        if "hooks" in name and isinstance(registry, dict)
    ]
    statistics = [(b, b.clone()) for b in model.buffers() if b.numel() <= _LARGEST_STATISTIC]
    gradients = [(p, p.grad) for p in model.parameters()]
    try:
        yield
    finally:
        for registry, content in [*hooks, *((vars(m), kept) for m, kept in attributes.items())]:
            registry.clear()
            registry.update(content)
        for buffer, values in statistics:
            if not buffer.is_meta and not buffer.is_inference():
                buffer.data.copy_(values)
        for parameter, gradient in gradients:
            parameter.grad = gradient


@contextmanager
def _accelerator_kept(accelerator: Accelerator) -> Iterator[None]:
    # A step that failed or was interrupted leaves a scaler that can be neither copied nor used.
    scaler = accelerator.scaler
    if scaler and scaler.is_enabled() and internals.is_within_a_step(scaler):
        scaler.update(scaler.get_scale())
    accelerator.scaler = copy.deepcopy(scaler)
    try:
        yield
    finally:
        accelerator.scaler = scaler
        accelerator.free_memory()  # which lets go of the copy's optimizer
