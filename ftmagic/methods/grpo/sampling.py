"""GRPO's completions: sampling them, and what the groups and their rewards add up to."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from trl import GRPOConfig, GRPOTrainer

from ftmagic.engine.fastpath.lora import readied_for_decoding
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.host import internals
from ftmagic.host.scratch import awaited
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import shortened
from ftmagic.models.description import longest_packed_row
from ftmagic.models.device import DTYPES
from ftmagic.records.facts import Completion, HiddenToken, RewardSpread, Sampled
from ftmagic.serving.decoding import BatchLimits, Decoder
from ftmagic.serving.samplers import Generation, Sampling, refuse_broken

if TYPE_CHECKING:
    from transformers import Trainer


_LEFT_TO_TRL = (
    "top_k",
    "min_p",
    "generation_kwargs",
    "cache_implementation",
    "use_transformers_continuous_batching",
)

Call = dict[str, Any]

FEWEST_GROUPS = 4
# While every group ties, the trial goes on to this many: a reward may only be hard to earn.
MOST_GROUPS = 16
_PROMPT_CHARACTERS, _TEXT_CHARACTERS = 300, 600

T = TypeVar("T")


def can_decode(args: GRPOConfig) -> bool:
    return args.repetition_penalty == 1 and not any(getattr(args, name) for name in _LEFT_TO_TRL)


def decode(trainer: GRPOTrainer, prompt_ids: list[list[int]]) -> list[list[int]]:
    context = getattr(trainer.architecture.text_config, "max_position_embeddings", None)
    most, plan = trainer.max_completion_length, trainer.plan
    rooms = (min(most, context - len(ids)) if context else most for ids in prompt_ids)
    generations = [
        Generation(ids, max(max_new_tokens, 1))
        for ids, max_new_tokens in zip(prompt_ids, rooms, strict=True)
    ]
    seed = int(torch.randint(sys.maxsize, ()))
    sampler = Sampling(trainer.eos_token_ids, trainer.temperature, trainer.args.top_p, seed)
    size, has_room = (
        BatchLimits(longest_packed_row(trainer.model, context), plan.sampled_at_once, sys.maxsize),
        plan.dequantizes_to_sample,
    )
    readied = readied_for_decoding(trainer.model, DTYPES[plan.precision])
    decoder = Decoder(trainer.model, trainer.processing_class.pad_token_id, context, size, sampler)
    with torch.no_grad(), readied if has_room else nullcontext(), trainer.accelerator.autocast():
        decoder.finish(generations, lambda done, total: None)
    refuse_broken(generations, trainer.model)
    return [each.tokens for each in generations]


@contextmanager
def reward_calls(trainer: "Trainer") -> Iterator[list[Call]]:
    """The arguments of each batch that the trainer scores meanwhile."""
    calls: list[Call] = []

    def record(rows: list[Any], prompts: object, completions: object, ids: object) -> None:
        columns = {name: [row[name] for row in rows] for name in rows[0].keys() - {"prompt"}}
        calls.append(
            columns | {"prompts": prompts, "completions": completions, "completion_ids": ids}
        )

    with internals.before_rewards(trainer, record):
        yield calls


def hidden_from(trainer: "Trainer", name: str, calls: list[Call]) -> HiddenToken | None:
    """A token that earns the reward once it is put back."""
    reward = trainer.reward_funcs[trainer.reward_func_names.index(name)]
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    special = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
    every = [ids for call in calls for ids in call["completion_ids"]]
    held = Counter(token for ids in every for token in special.intersection(ids))

    def scores(shown: set[int]) -> list[float]:
        others = {"trainer_state": trainer.state, "log_extra": _ignore, "log_metric": _ignore}
        results = []
        for call in calls:
            kept = [
                [i for i in ids if i in shown or i not in special] for ids in call["completion_ids"]
            ]
            texts = tokenizer.batch_decode(kept)
            if not isinstance(call["completions"][0], str):
                texts = [[{"role": "assistant", "content": text}] for text in texts]
            results += awaited(reward(**call | others | {"completions": texts}))
        return [each or 0.0 for each in results]

    with suppress(Exception):  # it was never meant to be given these, or it is a model
        if held and (best := sum(scores(set(held)))) > sum(scores(set())):
            token = next(
                each for each, _ in held.most_common() if sum(scores(set(held) - {each})) < best
            )
            text = tokenizer.convert_ids_to_tokens(token)
            return HiddenToken(text=text, id=token, completions=held[token])
    return None


def _ignore(*arguments: object, **options: object) -> None:
    pass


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
    """The groups of the batch that the trainer has just scored, from what it keeps for its own
    log."""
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
