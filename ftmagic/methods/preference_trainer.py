"""What DPO and its like share: TRL's loss, on log-probabilities from the engine and a reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from unittest import mock

import torch

from ftmagic.engine.batches import padded, steps_in
from ftmagic.engine.checkpointing import checkpointing_hidden
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.schedule import shape_of, sides_of
from ftmagic.engine.sharding import shard_layers
from ftmagic.engine.trainer import Setup, StepBatch
from ftmagic.host import internals
from ftmagic.methods.policy_trainer import PolicyTrainer
from ftmagic.records.examples import NO_LOSS, TokenRow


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
        parts = [self.train_dataset.select(sorted(reached)), *filter(None, [self.eval_dataset])]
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
        """As TRL lays them out. Of pairs, the rejected stand below the chosen."""
        sequences = [*chain(*zip(*map(sides_of, rows), strict=True))]
        inputs = padded(sequences, self.processing_class.pad_token_id, None)
        inputs["completion_mask"] = (inputs.pop("labels") != NO_LOSS).long()
        return inputs

    def mean_loss(self, policy: Callable[..., object], inputs: Inputs) -> torch.Tensor:
        """Of this rank's micro-batch. TRL would gather its figures over others of unequal size."""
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
