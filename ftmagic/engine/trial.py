"""The trial step: two real steps of a trainer, watched, and then undone.

It goes through `train()`, because that is where checkpointing, autocast and DDP take hold. It
takes two, because `lora_B` starts at zero and so `lora_A` has no gradient on the first.
"""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import (
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from ftmagic.engine.fastpath.packing import RAN, Inputs
from ftmagic.engine.probes import PeakMemory, ProfiledPeak, packed_rows_leak, stored_bytes, watching
from ftmagic.engine.restoring import copied_trainer
from ftmagic.host.survey import host_memory
from ftmagic.messages import occurrences
from ftmagic.models.device import dtype_name
from ftmagic.models.embeddings import TOKEN_ROWS
from ftmagic.models.loading import quantized_share
from ftmagic.records.facts import Observed
from ftmagic.records.trainer import ObservedLoss

STEPS = 2
# A loss scaler starts at 2**16, and halves at each step that it throws away.
_MOST_SKIPPED = 16
# A loss that is ramped up gives no gradient at first.
_MOST_IDLE = 1
_FEWEST_MOVED_SHARE = 0.25

Weights = dict[str, torch.Tensor]


def run_trial(
    trainer: Trainer,
    batch: Inputs,
    progress: Callable[[int, int], None] = lambda done, total: None,
    *,
    confirms_memory: bool = False,
    adapt: Callable[[object], None] = lambda trainer_copy: None,
    evaluate: Callable[[Trainer], float] | None = None,
    read_loss: Callable[[object], ObservedLoss] | None = None,
) -> Observed:
    """Observe `trainer` on `batch`. Afterwards it trains as if this had not happened.

    `confirms_memory` makes the peak that of a run's tensors. It may take torch's profiler, which
    a user's own process could be using. `adapt` is given the trainer's copy first,
    `evaluate` between the steps, and `read_loss` after them.
    """
    model = trainer.model
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    has_scaler = trainer.accelerator.scaler is not None
    kept = {**trainable, **_tensors_beside_the_model(trainer)}
    started = time.monotonic()
    with copied_trainer(trainer) as trainer_copy, _weights_kept(kept) as before:
        steps = _StepWatcher(trainable, has_scaler, progress)
        total = trainer_copy.args.max_steps = STEPS + (_MOST_SKIPPED if has_scaler else _MOST_IDLE)
        trainer_copy.get_train_dataloader = lambda: [copy.copy(batch) for _ in range(total)]
        trainer_copy.add_callback(steps)
        adapt(trainer_copy)
        trainer_copy.add_callback(
            between := _Evaluating(evaluate and partial(evaluate, trainer_copy))
        )
        if confirms_memory:
            trainer_copy.add_callback(_HoldingGradients())
        is_profiled = confirms_memory and trainer.args.device.type == "cpu"
        peak = ProfiledPeak(model) if is_profiled else PeakMemory(trainer.args.device)
        RAN.clear()
        with watching(model) as seen, peak:
            Trainer.train(trainer_copy)  # not a subclass's, which may save or upload
        in_use = (name for name in trainable if name not in steps.unread)
        moved = {name: _moved_share(trainable[name], before[name]) for name in in_use}
        held = {id(p) for group in trainer_copy.optimizer.param_groups for p in group["params"]}
        wrapper = type(trainer_copy.model_wrapped).__name__
        loss_scale = trainer_copy.accelerator.scaler.get_scale() if has_scaler else None
        leak = packed_rows_leak(trainer_copy, batch)
        # The copy is in a cycle, so its optimizer's state would wait for a collection.
        trainer_copy.optimizer.state.clear()
        loss = read_loss(trainer_copy) if read_loss else None
    share, unquantized = quantized_share(model)
    coarse = (n for n in trainable if n in steps.dense and trainable[n].dtype != torch.float32)
    return Observed(
        steps=steps.applied,
        skipped_steps=steps.skipped,
        loss_scale=loss_scale,
        rows=seen.input_shape[0],
        row_length=seen.input_shape[-1],
        losses=steps.losses,
        seconds=time.monotonic() - started,
        step_seconds=steps.seconds,
        layers=seen.layers,
        recomputed=sorted(seen.recomputed),
        reentrant=seen.reentrant,
        stored_bytes=stored_bytes(model),
        quantized_share=share,
        unquantized=unquantized,
        compute_dtypes=sorted(seen.compute_dtypes),
        autocast=seen.autocast,
        adapter_dtypes=sorted({dtype_name(p.dtype) for p in trainable.values()}),
        scaler=has_scaler,
        devices=sorted({str(p.device) for p in model.parameters()}),
        wrapper=wrapper if "Parallel" in wrapper else None,
        trainable_parameters=sum(p.numel() for p in trainable.values()),
        trainable_tensors=len(trainable),
        without_gradient=occurrences([name for name in moved if name not in steps.with_gradient]),
        not_finite=occurrences(steps.not_finite),
        unmoved=occurrences([name for name, share in moved.items() if not share]),
        rounded_away=occurrences([name for name in coarse if moved[name] < _FEWEST_MOVED_SHARE]),
        outside_optimizer=occurrences([name for name, p in trainable.items() if id(p) not in held]),
        packed_rows_leak=leak,
        techniques=sorted(RAN),
        peak_bytes=peak.bytes,
        peak_method=peak.method,
        first_drift=steps.first_drift,
        evaluated_loss=between.loss,
        loss=loss,
    )


def _moved_share(now: torch.Tensor, before: torch.Tensor) -> float:
    return int(torch.count_nonzero(now.detach().cpu() != before)) / max(now.numel(), 1)


def _tensors_beside_the_model(trainer: Trainer) -> Weights:
    """What a subclass may change in a step, such as a moving average or a teacher."""
    tensors: Weights = {}
    for name, value in vars(trainer).items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif isinstance(value, torch.nn.Module) and name not in (
            "model",
            "model_wrapped",
            "ref_model",
        ):
            tensors |= value.state_dict(prefix=f"{name}/")
    return tensors if sum(each.nbytes for each in tensors.values()) < host_memory()[1] / 4 else {}


@contextmanager
def _weights_kept(trainable: Weights) -> Iterator[Weights]:
    before = {name: p.detach().to("cpu", copy=True) for name, p in trainable.items()}
    try:
        yield before
    finally:
        for name, parameter in trainable.items():
            parameter.data.copy_(before[name])


class _Evaluating(TrainerCallback):
    def __init__(self, evaluate: Callable[[], float] | None) -> None:
        self._evaluate = evaluate
        self.loss: float | None = None

    def on_log(self, *args: object, **_: object) -> None:
        if self._evaluate and self.loss is None:
            self.loss = self._evaluate()


class _HoldingGradients(TrainerCallback):
    """A pass beside gradients that are already there, as every micro-batch of a step does but the
    first."""

    def on_step_begin(self, *args: object, model: PreTrainedModel, **_: object) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)


class _StepWatcher(TrainerCallback):
    def __init__(
        self,
        trainable: dict[str, torch.nn.Parameter],
        has_scaler: bool,
        progress: Callable[[int, int], None],
    ) -> None:
        self._trainable, self._has_scaler, self._progress = trainable, has_scaler, progress
        self.applied = self.skipped = 0
        self._began = self.seconds = 0.0
        self.losses: list[float] = []
        self.first_drift: float | None = None
        self.with_gradient: set[str] = set()
        self.unread: set[str] = set()
        """The embeddings of added tokens, where this batch happens to hold none of them."""
        self.dense: set[str] = set()
        """Those with a gradient in most values, which an embedding has not."""
        self.not_finite: list[str] = []
        """As of the last step: a scaler expects overflows until it has found its scale."""

    def on_step_begin(self, *args: object, **_: object) -> None:
        self._began = time.monotonic()

    def on_pre_optimizer_step(self, *args: object, **_: object) -> None:
        self.seconds = time.monotonic() - self._began  # reading the loss has waited for the device
        gradients = {name: p.grad for name, p in self._trainable.items() if p.grad is not None}
        self.not_finite = [name for name, grad in gradients.items() if not grad.isfinite().all()]
        nonzero = {name: int(torch.count_nonzero(grad)) for name, grad in gradients.items()}
        self.with_gradient = {name for name, count in nonzero.items() if count}
        self.unread = {name for name, count in nonzero.items() if TOKEN_ROWS in name and not count}
        self.dense = {
            name for name, count in nonzero.items() if 2 * count > gradients[name].numel()
        }

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        # accelerate cannot tell: a fused optimizer, the default, skips inside its own kernel.
        is_skipped = self._has_scaler and bool(self.not_finite)
        is_idle = not self.with_gradient and state.global_step <= _MOST_IDLE
        self.skipped += is_skipped
        self.applied += not (is_skipped or is_idle)
        self._progress(self.applied, STEPS)
        if self.applied == STEPS:
            control.should_training_stop = True

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: object,
    ) -> None:
        if "loss" in logs:
            rewards = [logs[key] for key in ("rewards/chosen", "rewards/rejected") if key in logs]
            if rewards and not self.losses:
                self.first_drift = max(map(abs, rewards))
            self.losses.append(logs["loss"])
