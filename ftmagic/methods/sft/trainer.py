"""Supervised fine-tuning: the loss is over all of an update's trained tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from trl import SFTConfig, SFTTrainer

from ftmagic.engine.schedule import Row
from ftmagic.engine.trainer import UpdateTrainer
from ftmagic.recipe.schema import Recipe
from ftmagic.records.costs import UpdateShape


class MethodTrainer(UpdateTrainer, SFTTrainer):
    config_class = SFTConfig

    @classmethod
    def config_fields(cls, recipe: Recipe) -> dict[str, Any]:
        return {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}

    def count_of(self, shape: UpdateShape) -> int:
        return sum(shape.trained)

    def micro_batch(self, rows: Sequence[Row], prefix: int) -> dict[str, Any]:
        packs = "packing" in self.techniques
        return self.laid_out((rows, prefix)) if packs else dict(self.data_collator(rows))

    def compute_loss(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        loss: torch.Tensor = (
            self.token_losses(inputs).sum() / num_items_in_batch
            if "labelled_head" in self.techniques
            else super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        )
        return loss
