"""DPO: TRL's losses, on log-probabilities for which each pair's prompt is computed once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer

from ftmagic.engine.batches import padded, updates_in
from ftmagic.engine.checkpointing import checkpointing_hidden
from ftmagic.engine.group import ALONE
from ftmagic.engine.schedule import Row, shape_of, sides_of
from ftmagic.engine.trainer import Setup, Update, UpdateTrainer
from ftmagic.host import internals
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.schema import Recipe
from ftmagic.records.examples import NO_LOSS

_METRICS = {"margin": "rewards/margins", "accuracy": "rewards/accuracies"}


class MethodTrainer(internals.PreparedPairs, UpdateTrainer, DPOTrainer):
    config_class = DPOConfig

    @classmethod
    def config_fields(cls, recipe: Recipe) -> dict[str, Any]:
        # Without adapters, TRL would otherwise load the model a second time.
        return {"max_length": None, "precompute_ref_log_probs": not lora_of(recipe)}

    def __init__(self, setup: Setup, **arguments: Any) -> None:
        super().__init__(setup, **arguments)
        self.precompute_ref_logps = True  # so TRL takes the reference's figures from the batch
        self._known: dict[int, list[float]] = {}

    def trial_update(self, rows: Sequence[Row], positions: list[int], prefix: int) -> Update:
        update = super().trial_update(rows, positions, prefix)
        if self.plan.reference == "precomputed":
            self._known = self._precomputed(update)
        return update

    def before_training(self, progress: Callable[[int, int], None]) -> None:
        if self.plan.reference != "precomputed":
            return
        group, size = self.setup.group, self.plan.batch_size
        reached = {row for each in self.setup.schedule.updates(self.plan.updates) for row in each}
        parts = [self.train_dataset.select(sorted(reached)), *filter(None, [self.eval_dataset])]
        known: dict[int, list[float]] = {}
        total = sum(map(len, parts))
        for index, update in enumerate(chain(*(updates_in(part, size) for part in parts))):
            if index % group.size == group.rank:
                known |= self.within_memory(partial(self._precomputed, update))
                progress(min((index + 1) * size, total), total)
        self._known = {key: logs for each in group.gathered(known) for key, logs in each.items()}

    def micro_batch(self, rows: Sequence[Row], prefix: int) -> dict[str, Any]:
        inputs = self._sides(rows)
        if self.plan.reference == "precomputed":
            chosen, rejected = torch.tensor([self._known[_key(row)] for row in rows]).T
        else:
            chosen, rejected = self._reference(inputs)
        return inputs | {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

    def compute_loss(self, model: Any, inputs: Any, num_items_in_batch: Any) -> torch.Tensor:
        pairs = len(inputs["input_ids"]) // 2
        mean: torch.Tensor = super().compute_loss(self._caller(), inputs)
        logged = internals.running_metrics(self)
        for name, trl_name in _METRICS.items():
            self.sums[name] += logged[trl_name][-1] * pairs
        return mean * pairs / float(num_items_in_batch)

    def _sides(self, rows: Sequence[Row]) -> dict[str, Any]:
        """As TRL lays them out: the chosen, and below them the rejected."""
        chosen, rejected = zip(*map(sides_of, rows), strict=True)
        inputs = padded(chosen + rejected, self.processing_class.pad_token_id, None)
        inputs["completion_mask"] = (inputs.pop("labels") != NO_LOSS).long()
        return inputs

    def _reference(self, inputs: dict[str, Any]) -> Any:
        with checkpointing_hidden(self.model):
            return self.compute_ref_log_probs(self._caller(), internals.on_its_device(self, inputs))

    def _precomputed(self, update: Update) -> dict[int, list[float]]:
        share = self.share(update, ALONE)
        known: dict[int, list[float]] = {}
        for part in self.splitter.split(share.shape.lengths):
            rows = [share.rows[position] for position in part]
            logs = torch.stack(self._reference(self._sides(rows)), dim=1).tolist()
            known |= dict(zip(map(_key, rows), logs, strict=True))
        return known

    def _caller(self) -> Any:
        return self._fast_pass if {"packing", "labelled_head"} & {*self.techniques} else self.model

    def _fast_pass(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, labels: torch.Tensor, **_: Any
    ) -> SimpleNamespace:
        """In the model's place. What TRL only logs, it is given as zeros."""
        whole = zip(
            input_ids.tolist(), labels.tolist(), attention_mask.sum(1).tolist(), strict=True
        )
        sides = [{"input_ids": ids[:n], "labels": targets[:n]} for ids, targets, n in whole]
        pairs = list(zip(sides[: len(sides) // 2], sides[len(sides) // 2 :], strict=True))
        shares = "shared_prefix" in self.techniques
        losses = self.token_losses(
            self.laid_out(*((p, shape_of(p).prefix * shares) for p in pairs))
        )
        is_trained = labels[:, 1:] != NO_LOSS
        by_side = losses.split(is_trained.sum(1).view(2, -1).T.flatten().tolist())
        zeros = losses.new_zeros(is_trained.shape)
        logs = zeros.masked_scatter(is_trained, -torch.cat(by_side[::2] + by_side[1::2]))
        return SimpleNamespace(log_probs=logs, entropy=zeros, mean_logits=zeros, is_top1=zeros > 0)


def _key(pair: Row) -> int:
    return hash((*pair["input_ids"], NO_LOSS, *pair["rejected_ids"]))
