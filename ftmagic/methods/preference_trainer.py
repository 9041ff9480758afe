"""What DPO and its like share: TRL's loss, on log-probabilities from the engine and a reference."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from trl.trainer.utils import FusedCausalLMOutput

from ftmagic.engine.batches import padded, steps_in
from ftmagic.engine.checkpointing import checkpointing_hidden
from ftmagic.engine.schedule import shape_of, sides_of
from ftmagic.engine.trainer import BaseTrainer, Setup, StepBatch
from ftmagic.host import internals
from ftmagic.records.examples import NO_LOSS, Example


class PreferenceTrainer(internals.PreparedRows, BaseTrainer):
    def __init__(self, setup: Setup, **arguments: object) -> None:
        super().__init__(setup, **arguments)
        self.precompute_ref_logps = True  # so TRL takes the reference's figures from the batch
        self._precomputed: dict[int, list[float]] = {}

    def families(self, sequences: int) -> list[list[int]]:
        """The sequences of a batch that may start alike, and so share a prefix."""
        return [list(range(sequences))]

    def rows_to_precompute(self) -> Iterator[Sequence[Example]]:
        reached = {row for each in self.setup.schedule.updates(self.plan.updates) for row in each}
        parts = [self.train_dataset.select(sorted(reached)), *filter(None, [self.eval_dataset])]
        return (each["rows"] for part in parts for each in steps_in(part, self.plan.batch_size))

    def trial_batch(self, rows: Sequence[Example], positions: list[int], prefix: int) -> StepBatch:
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
                self.within_memory(partial(self.precompute, rows))
                progress(done, total)
        self._precomputed = dict(chain(*map(dict.items, group.all_gather(self._precomputed))))

    def precompute(self, rows: Sequence[Example]) -> None:
        for part in self.micro_batches(rows) if self.plan.reference == "precomputed" else ():
            self._precomputed |= zip(map(_key, part), self._reference(part).T.tolist(), strict=True)

    def micro_batches(self, rows: Sequence[Example]) -> Iterator[list[Example]]:
        shape = shape_of(rows).as_computed(self.techniques)
        parts = self.batcher.split(shape.lengths, shape.prefix)
        return ([rows[position] for position in part] for part in parts)

    def reference_log_probs(self, rows: Sequence[Example]) -> torch.Tensor:
        """A column for each row, with the sum for each of its answers."""
        if self.plan.reference != "precomputed":
            return self._reference(rows)
        return torch.tensor(
            [self._precomputed[_key(row)] for row in rows], device=self.args.device
        ).T

    def batch_of(self, rows: Sequence[Example]) -> dict[str, torch.Tensor]:
        """As TRL lays them out. Of pairs, the rejected stand below the chosen."""
        sequences = [*chain(*zip(*map(sides_of, rows), strict=True))]
        inputs = padded(sequences, self.processing_class.pad_token_id, None)
        inputs["completion_mask"] = (inputs.pop("labels") != NO_LOSS).long()
        return inputs

    @property
    def policy(self) -> Callable[..., FusedCausalLMOutput]:
        """What TRL's loss calls for log-probabilities."""
        is_fast = {"packing", "labelled_head"} & {*self.techniques}
        return self._fast_log_probs if is_fast else self.model

    def _reference(self, rows: Sequence[Example]) -> torch.Tensor:
        inputs = internals.on_its_device(self, self.batch_of(rows))
        with checkpointing_hidden(self.model):
            sums = self.compute_ref_log_probs(self.policy, inputs)
        return torch.stack([each for each in sums if each is not None])

    def _fast_log_probs(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        labels: torch.Tensor,
        **_: object,
    ) -> FusedCausalLMOutput:
        """What TRL only logs, it is given as zeros."""
        whole = zip(
            input_ids.tolist(), labels.tolist(), attention_mask.sum(1).tolist(), strict=True
        )
        rows = [Example(input_ids=ids[:n], labels=targets[:n]) for ids, targets, n in whole]
        groups, shares = self.families(len(rows)), "shared_prefix" in self.techniques
        families = ([rows[index] for index in group] for group in groups)
        inputs = self.laid_out(*((each, shape_of(each).prefix * shares) for each in families))
        logs, balance = self.forward_pass(inputs)
        is_trained, order = labels[:, 1:] != NO_LOSS, [*chain(*groups)]
        by_row = dict(zip(order, logs.split(is_trained.sum(1)[order].tolist()), strict=True))
        zeros = logs.new_zeros(is_trained.shape)
        logs = zeros.masked_scatter(is_trained, torch.cat([by_row[n] for n in sorted(order)]))
        return FusedCausalLMOutput(
            log_probs=logs, entropy=zeros, mean_logits=zeros, is_top1=zeros > 0, aux_loss=balance
        )


def _key(row: Example) -> int:
    return hash(tuple((*side["input_ids"], *side["labels"]) for side in sides_of(row)))
