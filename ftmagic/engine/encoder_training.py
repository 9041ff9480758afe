"""Tuning an encoder with its head: the steps, their state, and the trial that observes them."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import get_scheduler

from ftmagic.engine.probes import PeakMemory, stored_bytes, watching
from ftmagic.engine.switches import enable_checkpointing
from ftmagic.messages import occurrences
from ftmagic.models.device import dtype_name
from ftmagic.models.encoders import frozen_parameters
from ftmagic.records.facts import Observed, Plan
from ftmagic.serving.classifier import Classifier
from ftmagic.serving.encoder import Encoder, like_lengths
from ftmagic.serving.predictor import Example, Prediction

_USUAL_FIELDS: dict[str, Any] = {
    "lr_scheduler_type": "linear",
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
}
_STATE_FILE = "optimizer.pt"
# Rows are sorted by length among this many steps, which leaves little padding and enough chance.
_STEPS_SORTED = 20
_TRIAL_STEPS, _MOST_SKIPPED = 2, 24
_LONGEST_UNFUSED = 512


Linear = Callable[[torch.Tensor], torch.Tensor]


class Objective(ABC):
    lengths: list[int]
    """The tokens of each training row."""
    head_rate: float = 10
    """The head's learning rate, as a multiple of the encoder's."""

    @abstractmethod
    def loss(self, rows: list[int], head: Linear, seed: int) -> torch.Tensor:
        """The sum over these training rows. `seed` is the step's."""

    @abstractmethod
    def evaluate(
        self, model: Classifier, rows: Sequence[Example]
    ) -> tuple[float, list[Prediction]]:
        """The mean loss of other rows, and the answers."""


def batches(lengths: Sequence[int], batch_size: int, seed: int) -> Iterator[list[int]]:
    """The rows of each step, epoch after epoch. They depend on nothing but the arguments."""
    for epoch in count():
        # RandomState, because numpy promises that its stream never changes.
        draw = np.random.RandomState([seed, epoch])
        order, width = draw.permutation(len(lengths)).tolist(), _STEPS_SORTED * batch_size
        parts = (order[start : start + width] for start in range(0, len(order), width))
        rows = [row for part in parts for row in sorted(part, key=lengths.__getitem__)]
        for start in draw.permutation(range(0, len(rows), batch_size)):
            yield rows[start : start + batch_size]


class EncoderTrainer:
    """Trains `classifier` in place, from the head that it has."""

    def __init__(
        self,
        classifier: Classifier,
        objective: Objective,
        plan: Plan,
        seed: int,
        fields: dict[str, Any],
    ) -> None:
        assert isinstance(classifier.features, Encoder)
        self._classifier, self._encoder, self.plan = classifier, classifier.features, plan
        self.objective = objective
        self._lengths, self._seed = self.objective.lengths, seed
        self._fields = _USUAL_FIELDS | fields
        self.device, body = torch.device(plan.device), self._encoder.body
        body.to(self.device).requires_grad_(True)
        for each in frozen_parameters(body):
            each.requires_grad_(False)
        if plan.checkpointed:
            enable_checkpointing(body)
        if self.device.type == "cpu":
            _without_dropout(body)
            # In 16 bits, the fused kernel's backward pass would take a quarter of a step.
            if plan.precision != "fp32" and max(self._lengths) <= _LONGEST_UNFUSED:
                body.set_attn_implementation("eager")
        self._head = torch.nn.ParameterDict(
            {
                name: torch.tensor(getattr(classifier.head, name), dtype=torch.float32)
                for name in ("weights", "bias")
            }
        ).to(self.device)
        self.step = self.tokens_seen = 0
        self._start_optimizer()

    @property
    def trained(self) -> dict[str, torch.nn.Parameter]:
        named = (*self._encoder.body.named_parameters(), *self._head.named_parameters("head"))
        return {name: each for name, each in named if each.requires_grad}

    @property
    def classifier(self) -> Classifier:
        """The model as it stands, ready to predict."""
        self._encoder.body.eval()
        head = {name: each.detach().cpu().numpy().copy() for name, each in self._head.items()}
        return replace(self._classifier, head=replace(self._classifier.head, **head))

    def steps(self) -> Iterator[dict[str, float]]:
        """Take the steps that are left, and yield the figures of each."""
        every = batches(self._lengths, self.plan.batch_size, self._seed)
        for rows in islice(every, self.step, self.plan.updates):
            yield self._step(rows)

    def save(self, folder: Path) -> None:
        self.classifier.save(folder)
        parts = {"optimizer": self._optimizer, "schedule": self._schedule, "scaler": self._scaler}
        state = {name: each.state_dict() for name, each in parts.items()}
        torch.save(state | {"step": self.step, "tokens": self.tokens_seen}, folder / _STATE_FILE)

    def resume(self, folder: Path) -> None:
        """The classifier has been loaded from the same folder."""
        state = torch.load(folder / _STATE_FILE, "cpu", weights_only=True)
        self._optimizer.load_state_dict(state["optimizer"])
        self._schedule.load_state_dict(state["schedule"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self.step, self.tokens_seen = state["step"], state["tokens"]

    def weights(self) -> dict[str, torch.Tensor]:
        return {name: each.detach().to("cpu", copy=True) for name, each in self.trained.items()}

    @torch.no_grad()
    def put_back(self, weights: dict[str, torch.Tensor]) -> None:
        for name, each in self.trained.items():
            each.copy_(weights[name])

    def trial(self) -> Observed:
        """Two steps on the longest rows, watched and then undone. It comes before `resume`."""
        longest = sorted(range(len(self._lengths)), key=self._lengths.__getitem__)
        rows, before, body = longest[-self.plan.batch_size :], self.weights(), self._encoder.body
        began, applied, skipped = time.monotonic(), list[dict[str, float]](), 0
        self._start_optimizer(is_constant=True)
        try:
            with watching(body) as seen, PeakMemory(self.device) as peak:
                while len(applied) < _TRIAL_STEPS and skipped < _MOST_SKIPPED:
                    last, figures = time.monotonic(), self._step(rows)
                    skipped += bool(figures.get("skipped"))
                    applied += [] if figures.get("skipped") else [figures]
            step_seconds, scale = time.monotonic() - last, self._scaler.get_scale()
            after, gradients = self.weights(), {n: p.grad for n, p in self.trained.items()}
        finally:
            self.put_back(before)
            self.step = self.tokens_seen = 0
        self._start_optimizer(scale=scale)
        known = {name: each for name, each in gradients.items() if each is not None}
        return Observed(
            steps=len(applied),
            skipped_steps=skipped,
            loss_scale=scale if self._scaler.is_enabled() else None,
            rows=len(rows),
            row_length=sum(self._lengths[row] for row in rows) // len(rows),
            losses=[each["loss"] for each in applied or [figures]],
            seconds=time.monotonic() - began,
            step_seconds=step_seconds,
            layers=seen.layers,
            recomputed=sorted(seen.recomputed),
            stored_bytes=stored_bytes(body),
            compute_dtypes=sorted(seen.compute_dtypes),
            autocast=seen.autocast,
            adapter_dtypes=sorted({dtype_name(each.dtype) for each in before.values()}),
            scaler=self._scaler.is_enabled(),
            devices=sorted({str(each.device) for each in body.parameters()}),
            wrapper=None,
            trainable_parameters=sum(map(torch.numel, self._body)),
            trainable_tensors=len(before),
            without_gradient=occurrences([name for name in gradients if name not in known]),
            not_finite=occurrences([n for n, each in known.items() if not each.isfinite().all()]),
            # A bias may rightly stay: that of the keys moves no attention weight.
            unmoved=occurrences(
                [n for n, it in before.items() if it.dim() > 1 and it.equal(after[n])]
            ),
            peak_bytes=peak.bytes,
            peak_method=peak.method,
        )

    def _start_optimizer(self, *, is_constant: bool = False, scale: float = 2.0**16) -> None:
        plan, fields = self.plan, self._fields
        self._body = [each for each in self._encoder.body.parameters() if each.requires_grad]
        groups: list[dict[str, Any]] = [
            {
                "params": [p for p in self._body if p.dim() > 1],
                "weight_decay": fields["weight_decay"],
            },
            {"params": [p for p in self._body if p.dim() <= 1]},
            {"params": [*self._head.values()], "lr": self.objective.head_rate * plan.learning_rate},
        ]
        self._optimizer = torch.optim.AdamW(groups, plan.learning_rate, weight_decay=0, fused=True)
        self._optimizer.zero_grad()
        kind = "constant" if is_constant else fields["lr_scheduler_type"]
        self._schedule = get_scheduler(kind, self._optimizer, plan.warmup_updates, plan.updates)
        self._scaler = torch.amp.GradScaler(
            self.device.type, scale, enabled=plan.precision == "fp16"
        )

    def _logits(self, features: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = features @ self._head["weights"] + self._head["bias"]
        return logits

    def _step(self, rows: list[int]) -> dict[str, float]:
        # Dropout then needs no stored state to go on alike after a stop.
        torch.manual_seed(seed := self._seed << 32 | self.step)
        self._encoder.body.train()
        self._optimizer.zero_grad()
        total, lengths = 0.0, [self._lengths[row] for row in rows]
        for positions in like_lengths(lengths, self.plan.micro_batch_tokens):
            own = [rows[position] for position in positions]
            loss = self.objective.loss(own, self._logits, seed) / len(rows)
            self._scaler.scale(loss).backward()
            total += loss.item()
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._body, self._fields["max_grad_norm"] or np.inf)
        figures = {"loss": total, "grad_norm": norm.item()}
        figures["learning_rate"], scale = self._schedule.get_last_lr()[0], self._scaler.get_scale()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._schedule.step()
        self.step, self.tokens_seen = self.step + 1, self.tokens_seen + sum(lengths)
        if self._scaler.is_enabled():
            figures |= {"loss_scale": scale, "skipped": float(self._scaler.get_scale() < scale)}
        return figures


def _without_dropout(body: torch.nn.Module) -> None:
    """On a CPU, drawing its masks takes a large part of a step."""
    for module in body.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        for name in ("dropout_prob", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
