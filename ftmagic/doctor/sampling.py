"""The user's own GRPO trainer: real groups from it, and a batch of them for the trial."""

import copy
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from ftmagic.doctor.batches import NoBatches
from ftmagic.engine.checkpointing import enable_checkpointing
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


def sample_groups(stand_in: Any, progress: Callable[[int, int], None]) -> tuple[Sampled, Any]:
    """The batch holds the completions that stand out most from their groups."""
    if stand_in.use_vllm or stand_in.environment_factories or stand_in.tools:
        raise NoBatches("Sampling by vLLM or with tools has effects that cannot be undone.")
    if getattr(stand_in.args, libraries.checkpointing_field()):
        enable_checkpointing(stand_in.model)
    stand_in.model.train()
    scored: list[dict[str, Any]] = []

    def sample(rows: Any) -> list[SampledGroup]:
        scored.append(internals.sample_and_score(stand_in, rows))
        return last_groups(stand_in, scored[-1], stand_in.num_generations)

    # The loader gives each batch once for every step that learns from it.
    repeats = stand_in.args.steps_per_generation * stand_in.num_iterations
    batches = islice(stand_in.get_train_dataloader(), 0, MOST_GROUPS * repeats, repeats)
    sampled = sample_until_told_apart(stand_in, batches, sample, progress)
    batch = max(scored, key=lambda each: float(each["advantages"].abs().max()))
    chosen = batch["advantages"].abs().argsort()[-stand_in.args.per_device_train_batch_size :]
    prompt = batch["prompt_ids"][0][batch["prompt_mask"][0].bool()].tolist()
    batch = {k: v[chosen] if torch.is_tensor(v) and v.dim() else v for k, v in batch.items()}
    differs = _greedy(stand_in, prompt, is_training=True) != _greedy(
        stand_in, prompt, is_training=False
    )
    return sampled.model_copy(update={"differs_in_training": differs}), batch


def _greedy(stand_in: Any, prompt: list[int], *, is_training: bool) -> Any:
    stand_in.model.train(is_training)
    stand_in.generation_config = config = copy.deepcopy(stand_in.generation_config)
    config.top_k, config.max_new_tokens = 1, min(config.max_new_tokens, _GREEDY_TOKENS)
    return internals.complete_once(stand_in, prompt)
