"""KTO by TRL's loss, with the KL term taken over the whole optimizer step.

TRL estimates that term in each micro-batch, so gradient accumulation would change what is learnt.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from trl import KTOTrainer

from ftmagic.engine.batches import steps_in
from ftmagic.engine.distributed import ProcessGroup
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.schedule import shape_of
from ftmagic.engine.trainer import Setup, Share, StepBatch
from ftmagic.host import internals
from ftmagic.methods.trainers import PreferenceTrainer
from ftmagic.records.data import NO_LOSS, TokenRow


class MethodTrainer(PreferenceTrainer, KTOTrainer):
    calculate_KL: bool

    def __init__(self, setup: Setup, **arguments: Any) -> None:
        super().__init__(setup, **arguments)
        self._has_kl_term, self.calculate_KL, self._kl = self.calculate_KL, False, 0.0

    def rows_to_precompute(self) -> Iterator[Sequence[TokenRow]]:
        yield from super().rows_to_precompute()
        for rows in self.setup.schedule.updates(self.plan.updates):
            yield self._mismatched([self.train_dataset[row] for row in rows])
        for dataset in self.evaluated_datasets:
            yield from (
                self._mismatched(s["rows"]) for s in steps_in(dataset, self.plan.batch_size)
            )

    def trial_batch(self, rows: Sequence[TokenRow], positions: list[int], prefix: int) -> StepBatch:
        batch = super().trial_batch(rows, positions, prefix)
        self.precompute(self._mismatched(batch["rows"]))
        return batch

    def share(self, batch: StepBatch, group: ProcessGroup) -> Share:
        own = self._mismatched(batch["rows"])[group.rank :: group.size]
        total = sum(group.all_gather(self.retrying(partial(self._log_ratio, own, group))))
        self._kl = max(total / len(batch["rows"]), 0)
        return super().share(batch, group)

    def micro_batch(self, rows: Sequence[TokenRow], prefix: int) -> Inputs:
        labels = torch.tensor([bool(row["extras"]["label"]) for row in rows])
        # The loss takes the KL term from each log-ratio, which is to raise the reference by it.
        raised = self.reference_log_probs(rows)[0] + self._kl
        return self.batch_of(rows) | {"label": labels, "ref_logps": raised}

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, num_items_in_batch: float
    ) -> torch.Tensor:
        def policy(**arguments: torch.Tensor) -> Any:
            outputs, is_answer = self.policy(**arguments), arguments["labels"][:, 1:] != NO_LOSS
            is_raised = (outputs.log_probs.detach() * is_answer).sum(1) > inputs["ref_logps"]
            self.sums["accuracy"] += int((is_raised == inputs["label"]).sum())
            return outputs

        mean = self.mean_loss(policy, inputs)
        rows, good, logged = (
            len(inputs["label"]),
            int(inputs["label"].sum()),
            internals.running_metrics(self),
        )
        for name, signed_count in (("rewards/chosen", good), ("rewards/rejected", good - rows)):
            self.sums["margin"] += signed_count and signed_count * logged[name][-1]
        self.sums["kl"] += self._kl * rows
        return mean * rows / float(num_items_in_batch)

    def _mismatched(self, rows: Sequence[TokenRow]) -> list[TokenRow]:
        """Each prompt with the answer of the row before it, cut as the rows are."""
        mismatched, most = [], self.setup.data.max_length
        for row, before in zip(rows, [rows[-1], *rows], strict=False) if self._has_kl_term else ():
            end, start = _answer_start(row), _answer_start(before)
            ids = row["input_ids"][:end] + before["input_ids"][start:]
            labels = row["labels"][:end] + before["labels"][start:]
            mismatched.append(TokenRow(input_ids=ids[:most], labels=labels[:most]))
        return mismatched

    @torch.no_grad()
    def _log_ratio(self, rows: Sequence[TokenRow], group: ProcessGroup) -> float:
        total = 0.0
        for own in self.as_many_as_any_rank([*self.micro_batches(rows)], group):
            part = own or [self.train_dataset[0]]
            logs = self.log_probs(
                self.collate((part, shape_of(part).as_computed(self.techniques).prefix))
            )
            ratio = logs.double().sum() - self.reference_log_probs(part).double().sum()
            total += float(ratio) * bool(own)
        return total


def _answer_start(row: TokenRow) -> int:
    return next(index for index, label in enumerate(row["labels"]) if label != NO_LOSS)
