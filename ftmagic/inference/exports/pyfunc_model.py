"""The code of an exported MLflow model. It is copied into the export, and runs without ftmagic."""

import json
import re
import time
import uuid
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
import psutil
import torch
import transformers
from transformers import AutoTokenizer


class TunedModel(mlflow.pyfunc.PythonModel):
    _skip_type_hint_validation = True  # the model is saved with a signature of its own

    def load_context(self, context: Any) -> None:
        folder, self.settings = context.artifacts["model"], context.model_config
        trust = {"trust_remote_code": self.settings["trust_remote_code"]}
        stored = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))
        device, dtype = self.placement(1.2 * stored)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", **trust)
        if self.settings.get("sees"):
            self.processor = transformers.AutoProcessor.from_pretrained(folder, **trust)
        auto_class = getattr(transformers, self.settings["auto_class"])
        # On a GPU, transformers would download kernels from the Hub, and run them.
        options = {"use_kernels": False} | self.settings["loading"] | trust
        # Widened only on its device, since a GPU's host may have less memory than the GPU.
        model = auto_class.from_pretrained(folder, dtype="auto", **options).to(device)
        self.model = model if dtype == "auto" else model.to(dtype)

    def placement(self, needed: float) -> tuple[str, Any]:
        """A CPU is slow in 16 bits, and a GPU before Ampere in bf16. fp32 takes twice the room."""
        device, free, is_native = "cpu", free_memory(), False
        if torch.cuda.is_available() and needed < (on_the_gpu := torch.cuda.mem_get_info()[0]):
            is_native = (
                self.settings["dtype"] == "fp16" or torch.cuda.get_device_capability()[0] >= 8
            )
            device, free = "cuda", on_the_gpu
        return device, "auto" if is_native or 2 * needed > free else torch.float32

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        if self.settings["speaks_chat"]:
            is_one = isinstance(model_input, dict)
            requests = [model_input] if is_one else model_input.to_dict("records")
            replies = [self.reply(without_gaps(each)) for each in requests]
            return replies[0] if len(replies) == 1 else replies
        table = pd.DataFrame(model_input)
        if self.settings.get("sees"):
            records = list(map(without_gaps, table.to_dict("records")))
        else:
            records = [{"prompt": str(each)} for each in table.iloc[:, 0]]
        most, rows, answers = (params or {}).get("max_new_tokens"), self.settings["batch_size"], []
        for batch in (records[start : start + rows] for start in range(0, len(records), rows)):
            texts = [self.text_of(each.get("prompt", ""), each.get("image")) for each in batch]
            answers += self.generate(texts, most, [each.get("image") for each in batch])[1]
        return list(map(self.decoded, answers))

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        """To a request in OpenAI's chat format. Without a temperature, it is greedy."""
        turns, sampling = request["messages"], {}
        for call in (call["function"] for turn in turns for call in turn.get("tool_calls", ())):
            call["arguments"] = json.loads(call["arguments"])
        if temperature := request.get("temperature"):
            sampling = {"do_sample": True, "temperature": float(temperature)}
            sampling |= {"top_p": request.get("top_p", 1.0), "top_k": int(request.get("top_k", 0))}
        texts = [self.rendered(turns, request.get("tools"))] * int(request.get("n", 1))
        asked, answers = self.generate(texts, request.get("max_tokens"), (), **sampling)
        choices, stops = [], "|".join(map(re.escape, filter(None, request.get("stop", ()))))
        for index, ids in enumerate(answers):
            text, *rest = re.split(stops or "(?!)", self.decoded(ids), maxsplit=1)
            reason = "stop" if rest or ids[-1] in self.settings["stop_ids"] else "length"
            said = {"role": "assistant", "content": text}
            choices.append({"index": index, "message": said, "finish_reason": reason})
        written = sum(map(len, answers))
        usage = {"prompt_tokens": asked, "completion_tokens": written}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.settings["name"],
            "choices": choices,
            "usage": usage | {"total_tokens": asked + written},
        }

    def text_of(self, prompt: str, image: bytes | None = None) -> str:
        if self.settings.get("sees"):
            parts = [{"type": "image"}] * bool(image)
            parts += [{"type": "text", "text": prompt}] * bool(prompt or not image)
            return self.rendered([{"role": "user", "content": parts}])
        if self.settings["conversations"]:
            return self.rendered([{"role": "user", "content": prompt}])
        return str(self.settings["opening"] + prompt.removeprefix(self.settings["opening"]))

    def rendered(self, turns: list[dict[str, Any]], tools: Any = None) -> str:
        """The exported template adds the system prompt."""
        turns = [{"content": ""} | each for each in turns]
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(turns, **options))

    def encoded(self, texts: list[str], images: Any) -> Any:
        options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt"}
        if any(images):
            seen = [[viewed(each)] if each else [] for each in images]
            inputs = self.processor(text=texts, images=seen, padding_side="left", **options)
            # A tokenizer may add types that mark nothing, and that the model does not take.
            return {k: v for k, v in inputs.items() if k != "token_type_ids" or v.any()}
        inputs = self.tokenizer(texts, **options)
        return {name: inputs[name] for name in ("input_ids", "attention_mask")}

    def generate(
        self, texts: list[str], most: int | None, images: Any, **sampling: object
    ) -> tuple[int, list[list[int]]]:
        """The longest prompt's length, and each answer's tokens up to and with its stop token."""
        inputs = self.encoded(texts, images)
        width, context = inputs["input_ids"].shape[1], self.settings["context"]
        most = int(most or self.settings["max_new_tokens"])
        if context and width >= context:
            raise ValueError(f"A prompt has {width} tokens, and the model reads {context}.")
        output = self.model.generate(
            **{name: each.to(self.model.device) for name, each in inputs.items()},
            max_new_tokens=min(most, context - width) if context else most,
            logits_processor=transformers.LogitsProcessorList([refuse_unless_finite]),
            **sampling,
        )
        answers = []
        for ids in output[:, width:].tolist():
            ends = (at + 1 for at, token in enumerate(ids) if token in self.settings["stop_ids"])
            answers.append(ids[: next(ends, None)])
        return width, answers

    def decoded(self, ids: list[int]) -> str:
        own = [token for token in ids if token not in self.settings["stop_ids"]]
        text = str(self.tokenizer.decode(own, clean_up_tokenization_spaces=False))
        answer = text.strip().removeprefix(self.settings["answer_opening"]).strip()
        return answer if self.settings["conversations"] else text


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


def refuse_unless_finite(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """Greedy decoding would answer with token 0, and sampling on CUDA would break the process."""
    if not logits.amax(-1).isfinite().all():
        raise ValueError("The model's logits hold NaN or infinity.")
    return logits


def viewed(content: bytes) -> Any:
    """As training saw it: upright, in 8 bits of sRGB, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    formats = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
    image: Any = ImageOps.exif_transpose(Image.open(BytesIO(content), formats=formats))
    if image.mode.startswith("I"):
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.mode in ("RGB", "CMYK") and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB")
    paper = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(paper, image.convert("RGBA")).convert("RGB")


def without_gaps(value: Any) -> Any:
    """MLflow hands lists over as arrays, and what a request leaves out as nulls."""
    if isinstance(value, dict):
        kept = ((k, v) for k, v in value.items() if not (pd.api.types.is_scalar(v) and pd.isna(v)))
        return {key: without_gaps(each) for key, each in kept}
    is_listed = pd.api.types.is_list_like(value) and not isinstance(value, bytearray)
    return list(map(without_gaps, value)) if is_listed else value


mlflow.models.set_model(TunedModel())
