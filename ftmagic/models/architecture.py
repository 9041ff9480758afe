"""A kind of model: how it loads, where its parts are, and what is quantized and adapted.

A kind that differs in any of these subclasses `Architecture`, and says which configs it `fits`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from ftmagic.records.facts import LoraSpec, Quantization


class Architecture:
    """A causal language model with one stack of decoder layers, with or without adapters.

    A user's Trainer may also hold a plain torch module. The parts that it lacks are None.
    """

    auto_class = AutoModelForCausalLM

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.text_config = _asked(getattr(model, "config", None), "get_text_config")
        self.embeddings = _asked(model, "get_input_embeddings")
        self.head = _asked(model, "get_output_embeddings")

    @classmethod
    def fits(cls, config: PretrainedConfig | None) -> bool:
        return True

    @classmethod
    def empty(cls, config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
        """The model with shapes and no weights."""
        with init_empty_weights():
            model = cls.auto_class.from_config(config, trust_remote_code=trust_remote_code)
        model.tie_weights()
        return model

    @classmethod
    def quantization_config(
        cls, quantization: Quantization, dtype: torch.dtype
    ) -> BitsAndBytesConfig:
        if quantization == "8bit":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )

    @property
    def body(self) -> PreTrainedModel:
        """All but the head. In transformers 4, Gemma 3 names a body that it does not have."""
        return self.base.model if self.base.base_model is self.base else self.base.base_model

    @property
    def layers(self) -> list[torch.nn.Module]:
        """The decoder layers. A vision tower may have as many, but is the smaller."""
        count = getattr(self.text_config, "num_hidden_layers", None)
        lists = (m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList))
        stacks = [each for each in lists if count in (len(each), None)]
        return list(max(stacks, key=lambda s: sum(map(torch.numel, s.parameters())), default=[]))

    @property
    def linears(self) -> dict[str, torch.nn.Linear | Conv1D]:
        """The layers that quantization and `all-linear` reach, which is all but the head."""
        heads = set(self.head.modules()) if self.head else set()
        return {
            name.removesuffix(".base_layer"): module
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module not in heads
            and ".lora_" not in name
        }

    @property
    def tables(self) -> list[str]:
        """The layers with a row for each token: the embeddings, and the head unless it is tied."""
        weight = getattr(self.embeddings, "weight", None)
        is_tied = getattr(self.head, "weight", weight) is weight
        own = [self.embeddings] if is_tied else [self.embeddings, self.head]
        return [name for name, module in self.model.named_modules() if module in own]

    def lora_config(self, lora: LoraSpec, token_ids: Sequence[int] = ()) -> LoraConfig:
        rows = {name: list(token_ids) for name in self.tables} if token_ids else None
        return LoraConfig(
            trainable_token_indices=rows,
            task_type="CAUSAL_LM",
            r=lora.r,
            lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
            lora_dropout=lora.dropout,
            target_modules="all-linear" if lora.all_linear else list(lora.targets),
            # GPT-2 stores its weights transposed, unless 4-bit loading has replaced those layers.
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in self.linears.values()),
        )


def kind_of(config: PretrainedConfig | None) -> type[Architecture]:
    kinds: list[type[Architecture]] = [*Architecture.__subclasses__(), Architecture]
    return next(kind for kind in kinds if kind.fits(config))


def architecture_of(model: PreTrainedModel) -> Architecture:
    return kind_of(getattr(model, "config", None))(model)


def load_config(folder: Path, trust_remote_code: bool) -> PretrainedConfig:
    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def rms_norms(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, float]]:
    """Each with its epsilon. transformers has a class of its own for every family."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
            shapes = [(name, each.dim()) for name, each in module.named_parameters()]
            if epsilon and shapes == [("weight", 1)]:
                yield module, epsilon


def _asked(owner: object, method: str) -> Any:
    try:
        return getattr(owner, method)()
    except (AttributeError, NotImplementedError):
        return None
