"""A kind of model: how it loads, where its parts are, and what is quantized and adapted.

A kind that differs in any of these subclasses `Architecture`, and says which configs it `fits`.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import set_zero3_state
from transformers.pytorch_utils import Conv1D

from ftmagic.models.hub import ModelFiles
from ftmagic.models.libraries import import_bitsandbytes, without_hub_kernels, without_initializing
from ftmagic.records.model import USUAL_LAYOUT, Layout

Linears = dict[str, torch.nn.Linear | Conv1D]

_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate)(\.|$)")
_OF_SWIGLU = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_OF_MAMBA = ("A_log", "D", "out_proj")
_AN_EXPERTS = re.compile(r"\.experts\.")


class Architecture:
    """A causal language model with one stack of decoder layers, with or without adapters.

    A user's Trainer may also hold a plain torch module. The parts that it lacks are None.
    """

    auto_class: Any = AutoModelForCausalLM
    quantizes_experts = True

    def __init__(self, model: PreTrainedModel, layout: Layout = USUAL_LAYOUT) -> None:
        self.model, self.layout = model, layout
        self.base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.text_config = _asked(getattr(model, "config", None), "get_text_config")
        self.embeddings = _asked(model, "get_input_embeddings")
        self.head = _asked(model, "get_output_embeddings")

    @classmethod
    def fits(cls, config: PretrainedConfig | None) -> bool:
        return True

    @property
    def body(self) -> PreTrainedModel:
        """The model without its head. Some, such as Llama 4, name a body that they do not have."""
        return self.decoder if self.base.base_model is self.base else self.base.base_model

    @property
    def decoder(self) -> PreTrainedModel:
        """The least that holds both the embeddings and the layers."""
        parts = (self.base.get_input_embeddings(), *self.layers[:1])
        paths = [name.split(".") for name, each in self.base.named_modules() if each in parts]
        return self.base.get_submodule(".".join(os.path.commonprefix(paths)))  # noqa: RUF071

    def add_what_trl_reads(self) -> None:
        """TRL's head calls `base_model`, and on transformers 4 asks a mixture for this number.

        Outside `_modules`, the body's name changes no tensor's key.
        """
        if chosen := getattr(self.text_config, "num_experts_per_tok", None):
            vars(self.base).setdefault("num_experts_per_tok", chosen)
        if self.base.base_model is self.base:
            vars(self.base).update(its_decoder=self.decoder, base_model_prefix="its_decoder")

    @property
    def language(self) -> PreTrainedModel:
        """What text passes through. It has the embeddings and the layers, and may have the head."""
        return self.base

    @property
    def idle_parameters(self) -> list[torch.nn.Parameter]:
        """The parameters that text does not pass through, such as a vision tower's."""
        parts = filter(None, (self.language, self.head))
        used = {each for part in parts for each in part.parameters()}
        return [each for each in self.base.parameters() if each not in used]

    @property
    def layers(self) -> list[torch.nn.Module]:
        """The decoder layers. A vision tower may have as many, but is the smaller."""
        count = getattr(self.text_config, "num_hidden_layers", None)
        lists = (m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList))
        stacks = [each for each in lists if count in (len(each), None)]
        return list(max(stacks, key=lambda s: sum(map(values_in, s.parameters())), default=[]))

    @property
    def linears(self) -> Linears:
        """All linear layers but the head."""
        heads = set(self.head.modules()) if self.head else set()
        return {
            name.removesuffix(".base_layer"): module
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module not in heads
            and ".lora_" not in name
        }

    @property
    def quantizable(self) -> Linears:
        """The language model's, but for a router, where rounding would choose other experts."""
        own = set(self.language.modules())
        read_directly = self._of_mamba("x_proj", "dt_proj")
        return {
            name: module
            for name, module in self.linears.items()
            if module in own and module not in read_directly and not self._is_router(name)
        }

    def adaptable(self, *, experts: bool) -> Linears:
        """What `all-linear` means. Mamba's kernels would pass an adapter on its output by."""
        passed_by = self._of_mamba("out_proj")
        return {
            name: module
            for name, module in self.quantizable.items()
            if module not in passed_by and (experts or not _AN_EXPERTS.search(name))
        }

    @property
    def vision_linears(self) -> Linears:
        """The linear layers of the vision tower and its projector.

        A pooling head is never called.
        """
        own = set(self.language.modules())
        return {
            name: module
            for name, module in self.linears.items()
            if module not in own and not re.search(r"audio|\.head\.", name)
        }

    @property
    def fused_experts(self) -> dict[str, torch.nn.Parameter]:
        """Weights that hold a matrix for each expert, and are not quantized yet."""
        return {
            f"{path}.{name}".replace(".base_layer", ""): weight
            for path, module in self.model.named_modules()
            for name, weight in module.named_parameters(recurse=False)
            if is_fused_experts(module, weight)
        }

    @property
    def mamba_mixers(self) -> list[torch.nn.Module]:
        """The modules with a state-space model's parameters, whatever a family calls them."""
        return [each for each in self.model.modules() if all(hasattr(each, n) for n in _OF_MAMBA)]

    @property
    def tables(self) -> list[str]:
        """The layers with a row for each token: the embeddings, and the head unless it is tied."""
        weight = getattr(self.embeddings, "weight", None)
        is_tied = getattr(self.head, "weight", weight) is weight
        own = [self.embeddings] if is_tied else [self.embeddings, self.head]
        return [name for name, module in self.model.named_modules() if module in own]

    @property
    def logit_scale(self) -> float:
        """The factor by which the head's output is multiplied.

        Each family has a name of its own for it.
        """
        text = self.text_config
        for name in ("logit_scale", "output_multiplier", "lm_head_multiplier"):
            if (scale := getattr(text, name, None)) is not None:
                return float(scale)
        return 1 / float(getattr(text, "logits_scaling", None) or 1)

    def _is_router(self, name: str) -> bool:
        if not (found := _ROUTER.search(name)):
            return False
        block = self.model.get_submodule(name[: found.start()])
        return hasattr(block, "experts") or hasattr(block, "input_linear")

    def _of_mamba(self, *names: str) -> set[torch.nn.Module]:
        pattern = self.layout.mamba_classes
        mixers = [each for each in self.mamba_mixers if re.search(pattern, type(each).__name__)]
        layers = (getattr(mixer, name, None) for mixer in mixers for name in names)
        return {module for layer in layers if layer for module in layer.modules()}


class Wrapper(Architecture):
    """A language model beside towers that see or hear. It is loaded whole, as it is published."""

    auto_class = AutoModelForImageTextToText

    @classmethod
    def fits(cls, config: PretrainedConfig | None) -> bool:
        if not isinstance(config, PretrainedConfig) or config.get_text_config() is config:
            return False
        saved_as = " ".join(config.architectures or ())
        return (
            type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
            and not saved_as.endswith("ForCausalLM")
            and not getattr(config, "is_encoder_decoder", False)
        )

    @property
    def language(self) -> PreTrainedModel:
        return self.decoder


class Flat(Architecture):
    """The architecture of a run whose `Layout` is flat: no tower is set apart, and no expert is
    quantized."""

    quantizes_experts = False

    @classmethod
    def fits(cls, config: PretrainedConfig | None) -> bool:
        return False

    @property
    def quantizable(self) -> Linears:
        return self.linears


def kind_of(config: PretrainedConfig | None, layout: Layout = USUAL_LAYOUT) -> type[Architecture]:
    kinds: list[type[Architecture]] = [*Architecture.__subclasses__(), Architecture]
    return Flat if layout.is_flat else next(kind for kind in kinds if kind.fits(config))


def architecture_of(model: PreTrainedModel, layout: Layout = USUAL_LAYOUT) -> Architecture:
    return kind_of(getattr(model, "config", None), layout)(model, layout)


def empty_architecture(files: ModelFiles) -> Architecture:
    """The architecture of the model with shapes and no weights."""
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=files.is_trusted)
    kind = kind_of(config, files.layout)
    import_bitsandbytes()  # before PEFT or TRL does
    # Without its state set, ZeRO-3 would try to partition the model.
    with (
        init_empty_weights(),
        without_initializing(),
        set_zero3_state(),
        without_hub_kernels(files.is_trusted),
    ):
        model = kind.auto_class.from_config(config, trust_remote_code=files.is_trusted)
    model.tie_weights()
    return kind(model, files.layout)


def values_in(parameter: torch.Tensor) -> int:
    """A 4-bit weight packs two into a byte, and under ZeRO-3 a weight is empty between passes."""
    if state := getattr(parameter, "quant_state", None):
        return int(state.shape.numel())
    return getattr(parameter, "unpacked_values", getattr(parameter, "ds_numel", parameter.numel()))


def is_fused_experts(module: torch.nn.Module, weight: torch.Tensor) -> bool:
    return weight.dim() == 3 and "Experts" in type(module).__name__


def rms_norms(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, float]]:
    """Each RMSNorm with its epsilon. transformers has a class of its own for every family."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            epsilon = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
            shapes = [(name, each.dim()) for name, each in module.named_parameters()]
            if epsilon and shapes == [("weight", 1)]:
                yield module, epsilon


def swiglu_blocks(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The blocks with the parts of Llama's MLP, and no others."""
    for module in model.modules():
        parts = dict(module.named_children())
        if parts.keys() == _OF_SWIGLU and type(parts["act_fn"]).__name__.startswith("SiLU"):
            yield module


def _asked(owner: object, method: str) -> Any:
    try:
        return getattr(owner, method)()
    except (AttributeError, NotImplementedError):
        return None
