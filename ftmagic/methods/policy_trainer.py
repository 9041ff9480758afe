"""A trainer whose loss is TRL's own, on log-probabilities that come from the fast path."""

from collections.abc import Callable, Sequence
from itertools import chain, compress

import torch
from trl.trainer.utils import FusedCausalLMOutput

from ftmagic.engine.schedule import shape_of
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.records.examples import NO_LOSS, TokenRow


class PolicyTrainer(BaseTrainer):
    def families(self, rows: Sequence[TokenRow]) -> list[list[int]]:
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
        groups, shares = self.families(rows), "shared_prefix" in self.techniques
        families = ([rows[index] for index in group] for group in groups)
        inputs = self.laid_out(*((each, self.prefix_of(each) * shares) for each in families))
        logs, balance = self.forward_pass(inputs)
        is_trained, order = labels[:, 1:] != NO_LOSS, [*chain(*groups)]
        counts = [sum(label != NO_LOSS for label in rows[index]["labels"][1:]) for index in order]
        by_row = dict(zip(order, logs.split(counts), strict=True))
        zeros = logs.new_zeros(is_trained.shape)
        logs = zeros.masked_scatter(is_trained, torch.cat([by_row[n] for n in sorted(order)]))
        return FusedCausalLMOutput(
            log_probs=logs, entropy=zeros, mean_logits=zeros, is_top1=zeros > 0, aux_loss=balance
        )
