"""`run.generate()`: its arguments, before any model is loaded."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any, TypedDict

from ftmagic.messages import FtmagicError
from ftmagic.runs.held_model import held_decoder
from ftmagic.runs.watch import Watch
from ftmagic.serving.cells import BadRow
from ftmagic.serving.turns import Tool, read_tools

Stream = bool | Callable[[str], object]


class Generating(TypedDict, total=False):
    max_new_tokens: int | None
    temperature: float
    top_p: float
    seed: int | None
    tools: object
    stream: Stream


def generate(
    run: Watch,
    prompts: Any,
    max_new_tokens: int | None,
    sampling: tuple[float, float, int | None],
    tools: object,
    stream: Stream,
) -> str | list[str]:
    listed = [prompts] if isinstance(prompts, str) else _prompt_list(prompts)
    refuse_no_tokens(max_new_tokens)
    temperature, top_p, _ = sampling
    if not (isinstance(temperature, Real) and temperature >= 0):
        raise FtmagicError("`temperature` must be 0 or more.", "At 0, answers are greedy.")
    if not (isinstance(top_p, Real) and 0 < top_p <= 1):
        raise FtmagicError("`top_p` must be above 0, and at most 1.", "At 1, any token can come.")
    if stream and len(listed) != 1:
        raise FtmagicError("`stream` follows one answer.", "Give it one prompt or conversation.")
    offered = None if tools is None else _tools(tools) if tools else []
    tell = partial(print, end="", flush=True) if stream is True else stream or None
    from ftmagic.serving.samplers import Sampling  # which imports torch

    tuned = held_decoder(run, "`generate`")
    sampler = Sampling(tuned.stop_ids, *sampling) if temperature else None
    answers = tuned.generate(listed, max_new_tokens, offered, sampler, tell)
    if stream is True:
        print()
    return answers[0] if isinstance(prompts, str) else answers


def refuse_no_tokens(max_new_tokens: int | None) -> None:
    if max_new_tokens is not None and not (
        isinstance(max_new_tokens, Integral) and max_new_tokens > 0
    ):
        raise FtmagicError("`max_new_tokens` must be 1 or more.", "Leave it out for the default.")


def _tools(tools: object) -> list[Tool]:
    try:
        return read_tools(tools, "tools")
    except BadRow as fault:
        raise FtmagicError(f"The tools cannot be read: {fault.cause}", fault.fix) from None


def _prompt_list(prompts: Any) -> list[Any]:
    if not isinstance(prompts, Iterable):
        message = f"`generate` was given {prompts!r:.40}, and no prompt."
        raise FtmagicError(message, "Give it a text, or a list of texts or conversations.")
    is_one_record = isinstance(prompts, Mapping) or hasattr(prompts, "columns")
    listed = [] if is_one_record else list(prompts)
    if is_one_record or any(isinstance(prompt, Mapping) for prompt in listed):
        raise FtmagicError(
            "`generate` takes a list, with a string or a whole conversation for each prompt.",
            "For one conversation write `generate([messages])`; for a table, give one column.",
        )
    for number, prompt in enumerate(listed):
        if not isinstance(prompt, Iterable):
            fix = "Remove it. `predict` takes empty rows, and gives each its reason."
            raise FtmagicError(f"Prompt {number} is {prompt!r}, and no text.", fix)
    return listed
