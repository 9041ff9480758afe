"""GRPO: each step samples a group for each of its prompts, and TRL's loss learns from them."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, pstdev
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head

from ftmagic.engine.checkpointing import checkpointing_hidden
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.group import ProcessGroup
from ftmagic.engine.rng import rng_state_kept
from ftmagic.engine.trainer import BaseTrainer, Setup, Share, StepBatch
from ftmagic.host import internals
from ftmagic.methods.grpo.rewards import receive_rewards
from ftmagic.methods.grpo.sampling import (
    MOST_GROUPS,
    SampledGroup,
    examples_of,
    last_groups,
    sample_until_told_apart,
)
from ftmagic.models.architecture import architecture_of
from ftmagic.records.costs import StepShape
from ftmagic.records.examples import Example, with_system
from ftmagic.records.facts import Sampled

_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")


class MethodTrainer(internals.OwnSampling, BaseTrainer, GRPOTrainer):
    def __init__(
        self, setup: Setup, *, model: PreTrainedModel, args: TrainingArguments, **arguments: object
    ) -> None:
        architecture_of(model).base.generation_config.eos_token_id = setup.data.template.stop_ids
        beta, frozen = args.beta, None
        if setup.plan.reference == "model":  # TRL would load one by its name, whatever the start
            args.beta, frozen = 0.0, copy.deepcopy(model).requires_grad_(False).eval()
            add_fused_lm_head(frozen, temperature=args.temperature)
        rewards = receive_rewards(setup.scratch)
        super().__init__(setup, model=model, args=args, reward_funcs=rewards, **arguments)
        self.beta, self.ref_model = beta, frozen
        args.per_device_train_batch_size = 1  # now only for the reference's pass
        self._groups: list[SampledGroup] = []

    def sample(self, rows: Sequence[Example]) -> tuple[Inputs, list[SampledGroup]]:
        """TRL's batch of scored completions, and the same for people to read."""
        size = self.num_generations if self.model.training else self.num_generations_eval
        self.prompt_ids = [row["input_ids"] for row in rows for _ in range(size)]
        records = [json.loads(row["row"]) for row in rows for _ in range(size)]
        for record in records:
            record["messages"] = with_system(record["messages"], self.setup.system)
        inputs = [{"prompt": each["messages"][-1]["content"], "record": each} for each in records]
        with checkpointing_hidden(self.model):
            scored = self.within_memory(lambda: internals.sample_and_score(self, inputs))
        return scored, last_groups(self, scored, size)

    def complete(self, prompt_ids: list[list[int]], generate: Callable[[Any], Any]) -> Any:
        """In eval mode, as many at a time as the plan has room for."""
        if self.use_vllm:
            return generate(prompt_ids)
        was_training = self.model.training
        self.model.eval()
        try:
            size = self.plan.sampled_at_once
            parts = (prompt_ids[start : start + size] for start in range(0, len(prompt_ids), size))
            completions = [ids for each in parts for ids in generate(each)[0]]
        finally:
            self.model.train(was_training)
        return completions, None, None

    def before_trial(self, progress: Callable[[int, int], None]) -> Sampled:
        group, steps = self.setup.group, self.setup.schedule.updates(MOST_GROUPS)
        self.model.train()
        with rng_state_kept(self.args.device):
            torch.manual_seed(self.args.seed)  # so that all ranks come to one verdict
            sampled = sample_until_told_apart(
                self,
                (rows[: -(-len(rows) // group.size)] for rows in steps),
                lambda rows: self.sample([self.train_dataset[row] for row in rows])[1],
                progress,
            )
        return group.broadcast(sampled)

    def trial_batch(self, rows: Sequence[Example], positions: list[int], prefix: int) -> StepBatch:
        """Completions of the greatest length, half of them above their group and half below."""
        prompts = [rows[position // self.num_generations]["input_ids"] for position in positions]
        longest, most = torch.tensor(max(prompts, key=len)), self.max_completion_length
        completion = longest.repeat(most)[: most + len(prompts)]
        zeros, ones = torch.zeros(most), torch.ones(most, dtype=torch.long)
        made_up = {"prompt_ids": longest, "prompt_mask": torch.ones_like(longest)}
        made_up |= {"completion_mask": ones, "ref_per_token_logps": zeros - 5}
        made_up |= {"sampling_per_token_logps": zeros + torch.nan}
        scored = [
            made_up
            | {"completion_ids": completion.roll(n)[:most], "advantages": torch.tensor((-1.0) ** n)}
            for n in range(len(prompts))
        ]
        return {"scored": scored, "prefix": 0}

    def share(self, update: StepBatch, group: ProcessGroup) -> Share:
        own, self._groups = update.get("scored", []), []
        if prompts := update.get("rows", [])[group.rank :: group.size]:
            batch, self._groups = self.sample(prompts)
            del batch["num_items_in_batch"]
            own = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        asked, answered = (
            [int(row[f"{k}_mask"].sum()) for row in own] for k in ("prompt", "completion")
        )
        is_by_token = self.loss_type in (*_OVER_ALL_TOKENS, "bnpo")
        count = sum(group.all_gather(sum(answered) if is_by_token else len(own)))
        shape = StepShape(lengths=[max(asked) + n for n in answered], trained=answered)
        return Share(own, shape, max(count, 1), sum(asked) + sum(answered))

    def micro_batch(self, rows: Sequence[Inputs], prefix: int) -> Inputs:
        batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        asked = int(batch["prompt_mask"].sum(1).max())
        answered = max(int(batch["completion_mask"].sum(1).max()), 1)
        return {
            name: values
            if values.dim() == 1
            else (values[:, -asked:] if name.startswith("prompt") else values[:, :answered])
            for name, values in batch.items()
        }

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, num_items_in_batch: float
    ) -> torch.Tensor:
        tokens, rows = inputs["completion_mask"].sum(), len(inputs["completion_mask"])
        self.current_gradient_accumulation_steps = 1  # so that TRL gives this micro-batch's mean
        mean: torch.Tensor = super().compute_loss(model, inputs | {"num_items_in_batch": tokens})
        is_by_token = self.loss_type in (*_OVER_ALL_TOKENS, "bnpo")
        return mean * (int(tokens) if is_by_token else rows) / float(num_items_in_batch)

    def training_step(
        self, model: torch.nn.Module, inputs: StepBatch, num_items_in_batch: object = None
    ) -> torch.Tensor:
        loss = super().training_step(model, inputs)
        if "rows" in inputs:
            groups = [each for part in self.setup.group.all_gather(self._groups) for each in part]
            self.last_metrics |= _figures(groups) | {
                "reward_spread": fmean(pstdev(each.totals) for each in groups),
                "tied": fmean(each.is_tied for each in groups),
            }
            self.last_samples = examples_of(groups)
        return loss

    def score(
        self, updates: Iterable[StepBatch], group: ProcessGroup | None = None
    ) -> dict[str, float]:
        """The same draws each time, so that only the model differs."""
        group, own = group or self.setup.group, []
        rows = [row for update in updates for row in update["rows"]][group.rank :: group.size]
        size = max(self.plan.batch_size // self.num_generations_eval, 1)
        self.model.eval()
        with rng_state_kept(self.args.device):
            torch.manual_seed(self.args.seed)
            for start in range(0, len(rows), size):
                own += self.sample(rows[start : start + size])[1]
        groups = [each for part in group.all_gather(own) for each in part]
        self.last_rewards = [fmean(each.totals) for each in groups]
        return _figures(groups)


def _figures(groups: Sequence[SampledGroup]) -> dict[str, float]:
    figures = {"reward": fmean(total for each in groups for total in each.totals)}
    for name in groups[0].rewards if len(groups[0].rewards) > 1 else ():
        if given := [value for each in groups for value in each.given(name)]:
            figures[f"reward_{name}"] = fmean(given)
    return figures | {"cut_off": fmean(each.cut_off_share for each in groups)}
