"""Supervised fine-tuning: the loss is over all of a step's trained tokens."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from trl import SFTTrainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.records.costs import StepShape
from ftmagic.records.examples import Example


class MethodTrainer(BaseTrainer, SFTTrainer):
    def count_of(self, shape: StepShape) -> int:
        return sum(shape.trained)

    def micro_batch(self, rows: Sequence[Example], prefix: int) -> Inputs:
        packs = "packing" in self.techniques
        return self.laid_out((rows, prefix)) if packs else dict(self.data_collator(rows))

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, num_items_in_batch: float
    ) -> torch.Tensor:
        if "labelled_head" not in self.techniques:
            stock: torch.Tensor = super().compute_loss(
                model, inputs, num_items_in_batch=num_items_in_batch
            )
            return stock
        log_probs, balance = self.forward_pass(inputs)
        loss = -log_probs.sum() / num_items_in_batch
        if balance is not None:  # a mean over the step's micro-batches, as TRL takes it
            loss += self.router_aux_loss_coef * balance / self.current_gradient_accumulation_steps
        return loss
