"""Trainers whose loss is TRL's own, on log-probabilities from the fast path and a reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from unittest import mock

import torch
from trl.trainer.utils import FusedCausalLMOutput

from ftmagic.engine.batches import padded, steps_in
from ftmagic.engine.distributed import shard_layers
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.schedule import shape_of, sides_of
from ftmagic.engine.switches import checkpointing_hidden
from ftmagic.engine.trainer import BaseTrainer, Setup, StepBatch
from ftmagic.host import internals
from ftmagic.records.data import NO_LOSS, TokenRow


class PolicyTrainer(BaseTrainer):
    def prefix_groups(self, rows: Sequence[TokenRow]) -> list[list[int]]:
        """The positions of the sequences that may start alike, and so share a prefix."""
        return [list(range(len(rows)))]

    def prefix_of(self, rows: Sequence[TokenRow]) -> int:
        return shape_of(rows).prefix

    @property
    def is_fast(self) -> bool:
        return bool({"packing", "labelled_head"} & {*self.techniques})

    @property
    def policy(self) -> Callable[..., FusedCausalLMOutput]:
        """What TRL's loss calls for log-probabilities."""
        return self._fast_log_probs if self.is_fast else self.called

    def _fast_log_probs(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        labels: torch.Tensor,
        **_: object,
    ) -> FusedCausalLMOutput:
        """Padding may be on either side. What TRL only logs, it is given as zeros."""
        rows = [
            TokenRow(input_ids=[*compress(ids, mask)], labels=[*compress(targets, mask)])
            for ids, targets, mask in torch.stack([input_ids, labels, attention_mask], 1).tolist()
        ]
        groups, shares = self.prefix_groups(rows), "shared_prefix" in self.techniques
        prefix_groups = ([rows[index] for index in group] for group in groups)
        inputs = self.collate(*((each, self.prefix_of(each) * shares) for each in prefix_groups))
        logs, balance = self.forward_pass(inputs)
        is_trained, order = labels[:, 1:] != NO_LOSS, [*chain(*groups)]
        counts = [sum(label != NO_LOSS for label in rows[index]["labels"][1:]) for index in order]
        by_row = dict(zip(order, logs.split(counts), strict=True))
        zeros = logs.new_zeros(is_trained.shape)
        logs = zeros.masked_scatter(is_trained, torch.cat([by_row[n] for n in sorted(order)]))
        return FusedCausalLMOutput(
            log_probs=logs, entropy=zeros, mean_logits=zeros, is_top1=zeros > 0, aux_loss=balance
        )


class PreferenceTrainer(internals.PreparedRows, PolicyTrainer):
    def __init__(self, setup: Setup, **arguments: object) -> None:
        if setup.plan.reference == "model":  # TRL would load one by its name, whatever the start
            arguments["ref_model"] = frozen = setup.load_again().requires_grad_(False)
            shard_layers(frozen, setup.plan.strategy)
        super().__init__(setup, **arguments)
        self.precompute_ref_logps = True  # so TRL takes the reference's figures from the batch
        self._precomputed: dict[int, list[float]] = {}

    def rows_to_precompute(self) -> Iterator[Sequence[TokenRow]]:
        reached = {row for each in self.setup.schedule.updates(self.plan.updates) for row in each}
        parts = [self.train_dataset.select(sorted(reached)), *self.evaluated_datasets]
        return (each["rows"] for part in parts for each in steps_in(part, self.plan.batch_size))

    def trial_batch(self, rows: Sequence[TokenRow], positions: list[int], prefix: int) -> StepBatch:
        update = super().trial_batch(rows, positions, prefix)
        self.precompute(update["rows"])
        return update

    def before_training(self, progress: Callable[[int, int], None]) -> None:
        if self.plan.reference != "precomputed":
            return
        group, done, self._precomputed = self.setup.group, 0, {}
        total = sum(map(len, self.rows_to_precompute()))
        for index, rows in enumerate(self.rows_to_precompute()):
            done += len(rows)
            if index % group.size == group.rank:
                self.retrying(partial(self.precompute, rows))
                progress(done, total)
        self._precomputed = dict(chain(*map(dict.items, group.all_gather(self._precomputed))))

    def precompute(self, rows: Sequence[TokenRow]) -> None:
        for part in self.micro_batches(rows) if self.plan.reference == "precomputed" else ():
            self._precomputed |= zip(map(_key, part), self._reference(part).T.tolist(), strict=True)

    def micro_batches(self, rows: Sequence[TokenRow]) -> Iterator[list[TokenRow]]:
        shape = shape_of(rows).as_computed(self.techniques)
        parts = self.batcher.split(shape)
        return ([rows[position] for position in part] for part in parts)

    def reference_log_probs(self, rows: Sequence[TokenRow]) -> torch.Tensor:
        """A column for each row, with the sum for each of its answers."""
        if self.plan.reference != "precomputed":
            return self._reference(rows)
        return torch.tensor(
            [self._precomputed[_key(row)] for row in rows], device=self.args.device
        ).T

    def batch_of(self, rows: Sequence[TokenRow]) -> dict[str, torch.Tensor]:
        """The rows as TRL lays them out. Of pairs, the rejected stand below the chosen."""
        sequences = [*chain(*zip(*map(sides_of, rows), strict=True))]
        inputs = padded(sequences, self.processing_class.pad_token_id, None)
        inputs["completion_mask"] = (inputs.pop("labels") != NO_LOSS).long()
        return inputs

    def mean_loss(self, policy: Callable[..., object], inputs: Inputs) -> torch.Tensor:
        """The loss of this rank's micro-batch.

        TRL would gather its figures over others of unequal size.
        """
        own = torch.as_tensor
        with mock.patch.multiple(self.accelerator, gather=own, gather_for_metrics=own):
            mean: torch.Tensor = super().compute_loss(policy, inputs)
        return mean * self.setup.group.size if self.is_sharded else mean

    def _reference(self, rows: Sequence[TokenRow]) -> torch.Tensor:
        inputs = internals.on_its_device(self, self.batch_of(rows))
        with checkpointing_hidden(self.model):
            sums = self.compute_ref_log_probs(self.ref_model or self.policy, inputs)
        return torch.stack([each for each in sums if each is not None])


def _key(row: TokenRow) -> int:
    return hash(tuple((*side["input_ids"], *side["labels"]) for side in sides_of(row)))
