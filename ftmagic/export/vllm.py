"""`predict` through a vLLM server, which reads and writes the tokens that our decoder would.

It is a process of its own, so the GPU is free again once the table is done.
"""

import math
import os
import shutil
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftmagic.export.servers import Server, started
from ftmagic.export.weights import refuse_without_memory, saved_precision, write_weights
from ftmagic.inference.tuned_model import TunedModel
from ftmagic.messages import FtmagicError
from ftmagic.models.device import find_device
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.facts import Planned
from ftmagic.serving.samplers import AmongLabels, ByGrammar, Generation, Greedy

_ROWS_WORTH_ITS_START = 10_000
_MOST_PROMPTS = 1024  # that it takes in one request
_OPTIONS = {
    "--host": "127.0.0.1",
    "--max-model-len": "auto",
    "--generation-config": "vllm",
    # A label's confidence is its share among the allowed tokens.
    "--logprobs-mode": "processed_logprobs",
    "--max-logprobs": "-1",
    "--structured-outputs-config.backend": "guidance",
}
_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": ""}


def is_worth_it(rows: int) -> bool:
    return rows >= _ROWS_WORTH_ITS_START and bool(_program()) and find_device().kind == "cuda"


@contextmanager
def in_vllm(take: Callable[[], TunedModel], recipe: Recipe, facts: Planned) -> Iterator[TunedModel]:
    """`take` gives up the trained model, which is merged."""
    if not (program := _program()):
        raise FtmagicError("vLLM is not installed.", "Run `%pip install vllm`.")
    refuse_without_memory(recipe, facts)
    with tempfile.TemporaryDirectory(prefix="ftmagic-vllm-") as local:
        write_weights(tuned := take(), recipe, facts, merged := Path(local, "model"))
        device = find_device()
        options = _OPTIONS | {
            "--gpu-memory-utilization": f"{0.9 * device.free_bytes / device.total_bytes:.3f}"
        }
        if device.kind == "cuda" and not can_run(saved_precision(facts), device):
            options["--dtype"] = "float32"  # it would take fp16 in the place of bf16
        words = [program, "serve", merged, *(f"{key}={value}" for key, value in options.items())]
        if recipe.trust_remote_code:
            words.append("--trust-remote-code")
        with started("vLLM", lambda port: ([*words, "--port", port], _VARIABLES), "/health") as it:
            context = it.ask("/v1/models")["data"][0]["max_model_len"]
            format = tuned.format.model_copy(update={"context": context})
            yield replace(tuned, format=format, backend=_Completions(it).finish)


def _program() -> str | None:
    """A kernel's own scripts are often not on its `PATH`."""
    folders = sysconfig.get_path("scripts"), *os.get_exec_path()
    return shutil.which("vllm", path=os.pathsep.join(folders))


@dataclass(frozen=True)
class _Completions:
    server: Server

    def finish(self, generations: list[Generation], sampler: Greedy) -> None:
        if isinstance(sampler, AmongLabels):
            self._among_labels(generations, sampler)
            return
        order: dict[str, object] = {"stop_token_ids": list(sampler.stop_ids)}
        if isinstance(sampler, ByGrammar):
            for generation in generations:
                generation.max_new_tokens = min(generation.max_new_tokens, sampler.most)
                generation.grammar = generation.grammar or sampler.grammar
        groups = _grouped(generations, lambda each: (each.max_new_tokens, each.grammar))
        for (max_new_tokens, grammar), alike in groups:
            held = {"structured_outputs": {"grammar": grammar}} if grammar else {}
            for generation, reply in self._ask(
                alike, order | held | {"max_tokens": max_new_tokens}
            ):
                generation.tokens, generation.is_complete = (
                    reply["token_ids"],
                    reply["finish_reason"] == "stop",
                )

    def _among_labels(self, generations: list[Generation], sampler: AmongLabels) -> None:
        """A token at a time, where labels part. Its prefix cache keeps each row's prompt."""
        for generation in generations:
            sampler.begin(generation)
        while generations := [each for each in generations if each.is_open]:
            for allowed, alike in _grouped(generations, lambda each: tuple(each.state.children)):
                order: dict[str, object] = {"allowed_token_ids": allowed, "max_tokens": 1}
                order |= {"logprobs": len(allowed), "return_tokens_as_token_ids": True}
                for generation, reply in self._ask(alike, order):
                    found = reply["logprobs"]["top_logprobs"][0]
                    logs = {token: found.get(f"token_id:{token}", -math.inf) for token in allowed}
                    sampler.take(generation, {token: math.exp(n) for token, n in logs.items()})

    def _ask(
        self, generations: list[Generation], order: dict[str, object]
    ) -> Iterator[tuple[Generation, Any]]:
        for start in range(0, len(generations), _MOST_PROMPTS):
            some = generations[start : start + _MOST_PROMPTS]
            asked = {"prompt": [each.ids for each in some], "return_token_ids": True}
            replies = self.server.ask("/v1/completions", order | asked | {"temperature": 0})
            yield from ((some[reply["index"]], reply) for reply in replies["choices"])


def _grouped(
    generations: list[Generation], key: Callable[[Generation], Any]
) -> list[tuple[Any, list[Generation]]]:
    groups = defaultdict(list)
    for generation in generations:
        groups[key(generation)].append(generation)
    return list(groups.items())
