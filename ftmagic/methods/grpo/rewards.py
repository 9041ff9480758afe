"""The user's reward functions in the worker: called as TRL calls them, and held to their word."""

import inspect
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ftmagic.host.scratch import awaited, code_failure, receive_code
from ftmagic.host.secrets import scrubbed
from ftmagic.messages import FtmagicError, code, counted, did_you_mean, shortened
from ftmagic.serving.turns import Row

_FROM_TRL = ("completion_ids", "trainer_state", "log_extra", "log_metric")
_A_NUMBER_EACH = "Return a list with a number for each of `completions`."


def receive_rewards(scratch: Path) -> list["CheckedReward"]:
    return [CheckedReward(*each) for each in receive_code(scratch, "rewards").items()]


class CheckedReward:
    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self.__name__, self._function = name, function

    def __call__(
        self, record: list[Row], completions: list[str], **others: Any
    ) -> list[float | None]:
        offered = _as_trl_would(record, completions) | {k: others[k] for k in _FROM_TRL}
        arguments = self._wanted(offered)
        try:
            result = awaited(self._function(**arguments))
        except Exception as error:
            example = shortened(repr(offered["completions"][0]), 120)
            fix = f"Mend it. Each of `completions` is like this: {example}"
            raise code_failure(
                "reward", f"The reward `{self.__name__}` failed", error, fix
            ) from None
        return self._numbers(result, len(completions))

    def _wanted(self, offered: dict[str, object]) -> dict[str, object]:
        parameters = inspect.signature(self._function).parameters.values()
        named = [
            each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ]
        for each in named:
            if each.default is each.empty and each.name not in offered:
                can_take = code(name for name in offered if name not in _FROM_TRL)
                fix = f"{did_you_mean(each.name, offered)} It can take {can_take}, each a list."
                raise FtmagicError(
                    f"The reward `{self.__name__}` takes `{each.name}`, and the rows have no such "
                    "column.",
                    fix.lstrip(),
                    id="reward-failed",
                )
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        return {k: v for k, v in offered.items() if takes_all or k in (each.name for each in named)}

    def _numbers(self, result: object, count: int) -> list[float | None]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            fault = f"returned `{shortened(repr(values))}`, which is no list"
        elif len(values) != count:
            fault = f"returned {counted(len(values), 'value')} for {count} completions"
        elif wrong := [each for each in values if each is not None and not _is_number(each)]:
            fault = f"returned `{shortened(repr(wrong[0]))}`, which is no finite number"
        else:
            return [None if each is None else float(each) for each in values]
        message = scrubbed(f"The reward `{self.__name__}` {fault}.")
        raise FtmagicError(message, _A_NUMBER_EACH, id="reward-failed")


def _as_trl_would(records: list[Row], texts: list[str]) -> dict[str, Any]:
    """Texts where the prompts were texts, and else conversations."""
    names = dict.fromkeys(name for record in records for name in record["columns"])
    return {name: [record["columns"].get(name) for record in records] for name in names} | {
        "prompts": [
            r["messages"][-1]["content"] if r["is_text"] else r["messages"] for r in records
        ],
        "completions": [
            text if record["is_text"] else [{"role": "assistant", "content": text}]
            for record, text in zip(records, texts, strict=True)
        ],
    }


def _is_number(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and math.isfinite(value)
