"""Groups of completions as a GRPO trainer sampled and scored them, and what they add up to."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, TypeVar

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.host import internals
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import shortened
from ftmagic.methods.grpo.hidden_tokens import hidden_from, reward_calls
from ftmagic.records.facts import Completion, RewardSpread, Sampled

if TYPE_CHECKING:
    from transformers import Trainer


FEWEST_GROUPS = 4
# While every group ties, the trial goes on to this many: a reward may only be hard to earn.
MOST_GROUPS = 16
_PROMPT_CHARACTERS, _TEXT_CHARACTERS = 300, 600

T = TypeVar("T")


@dataclass(frozen=True)
class SampledGroup:
    prompt: str
    texts: list[str]
    rewards: dict[str, list[float]]
    """NaN where a function passed."""
    totals: list[float]
    cut_off_share: float
    mean_tokens: float

    @property
    def is_tied(self) -> bool:
        return math.isclose(min(self.totals), max(self.totals), abs_tol=1e-9)

    def given(self, name: str) -> list[float]:
        return [value for value in self.rewards[name] if not math.isnan(value)]


def last_groups(trainer: "Trainer", scored: Inputs, size: int) -> list[SampledGroup]:
    """Of the batch that the trainer has just scored, from what it keeps for its own log."""
    count, logs = len(scored["advantages"]), internals.logged_completions(trainer)
    prompts, texts = ([*map(_text, logs[part])][-count:] for part in ("prompt", "completion"))
    rewards = {name: list(logs["rewards"][name])[-count:] for name in trainer.reward_func_names}
    weights = trainer.reward_weights.tolist()
    totals = [
        sum(w * value for w, value in zip(weights, row, strict=True) if not math.isnan(value))
        for row in zip(*rewards.values(), strict=True)
    ]
    metrics = internals.running_metrics(trainer)
    tokens = float(scored["prompt_mask"].sum()) / count + metrics["completions/mean_length"][-1]
    return [
        SampledGroup(
            prompts[start],
            texts[start : start + size],
            {name: values[start : start + size] for name, values in rewards.items()},
            totals[start : start + size],
            metrics["completions/clipped_ratio"][-1],
            tokens,
        )
        for start in range(0, count - size + 1, size)
    ]


def examples_of(groups: Sequence[SampledGroup]) -> list[Completion]:
    """The best and the worst of the group in which they lie furthest apart."""
    group = max(groups, key=lambda each: max(each.totals) - min(each.totals))
    ranked = sorted(zip(group.totals, group.texts, strict=True), reverse=True)
    prompt = shortened(scrubbed(group.prompt), _PROMPT_CHARACTERS)
    return [
        Completion(prompt=prompt, text=shortened(scrubbed(text), _TEXT_CHARACTERS), reward=total)
        for total, text in (ranked[0], ranked[-1])
    ]


def sample_until_told_apart(
    trainer: "Trainer",
    batches: Iterable[T],
    sample: Callable[[T], list[SampledGroup]],
    progress: Callable[[int, int], None],
) -> Sampled:
    groups: list[SampledGroup] = []
    started = time.monotonic()
    with reward_calls(trainer) as calls:
        for batch in batches:
            groups += sample(batch)
            wanted = MOST_GROUPS if all(each.is_tied for each in groups) else FEWEST_GROUPS
            progress(min(len(groups), wanted), wanted)
            if len(groups) >= wanted:
                break
    seconds, rewards = time.monotonic() - started, []
    for each in (_spread(name, groups) for name in groups[0].rewards):
        token = None if each.spread else hidden_from(trainer, each.name, calls)
        rewards.append(each.model_copy(update={"looks_for": token}))
    return Sampled(
        groups=len(groups),
        group_size=len(groups[0].texts),
        tied_groups=sum(each.is_tied for each in groups),
        rewards=rewards,
        cut_off_share=fmean(each.cut_off_share for each in groups),
        most_tokens=trainer.max_completion_length,
        drops_cut_off=trainer.mask_truncated_completions,
        mean_tokens=fmean(each.mean_tokens for each in groups),
        seconds_per_group=seconds / len(groups),
        examples=examples_of(groups),
    )


def _spread(name: str, groups: Sequence[SampledGroup]) -> RewardSpread:
    given = [values for each in groups if (values := each.given(name))] or [[0.0]]
    return RewardSpread(name=name, mean=fmean(map(fmean, given)), spread=fmean(map(pstdev, given)))


def _text(turns: Any) -> str:
    return turns if isinstance(turns, str) else str(turns[-1].get("content", ""))
