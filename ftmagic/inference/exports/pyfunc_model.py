"""The code of an exported MLflow model. It is copied into the export, and runs without ftmagic."""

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
        auto_class = getattr(transformers, self.settings["auto_class"])
        self.model = auto_class.from_pretrained(folder, dtype=dtype, **trust).to(device)

    def placement(self, needed: float) -> tuple[str, Any]:
        """A CPU is slow in 16 bits, and a GPU before Ampere in bf16. fp32 takes twice the room."""
        device, free, is_native = "cpu", psutil.virtual_memory().available, False
        if torch.cuda.is_available() and needed < (on_the_gpu := torch.cuda.mem_get_info()[0]):
            is_native = (
                self.settings["dtype"] == "fp16" or torch.cuda.get_device_capability()[0] >= 8
            )
            device, free = "cuda", on_the_gpu
        return device, "auto" if is_native or 2 * needed > free else torch.float32

    def predict(self, context: Any, model_input: Any, params: Any = None) -> list[str]:
        prompts = [self.text_of(str(each)) for each in pd.DataFrame(model_input).iloc[:, 0]]
        most, rows = (params or {}).get("max_new_tokens"), self.settings["batch_size"]
        batches = (prompts[start : start + rows] for start in range(0, len(prompts), rows))
        return [answer for batch in batches for answer in self.answer(batch, most)]

    def text_of(self, prompt: str) -> str:
        settings, system = self.settings, self.settings["system"]
        if not settings["conversations"]:
            return str(settings["opening"] + prompt.removeprefix(settings["opening"]))
        turns = [{"role": "user", "content": prompt}]
        if system and settings["folds_system"]:
            turns = [{"role": "user", "content": f"{system}\n\n{prompt}"}]
        elif system:
            turns.insert(0, {"role": "system", "content": system})
        options = {"add_generation_prompt": True, "tokenize": False, **settings["template_options"]}
        return str(self.tokenizer.apply_chat_template(turns, **options))

    def answer(self, texts: list[str], most: int | None) -> list[str]:
        inputs = self.tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt")
        width, context = inputs["input_ids"].shape[1], self.settings["context"]
        most = int(most or self.settings["max_new_tokens"])
        if context and width >= context:
            raise ValueError(f"A prompt has {width} tokens, and the model reads {context}.")
        output = self.model.generate(
            input_ids=inputs["input_ids"].to(self.model.device),
            attention_mask=inputs["attention_mask"].to(self.model.device),
            max_new_tokens=min(most, context - width) if context else most,
        )
        answers = []
        for ids in output[:, width:].tolist():
            ends = (at for at, token in enumerate(ids) if token in self.settings["stop_ids"])
            text = self.tokenizer.decode(
                ids[: next(ends, None)], clean_up_tokenization_spaces=False
            )
            answer = text.strip().removeprefix(self.settings["answer_opening"]).strip()
            answers.append(answer if self.settings["conversations"] else text)
        return answers


mlflow.models.set_model(TunedModel())
