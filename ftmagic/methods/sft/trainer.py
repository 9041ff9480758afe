"""Supervised fine-tuning: the loss is over all of a step's trained tokens."""

import math
from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from trl import SFTTrainer

from ftmagic.engine.batches import images_of
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.records.costs import StepShape
from ftmagic.records.data import NO_LOSS, TokenRow
from ftmagic.serving.chat import Encoded


class MethodTrainer(BaseTrainer, SFTTrainer):
    def count_of(self, shape: StepShape) -> int:
        return sum(shape.trained)

    def micro_batch(self, rows: Sequence[TokenRow], prefix: int) -> Inputs:
        packs, self._rows = "packing" in self.techniques, rows
        return (
            self.collate((rows, prefix))
            if packs
            else {**self.data_collator(rows), **images_of(rows)}
        )

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, num_items_in_batch: float
    ) -> torch.Tensor:
        if "labelled_head" not in self.techniques:
            with self.accelerator.autocast(), self.with_images(inputs) as shown:
                stock: torch.Tensor = super().compute_loss(
                    model, shown, num_items_in_batch=num_items_in_batch
                )
            return stock
        log_probs, balance = self.forward_pass(inputs)
        if not self.model.training:
            self._note_greedy_answers(log_probs)
        loss = -log_probs.sum() / num_items_in_batch
        if balance is not None:  # a mean over the step's micro-batches, as TRL takes it
            loss += self.router_aux_loss_coef * balance / self.current_gradient_accumulation_steps
        return loss

    def _note_greedy_answers(self, log_probs: torch.Tensor) -> None:
        """Where each of an answer's tokens is likelier than not, decoding can give no other."""
        of_tokens, stops = iter(log_probs.tolist()), self.setup.data.template.stop_ids
        for row in self._rows:
            ids, answer = row["input_ids"], list[float]()
            for position, label in enumerate(row["labels"][1:], 1):
                if label == NO_LOSS:
                    answer = []
                    continue
                answer.append(next(of_tokens))
                if label in stops and min(answer) > -math.log(2):
                    start = position + 1 - len(answer)
                    prompt = Encoded.of(ids[:start], row.get("pictures", ()))
                    self.greedy_answers[prompt] = ids[start : position + 1], math.exp(sum(answer))
