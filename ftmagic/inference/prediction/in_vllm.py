"""Drafts finished by a vLLM server, which reads and writes the tokens that ftmagic's decoder would.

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

from ftmagic.engine.decoding.choosers import Draft, Greedy
from ftmagic.inference.exports.servers import Server, started
from ftmagic.inference.exports.weights import refuse_without_memory, saved_precision, write_weights
from ftmagic.inference.prediction.constraints import AmongLabels, ByGrammar
from ftmagic.inference.predictor import Predictor
from ftmagic.models.device import find_device
from ftmagic.preflight.planning.precision import can_run
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Facts

_ROWS_WORTH_ITS_START = 10_000
_MOST_PROMPTS = 1024  # that it takes in one request
_OPTIONS = {
    "--host": "127.0.0.1",
    "--max-model-len": "auto",
    "--generation-config": "vllm",
    # A label's confidence is its share among the allowed tokens.
    "--logprobs-mode": "processed_logprobs",
    "--structured-outputs-config.backend": "guidance",
}
_VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_API_KEY": ""}


def is_worth_it(rows: int) -> bool:
    return rows >= _ROWS_WORTH_ITS_START and bool(_program()) and find_device().kind == "cuda"


@contextmanager
def in_vllm(take: Callable[[], Predictor], recipe: Recipe, facts: Facts) -> Iterator[Predictor]:
    """`take` gives up the trained model, which is merged."""
    if not (program := _program()):
        raise FtmagicError("vLLM is not installed.", "Run `%pip install vllm`.")
    refuse_without_memory(recipe, facts)
    with tempfile.TemporaryDirectory(prefix="ftmagic-vllm-") as local:
        write_weights(like := take(), recipe, facts, merged := Path(local, "model"))
        device = find_device()
        options = _OPTIONS | {
            "--gpu-memory-utilization": f"{0.9 * device.free_bytes / device.total_bytes:.3f}"
        }
        if device.kind == "cuda" and not can_run(saved_precision(facts), device):
            options["--dtype"] = "float32"  # it would take fp16 in the place of bf16
        words = [program, "serve", merged, *(f"{key}={value}" for key, value in options.items())]
        words += ["--trust-remote-code"] * recipe.trust_remote_code
        with started("vLLM", lambda port: ([*words, "--port", port], _VARIABLES), "/health") as it:
            context = it.ask("/v1/models")["data"][0]["max_model_len"]
            yield replace(like, context=context, elsewhere=_Completions(it).finish)


def _program() -> str | None:
    """A kernel's own scripts are often not on its `PATH`."""
    folders = sysconfig.get_path("scripts"), *os.get_exec_path()
    return shutil.which("vllm", path=os.pathsep.join(folders))


@dataclass(frozen=True)
class _Completions:
    server: Server

    def finish(self, drafts: list[Draft], chooser: Greedy) -> None:
        if isinstance(chooser, AmongLabels):
            self._among_labels(drafts, chooser)
            return
        order: dict[str, object] = {"stop_token_ids": list(chooser.stop_ids)}
        if isinstance(chooser, ByGrammar):
            order["structured_outputs"] = {"grammar": chooser.grammar}
            for draft in drafts:
                draft.room = min(draft.room, chooser.most)
        for room, alike in _grouped(drafts, lambda draft: draft.room):
            for draft, reply in self._ask(alike, order | {"max_tokens": room}):
                draft.tokens, draft.is_whole = reply["token_ids"], reply["finish_reason"] == "stop"

    def _among_labels(self, drafts: list[Draft], chooser: AmongLabels) -> None:
        """A token at a time, where labels part. Its prefix cache keeps each row's prompt."""
        for draft in drafts:
            chooser.begin(draft)
        while drafts := [each for each in drafts if each.is_open]:
            for allowed, alike in _grouped(drafts, lambda draft: tuple(draft.state)):
                order = {"allowed_token_ids": allowed, "max_tokens": 1, "logprobs": 0}
                for draft, reply in self._ask(alike, order):
                    share = math.exp(reply["logprobs"]["token_logprobs"][0])
                    chooser.take(draft, reply["token_ids"][0], share)

    def _ask(self, drafts: list[Draft], order: dict[str, object]) -> Iterator[tuple[Draft, Any]]:
        for start in range(0, len(drafts), _MOST_PROMPTS):
            some = drafts[start : start + _MOST_PROMPTS]
            asked = {"prompt": [each.ids for each in some], "return_token_ids": True}
            replies = self.server.ask("/v1/completions", order | asked | {"temperature": 0})
            yield from ((some[reply["index"]], reply) for reply in replies["choices"])


def _grouped(
    drafts: list[Draft], key: Callable[[Draft], object]
) -> list[tuple[object, list[Draft]]]:
    groups = defaultdict(list)
    for draft in drafts:
        groups[key(draft)].append(draft)
    return list(groups.items())
