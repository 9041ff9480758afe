"""The user's own GRPO trainer: real groups from it, and a batch of them for the trial."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from transformers import Trainer

from ftmagic.doctor.batches import NoBatches
from ftmagic.engine.checkpointing import enable_checkpointing
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.host import internals
from ftmagic.methods.grpo.sampling import (
    MOST_GROUPS,
    SampledGroup,
    last_groups,
    sample_until_told_apart,
)
from ftmagic.models import libraries
from ftmagic.records.facts import Sampled

_GREEDY_TOKENS = 8


def sample_groups(
    trainer_copy: Trainer, progress: Callable[[int, int], None]
) -> tuple[Sampled, Inputs]:
    """The batch holds the completions that stand out most from their groups."""
    if trainer_copy.use_vllm or trainer_copy.environment_factories or trainer_copy.tools:
        raise NoBatches("Sampling by vLLM or with tools has effects that cannot be undone.")
    if getattr(trainer_copy.args, libraries.checkpointing_field()):
        enable_checkpointing(trainer_copy.model)
    trainer_copy.model.train()
    scored: list[Inputs] = []

    def sample(rows: object) -> list[SampledGroup]:
        scored.append(internals.sample_and_score(trainer_copy, rows))
        return last_groups(trainer_copy, scored[-1], trainer_copy.num_generations)

    # The loader gives each batch once for every step that learns from it.
    repeats = trainer_copy.args.steps_per_generation * trainer_copy.num_iterations
    batches = islice(trainer_copy.get_train_dataloader(), 0, MOST_GROUPS * repeats, repeats)
    sampled = sample_until_told_apart(trainer_copy, batches, sample, progress)
    batch = max(scored, key=lambda each: float(each["advantages"].abs().max()))
    chosen = batch["advantages"].abs().argsort()[-trainer_copy.args.per_device_train_batch_size :]
    prompt = batch["prompt_ids"][0][batch["prompt_mask"][0].bool()].tolist()
    batch = {k: v[chosen] if torch.is_tensor(v) and v.dim() else v for k, v in batch.items()}
    differs = _greedy(trainer_copy, prompt, is_training=True) != _greedy(
        trainer_copy, prompt, is_training=False
    )
    return sampled.model_copy(update={"differs_in_training": differs}), batch


def _greedy(trainer_copy: Trainer, prompt: list[int], *, is_training: bool) -> Any:
    trainer_copy.model.train(is_training)
    trainer_copy.generation_config = config = copy.deepcopy(trainer_copy.generation_config)
    config.top_k, config.max_new_tokens = 1, min(config.max_new_tokens, _GREEDY_TOKENS)
    return internals.complete_once(trainer_copy, prompt)
