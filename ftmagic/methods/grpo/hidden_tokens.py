"""TRL takes special tokens out of the completions that rewards get. A reward may look for one."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ftmagic.host import internals
from ftmagic.records.facts import HiddenToken

if TYPE_CHECKING:
    from transformers import Trainer


Call = dict[str, Any]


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
            results += _called(reward, call | others | {"completions": texts})
        return [each or 0.0 for each in results]

    with suppress(Exception):  # it was never meant to be given these, or it is a model
        if held and (best := sum(scores(set(held)))) > sum(scores(set())):
            token = next(
                each for each, _ in held.most_common() if sum(scores(set(held) - {each})) < best
            )
            text = tokenizer.convert_ids_to_tokens(token)
            return HiddenToken(text=text, id=token, completions=held[token])
    return None


def _called(reward: Callable[..., Any], arguments: Call) -> list[float | None]:
    result = reward(**arguments)
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as thread:  # a kernel's own thread has a running loop
            result = thread.submit(asyncio.run, result).result()
    return list(result)


def _ignore(*arguments: object, **options: object) -> None:
    pass
