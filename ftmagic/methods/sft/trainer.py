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
        loss: torch.Tensor = (
            -self.log_probs(inputs).sum() / num_items_in_batch
            if "labelled_head" in self.techniques
            else super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        )
        return loss
