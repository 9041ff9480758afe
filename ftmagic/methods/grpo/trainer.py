"""GRPO: each step samples a group for each of its prompts, and TRL's loss learns from them."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import compress
from operator import add
from statistics import fmean, pstdev
from typing import Any

import torch
from transformers import PreTrainedModel, TrainingArguments
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, pad

from ftmagic.engine.distributed import ProcessGroup
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.engine.switches import checkpointing_hidden
from ftmagic.engine.trainer import Setup, Share, StepBatch
from ftmagic.host import internals
from ftmagic.methods.grpo.rewards import receive_rewards
from ftmagic.methods.grpo.sampling import (
    MOST_GROUPS,
    SampledGroup,
    can_decode,
    decode,
    examples_of,
    last_groups,
    sample_until_told_apart,
)
from ftmagic.methods.trainers import PolicyTrainer
from ftmagic.models.architecture import architecture_of
from ftmagic.records.costs import StepShape
from ftmagic.records.data import NO_LOSS, TokenRow
from ftmagic.records.facts import Sampled
from ftmagic.serving.samplers import LogitsNotFinite, are_finite
from ftmagic.serving.turns import with_system

_OVER_ALL_TOKENS = ("dapo", "cispo", "vespo")


class MethodTrainer(internals.OwnSampling, PolicyTrainer, GRPOTrainer):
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

        self._groups: list[SampledGroup] = []

    def sample(self, rows: Sequence[TokenRow]) -> tuple[Inputs, list[SampledGroup]]:
        """TRL's batch of scored completions, and the same for people to read."""
        size = self.num_generations if self.model.training else self.num_generations_eval
        self.prompt_ids = [row["input_ids"] for row in rows for _ in range(size)]
        records = [json.loads(row["row"]) for row in rows for _ in range(size)]
        for record in records:
            record["messages"] = with_system(record["messages"], self.setup.system)
        inputs = [{"prompt": each["messages"][-1]["content"], "record": each} for each in records]
        with checkpointing_hidden(self.model):
            scored = self.retrying(lambda: internals.sample_and_score(self, inputs))
        return scored, last_groups(self, scored, size)

    def complete(self, prompt_ids: list[list[int]], generate: Callable[[Any], Any]) -> Any:
        """Sample completions in eval mode, as many at a time as the plan has room for."""
        if self.use_vllm:
            return generate(prompt_ids)
        with self.decoding(self.techniques):
            if self.techniques and can_decode(self.args):
                return decode(self, prompt_ids), None, None
            size = self.plan.sampled_at_once
            parts = (prompt_ids[start : start + size] for start in range(0, len(prompt_ids), size))
            # On CUDA, sampling from NaN is a device assert.
            with self.architecture.head.register_forward_hook(_refuse_unless_finite):
                return [ids for each in parts for ids in generate(each)[0]], None, None

    def prefix_groups(self, rows: Sequence[TokenRow]) -> list[list[int]]:
        by_prompt = defaultdict(list)
        for position, row in enumerate(rows):
            by_prompt[tuple(row["input_ids"][: row["labels"].count(NO_LOSS)])].append(position)
        return list(by_prompt.values())

    def prefix_of(self, rows: Sequence[TokenRow]) -> int:
        return rows[0]["labels"].count(NO_LOSS) - 1

    def completion_log_probs(
        self, model: object, compute: Callable[..., Any], *inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """The completions' log-probabilities.

        Without gradients they are a whole step's, such as the reference's, and so is split here.
        """
        (ids, mask, kept), is_fast = inputs, self.is_fast and model is not self.ref_model
        if torch.is_grad_enabled():
            log_probs, entropy, balance = compute(self.policy if is_fast else model, *inputs)
            # TRL only logs it, and the surprise at tokens that were drawn estimates it.
            return log_probs, -log_probs.detach() if is_fast else entropy, balance
        shape = self._shape_of(ids[:, :-kept], mask[:, :-kept], mask[:, -kept:], is_fast)
        log_probs = torch.zeros(len(ids), kept, device=ids.device)
        for part in replace(self.batcher, packs=self.batcher.packs and is_fast).split(shape):
            scored = compute(self.policy if is_fast else model, ids[part], mask[part], kept)
            log_probs[part] = scored[0]
        return log_probs, None, None

    def _shape_of(
        self, prompts: torch.Tensor, asked: torch.Tensor, answered: torch.Tensor, is_fast: bool
    ) -> StepShape:
        """The step's shape, from TRL's padded batch.

        TRL's own pass pads every prompt to the longest.
        """
        before, after = asked.sum(1).tolist(), answered.sum(1).tolist()
        numbers: dict[tuple[int, ...], int] = {}
        groups = [
            (numbers.setdefault(tuple(ids), len(numbers)), length - 1)
            for ids, length in zip(prompts.tolist(), before, strict=True)
        ]
        before = before if is_fast else [max(before)] * len(before)
        shape = StepShape(lengths=[*map(add, before, after)], trained=after, groups=groups)
        return shape.as_computed(self.techniques if is_fast else ())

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

    def trial_batch(self, rows: Sequence[TokenRow], positions: list[int], prefix: int) -> StepBatch:
        """Completions of the greatest length, half of them above their group and half below."""
        prompts = [rows[position // self.num_generations]["input_ids"] for position in positions]
        longest, most = torch.tensor(max(prompts, key=len)), self.max_completion_length
        ids, masks = (
            pad(list(map(torch.tensor, each)), padding_side="left")
            for each in (prompts, [[1] * len(each) for each in prompts])
        )
        completion = longest.repeat(most)[: most + len(prompts)]
        zeros, ones = torch.zeros(most), torch.ones(most, dtype=torch.long)
        made_up = {"completion_mask": ones, "ref_per_token_logps": zeros - 5}
        made_up |= {"sampling_per_token_logps": zeros + torch.nan}
        scored = [
            made_up
            | {"prompt_ids": ids[n], "prompt_mask": masks[n]}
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
            int(sum(row[f"{k}_mask"].sum() for row in own)) for k in ("prompt", "completion")
        )
        is_by_token = self.loss_type in (*_OVER_ALL_TOKENS, "bnpo")
        count = sum(group.all_gather(answered if is_by_token else len(own)))
        if own and self.is_fast and not (self.beta or self.aux_loss_enabled):
            # Without an advantage, as in a group that ties, a row has no loss and no gradient.
            has_advantage = torch.stack([row["advantages"] for row in own]).bool().tolist()
            own = [*compress(own, has_advantage)] or own[:1]

        def shape() -> StepShape:
            if not own:
                return StepShape(lengths=[], trained=[])
            names = ("prompt_ids", "prompt_mask", "completion_mask")
            prompts, before, after = (torch.stack([row[name] for row in own]) for name in names)
            return self._shape_of(prompts, before, after, self.is_fast)

        return Share(own, shape, max(count, 1), asked + answered)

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


def _refuse_unless_finite(head: object, inputs: object, logits: torch.Tensor) -> None:
    if not are_finite(logits[:, -1]).all():
        raise LogitsNotFinite(logits.dtype)


def _figures(groups: Sequence[SampledGroup]) -> dict[str, float]:
    figures = {"reward": fmean(total for each in groups for total in each.totals)}
    for name in groups[0].rewards if len(groups[0].rewards) > 1 else ():
        if given := [value for each in groups for value in each.given(name)]:
            figures[f"reward_{name}"] = fmean(given)
    return figures | {"cut_off": fmean(each.cut_off_share for each in groups)}
