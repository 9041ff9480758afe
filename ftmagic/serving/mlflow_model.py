"""A decoder's exported MLflow model: `predict`'s own code, on the merged weights."""

import re
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch
import transformers

from ftmagic.messages import Record
from ftmagic.serving.decoder_predictor import DecoderPredictor
from ftmagic.serving.decoding import BatchLimits
from ftmagic.serving.language_model import LanguageModel, PromptFormat
from ftmagic.serving.mlflow_tables import ONE_AT_A_TIME, TablePyfunc
from ftmagic.serving.samplers import Greedy, Sampling, refuse_broken
from ftmagic.serving.task import Task
from ftmagic.serving.turns import read_tools
from ftmagic.serving.vision import ImageInputs, Vision


class Settings(Record):
    """What an export keeps beside the weights."""

    name: str
    task: Task
    format: PromptFormat
    chat_template: str | dict[str, str] | None
    """The template as it was trained.

    The one in the weights' folder also adds the system prompt.
    """
    auto_class: str
    loading: dict[str, Any]
    dtype: str
    values_per_token: int
    longest_packed: int
    has_images: bool
    image_size: int | None


class TableModel(TablePyfunc):
    def load_context(self, context: Any) -> None:
        folder = Path(context.artifacts["model"])
        self.settings = settings = Settings.model_validate_json(
            Path(context.artifacts["settings"]).read_bytes()
        )
        stored = sum(each.stat().st_size for each in folder.glob("*.safetensors"))
        device, dtype = placement(1.2 * stored, settings.dtype)
        is_trusted = settings.loading["trust_remote_code"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=is_trusted)
        tokenizer.chat_template = settings.chat_template
        auto_class = getattr(transformers, settings.auto_class)
        # On a GPU, transformers would download kernels from the Hub, and run them.
        model = auto_class.from_pretrained(
            folder, dtype="auto", use_kernels=False, **settings.loading
        )
        # Widened only on its device, since a GPU's host may have less memory than the GPU.
        model = model.to(device) if dtype == "auto" else model.to(device).to(dtype)
        free = torch.cuda.mem_get_info()[0] if device == "cuda" else free_memory()
        limits = BatchLimits.within(free, model, settings.values_per_token, settings.longest_packed)
        self.model = LanguageModel(model, tokenizer, settings.format, limits)
        if settings.has_images:
            self.model.images = ImageInputs(Vision(folder, settings.name, is_trusted))
            self.model.images.vision.limit_to(settings.image_size)
        self.load_task(settings.task, context)

    def predictor(self, params: dict[str, Any]) -> DecoderPredictor:
        most = int(params.get("max_new_tokens") or 0) or None
        return DecoderPredictor(self.model, self.output, self.task.reasons_first, most)


class ChatModel(TableModel):
    """A model that takes and gives OpenAI's chat format. Without a temperature, it is greedy."""

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        requests = (
            [model_input] if isinstance(model_input, dict) else model_input.to_dict("records")
        )
        with ONE_AT_A_TIME:
            replies = [self._reply(without_gaps(each)) for each in requests]
        return replies[0] if len(replies) == 1 else replies

    def _reply(self, request: dict[str, Any]) -> dict[str, Any]:
        model, sampler = self.model, Greedy(self.model.stop_ids)
        if temperature := float(request.get("temperature") or 0):
            top_p, top_k = request.get("top_p", 1.0), int(request.get("top_k", 0))
            sampler = Sampling(model.stop_ids, temperature, top_p, None, top_k)
        tools = read_tools(request["tools"], "tools") if request.get("tools") else None
        prompt = model.encode([{"content": ""} | each for each in request["messages"]], tools)
        most = int(request.get("max_tokens") or 0) or None
        generations = [model.start(prompt, most) for _ in range(int(request.get("n", 1)))]
        model.finish(generations, sampler)
        refuse_broken(generations, model.model)
        choices, stops = [], "|".join(map(re.escape, filter(None, request.get("stop", ()))))
        for index, each in enumerate(generations):
            text, *rest = re.split(stops or "(?!)", model.decode(each.tokens), maxsplit=1)
            reason = "stop" if rest or each.is_complete else "length"
            said = {"role": "assistant", "content": text}
            choices.append({"index": index, "message": said, "finish_reason": reason})
        asked, written = len(prompt.ids), sum(len(each.tokens) for each in generations)
        usage = {"prompt_tokens": asked, "completion_tokens": written}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.settings.name,
            "choices": choices,
            "usage": usage | {"total_tokens": asked + written},
        }


def placement(needed: float, dtype: str) -> tuple[str, Any]:
    """A CPU is slow in 16 bits, and a GPU before Ampere in bf16. fp32 takes twice the room."""
    device, free, is_native = "cpu", free_memory(), False
    if torch.cuda.is_available() and needed < (on_the_gpu := torch.cuda.mem_get_info()[0]):
        is_native = dtype == "fp16" or torch.cuda.get_device_capability()[0] >= 8
        device, free = "cuda", on_the_gpu
    return device, "auto" if is_native or 2 * needed > free else torch.float32


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """psutil sees the whole host, of which an endpoint's container may have a small part."""
    free = int(psutil.virtual_memory().available)
    for limit, stat, used in (
        ("memory.max", "memory.stat", "anon"),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
    ):
        with suppress(OSError, ValueError, KeyError):  # the other version of cgroups, or no limit
            counters = dict(line.split() for line in (cgroup / stat).read_text().splitlines())
            free = min(free, int((cgroup / limit).read_text()) - int(counters[used]))
    return free


def without_gaps(value: Any) -> Any:
    """MLflow hands lists over as arrays, and what a request leaves out as nulls."""
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if not (pd.api.types.is_scalar(v) and pd.isna(v)))
        return {key: without_gaps(each) for key, each in kept}
    is_listed = pd.api.types.is_list_like(value) and not isinstance(value, bytearray)
    return list(map(without_gaps, value)) if is_listed else value
