"""How a base's frozen weights come to be stored in 4 or 8 bits, and how many of them are."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers import BitsAndBytesConfig, Mxfp4Config, PreTrainedModel

from ftmagic.models.architecture import Architecture, architecture_of, values_in
from ftmagic.models.experts import packing_experts
from ftmagic.models.libraries import keep_4bit_layout
from ftmagic.records.model import Quantization


@contextmanager
def quantizing(
    empty: Architecture, stored_as: str | None, quantization: Quantization, dtype: torch.dtype
) -> Iterator[dict[str, object]]:
    """Around `from_pretrained`, which takes the options that this gives."""
    options: dict[str, object] = {}
    if stored_as == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif quantization != "none" and not stored_as:
        fields = bitsandbytes_fields(empty, quantization, dtype)
        options["quantization_config"] = BitsAndBytesConfig(**fields)
    packs = quantization == "4bit" and empty.quantizes_experts and empty.fused_experts
    kind = "mxfp4" if stored_as == "mxfp4" else "nf4"
    with packing_experts(kind, dtype) if packs else nullcontext():
        yield options


def bitsandbytes_fields(
    empty: Architecture, quantization: Quantization, dtype: torch.dtype
) -> dict[str, object]:
    fields: dict[str, object] = {"load_in_8bit": True}
    if quantization == "4bit":
        fields = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": dtype,
        }
    if skipped := sorted(empty.linears.keys() - empty.quantizable.keys()):
        # Given any, transformers no longer skips the head by itself.
        heads = [name for name, each in empty.model.named_modules() if each is empty.head]
        fields["llm_int8_skip_modules"] = heads + skipped
    return fields


def ready_for_training(model: PreTrainedModel, dtype: torch.dtype) -> None:
    keep_4bit_layout(model)
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":  # one that is saved in NF4 brings its own dtype
            module.compute_dtype = module.weight.quant_state.dtype = dtype
    for mixer in architecture_of(model).mamba_mixers:
        if not mixer.get_parameter("out_proj.weight").is_floating_point():
            mixer.register_forward_pre_hook(_without_the_fused_kernel)


def _without_the_fused_kernel(mixer: Any, inputs: object) -> None:
    """In training mode, Mamba hands `out_proj.weight` to a kernel that cannot read it packed."""
    mixer.training = False


def quantized_share(model: PreTrainedModel) -> tuple[float | None, dict[str, int]]:
    """Of the decoder layers' frozen weights. Also the bytes of the others, by their name."""
    quantized, total, others = 0, 0, Counter[str]()
    for layer in architecture_of(model).layers:
        for name, weight in layer.named_parameters():
            if not weight.requires_grad and not re.search(r"lora_|modules_to_save", name):
                total += values_in(weight)
                if weight.element_size() == 1 or hasattr(weight, "quant_state"):
                    quantized += values_in(weight)
                else:
                    others[re.sub(r"\.base_layer|\.weight$|\.\d+", "", name)] += weight.nbytes
    return quantized / total if total else None, dict(others.most_common(4))
