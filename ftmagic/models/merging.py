"""The adapter folded into the dequantized base, for the length of a call or for good.

That base is the dequantized one. In 4-bit weights the tuning would be rounded away, and the
original 16-bit weights are another model, whose errors the adapter never learnt to undo.
"""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate import init_empty_weights
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ftmagic.host import internals
from ftmagic.models.architecture import values_in
from ftmagic.models.device import find_device
from ftmagic.models.experts import bare_experts, packed_experts, unpacked_weights
from ftmagic.models.libraries import import_bitsandbytes, laid_out_for_products, linear


@torch.no_grad()
def merged_weight(module: Any) -> torch.Tensor:
    """The layer's weight in fp32, with its adapter added unless that is switched off.

    `module` is a linear layer, with or without LoRA around it.
    """
    weight = _dequantized(_bare(module)).float()
    if isinstance(module, LoraLayer) and not module.disable_adapters:
        weight = weight + module.get_delta_weight("default")
        if module.use_dora["default"]:
            weight *= (module.lora_magnitude_vector["default"].weight / weight.norm(dim=1))[:, None]
    return weight


@contextmanager
def unpacked(model: PreTrainedModel) -> Iterator[None]:
    """Meanwhile each layer is one product, where its weights fit in half of the free memory.

    8-bit layers stay as they are, because they also round their inputs.
    """
    four_bit, dtype = import_bitsandbytes().nn.Linear4bit, model.get_input_embeddings().weight.dtype
    modules = [
        module
        for name, module in model.named_modules()
        if not name.endswith(".base_layer")
        and type(layer := _bare(module)) in (four_bit, torch.nn.Linear)
        and (layer is not module or isinstance(layer, four_bit))
    ]
    needed = sum(values_in(_bare(each).weight) for each in modules) * dtype.itemsize
    with ExitStack() as stack:
        try:
            for module in modules if 2 * needed < find_device().free_bytes else ():
                bias = _bare(module).bias
                weight = laid_out_for_products(merged_weight(module).to(dtype))
                parts = weight, None if bias is None else bias.to(dtype)
                stack.enter_context(mock.patch.object(module, "forward", partial(_linear, *parts)))
        except torch.OutOfMemoryError:  # another process has taken the room meanwhile
            stack.close()
        yield


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    return linear(x.to(weight.dtype), weight, bias).to(x.dtype)


def _bare(module: Any) -> Any:
    return module.get_base_layer() if isinstance(module, LoraLayer) else module


def _dequantized(layer: Any) -> torch.Tensor:
    weight, functional = layer.weight, import_bitsandbytes().functional
    if hasattr(weight, "quant_state"):
        weight = functional.dequantize_4bit(weight.data, weight.quant_state)
    elif not weight.is_floating_point():
        # The first pass through an 8-bit layer moves its scales from the weight to its state.
        scales = layer.state.SCB if weight.SCB is None else weight.SCB
        weight = functional.int8_vectorwise_dequant(weight.data, scales)
    plain: torch.Tensor = weight
    return plain


@torch.no_grad()
def merged_copy(tuned: PreTrainedModel, dtype: torch.dtype, spare: Path | None) -> PreTrainedModel:
    """A plain model on the CPU, built a layer at a time. `tuned` is taken apart.

    With a `spare` folder, each weight goes there as soon as it is merged.
    """

    def kept(weight: torch.Tensor, dtype: torch.dtype = dtype) -> torch.Tensor:
        weight = weight.detach().to("cpu", dtype).contiguous()
        return _on_disk(weight, spare) if spare else weight

    bitsandbytes, base = import_bitsandbytes(), tuned.get_base_model()
    quantized, folded = (bitsandbytes.nn.Linear4bit, bitsandbytes.nn.Linear8bitLt), {}
    for name, module in list(base.named_modules()):
        layer = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        if isinstance(layer, quantized) and not name.endswith(".base_layer"):
            folded[f"{name}.weight"] = kept(merged_weight(module))
            base.set_submodule(name, layer)
    for name, module in list(packed_experts(base)):
        for kind, weight in unpacked_weights(module, torch.float32).items():
            folded[f"{name}.{kind}"] = kept(weight)
        base.set_submodule(name, bare_experts(module))
    embeddings, head = base.get_input_embeddings(), base.get_output_embeddings()
    if hasattr(embeddings, "base_layer") and head.weight is embeddings.base_layer.weight:
        # The adapter changes what is read, and must not land in the head too.
        head.weight = torch.nn.Parameter(head.weight.clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    # What is left is not quantized, and PEFT merges that exactly.
    base = tuned.merge_and_unload()

    config = copy.deepcopy(base.config)
    internals.forget_quantization(config)
    config.dtype = dtype
    with init_empty_weights():
        plain = type(base)(config)
    tensors = dict(base.named_parameters(remove_duplicate=False))
    tensors |= dict(base.named_buffers(remove_duplicate=False))
    state, in_fp32 = {}, internals.kept_in_fp32(plain)  # such as a router's bias
    for key in plain.state_dict():
        if key in folded:
            is_transposed = isinstance(plain.get_submodule(key.rpartition(".")[0]), Conv1D)
            state[key] = folded.pop(key).T.contiguous() if is_transposed else folded.pop(key)
        else:
            tensor = tensors[key]
            is_kept = not tensor.is_floating_point() or any(each in key for each in in_fp32)
            state[key] = kept(tensor, tensor.dtype if is_kept else dtype)
    plain.load_state_dict(state, assign=True)
    plain.tie_weights()
    return plain


def _on_disk(tensor: torch.Tensor, folder: Path) -> torch.Tensor:
    """Mapped from a file, whose pages the system may drop whenever it needs the memory."""
    if not tensor.numel():
        return tensor
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
