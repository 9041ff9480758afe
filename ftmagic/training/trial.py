"""The trial step: two real updates of a trainer, watched, and then undone.

It goes through `train()`, because that is where checkpointing, autocast and DDP take hold. It
takes two, because `lora_B` starts at zero and so `lora_A` has no gradient on the first.
"""

import copy
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType

from ftmagic.records.facts import Observed, tally
from ftmagic.training import libraries
from ftmagic.training.device import PeakMemory, dtype_name
from ftmagic.training.probes import stored_bytes, watching

STEPS = 2
# A loss scaler starts at 2**16, and halves at each step that it throws away.
_MOST_SKIPPED = 16

Weights = dict[str, torch.Tensor]


def run_trial(
    trainer: Any, batch: Any, progress: Callable[[int, int], None] = lambda done, total: None
) -> Observed:
    """Observe `trainer` on `batch`. Afterwards it trains as if this had not happened."""
    model = trainer.model
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    has_scaler = trainer.accelerator.scaler is not None
    started = time.monotonic()
    with _undone(trainer, trainable) as before, watching(model) as seen:
        steps = _StepWatcher(trainable, has_scaler, progress)
        stand_in = _stand_in(trainer, batch, steps)
        with PeakMemory(trainer.args.device) as peak:
            stand_in.train()
        unmoved = [name for name, p in trainable.items() if torch.equal(p.cpu(), before[name])]
        wrapped = stand_in.model_wrapped
    callbacks = map(type, trainer.callback_handler.callbacks)
    return Observed(
        steps=steps.applied,
        skipped_steps=len(steps.losses) - steps.applied,
        rows=seen.input_shape[0],
        row_length=seen.input_shape[-1],
        losses=steps.losses,
        seconds=time.monotonic() - started,
        layers=seen.layers,
        recomputed=sorted(seen.recomputed),
        reentrant=seen.reentrant,
        stored_bytes=stored_bytes(model),
        compute_dtypes=sorted(seen.compute_dtypes),
        autocast=seen.autocast,
        adapter_dtypes=sorted({dtype_name(p.dtype) for p in trainable.values()}),
        scaler=has_scaler,
        devices=sorted({str(p.device) for p in model.parameters()}),
        wrapper=type(wrapped).__name__ if "Parallel" in type(wrapped).__name__ else None,
        trackers=[kind.__name__ for kind in callbacks if ".integrations." in kind.__module__],
        trainable_parameters=sum(p.numel() for p in trainable.values()),
        trainable_tensors=len(trainable),
        without_gradient=tally([name for name in trainable if name not in steps.with_gradient]),
        not_finite=tally(steps.not_finite),
        unmoved=tally(unmoved),
        peak_bytes=peak.bytes,
        peak_method=peak.method,
    )


def _stand_in(trainer: Any, batch: Any, watcher: TrainerCallback) -> Any:
    """A shallow copy: the same class, model and accelerator, with bookkeeping of its own."""
    stand_in, args = copy.copy(trainer), copy.copy(trainer.args)
    args.max_steps = STEPS + (_MOST_SKIPPED if trainer.accelerator.scaler else 0)
    args.gradient_accumulation_steps = 1
    # A warm-up would make the first rate zero.
    args.lr_scheduler_type, args.lr_scheduler_kwargs = SchedulerType.CONSTANT, {}
    args.eval_strategy, args.eval_on_start = IntervalStrategy.NO, False
    args.save_strategy = SaveStrategy.NO
    args.logging_strategy, args.logging_steps = IntervalStrategy.STEPS, 1
    args.logging_nan_inf_filter = False
    stand_in.args, stand_in.control = args, TrainerControl()
    stand_in.optimizer = stand_in.lr_scheduler = None
    stand_in.callback_handler = CallbackHandler(
        [DefaultFlowCallback(), watcher], trainer.model, trainer.processing_class, None, None
    )
    stand_in.get_train_dataloader = lambda: [copy.copy(batch) for _ in range(args.max_steps)]
    libraries.detach_trl_metrics(stand_in)
    return stand_in


@contextmanager
def _undone(trainer: Any, trainable: dict[str, torch.nn.Parameter]) -> Iterator[Weights]:
    """Put back what the stand-in shares: weights, modes, the scaler and every random stream."""
    accelerator, device = trainer.accelerator, trainer.args.device
    before = {name: p.detach().to("cpu", copy=True) for name, p in trainable.items()}
    modes = {module: module.training for module in trainer.model.modules()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    scaler, accelerator.scaler = accelerator.scaler, copy.deepcopy(accelerator.scaler)
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield before
    finally:
        for name, parameter in trainable.items():
            parameter.data.copy_(before[name])
            parameter.grad = None
        for module, mode in modes.items():
            module.training = mode
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        accelerator.scaler = scaler
        accelerator.free_memory()  # which lets go of the stand-in's optimizer


class _StepWatcher(TrainerCallback):
    def __init__(
        self,
        trainable: dict[str, torch.nn.Parameter],
        has_scaler: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        self._trainable, self._has_scaler, self._progress = trainable, has_scaler, progress
        self.applied = 0
        self.losses: list[float] = []
        self.with_gradient: set[str] = set()
        self.not_finite: list[str] = []
        """As of the last step: a scaler expects overflows until it has found its scale."""

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        gradients = {name: p.grad for name, p in self._trainable.items() if p.grad is not None}
        self.not_finite = [name for name, grad in gradients.items() if not grad.isfinite().all()]
        self.with_gradient = {name for name, grad in gradients.items() if grad.any()}

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # accelerate cannot tell: a fused optimizer, the default, skips inside its own kernel.
        self.applied += not (self._has_scaler and self.not_finite)
        self._progress(self.applied, STEPS)
        if self.applied == STEPS:
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])
