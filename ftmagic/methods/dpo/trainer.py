"""DPO by TRL's losses, with each pair's prompt computed once."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel
from trl import DPOTrainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.host import internals
from ftmagic.methods.trainers import PreferenceTrainer
from ftmagic.records.data import TokenRow

_METRICS = {"margin": "rewards/margins", "accuracy": "rewards/accuracies"}


class MethodTrainer(PreferenceTrainer, DPOTrainer):
    def prefix_groups(self, rows: Sequence[TokenRow]) -> list[list[int]]:
        return [[chosen, chosen + len(rows) // 2] for chosen in range(len(rows) // 2)]

    def micro_batch(self, rows: Sequence[TokenRow], prefix: int) -> Inputs:
        chosen, rejected = self.reference_log_probs(rows)
        return self.batch_of(rows) | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, num_items_in_batch: float
    ) -> torch.Tensor:
        pairs = len(inputs["input_ids"]) // 2
        mean = self.mean_loss(self.policy, inputs)
        logged = internals.running_metrics(self)
        for name, trl_name in _METRICS.items():
            self.sums[name] += logged[trl_name][-1] * pairs
        return mean * pairs / float(num_items_in_batch)
