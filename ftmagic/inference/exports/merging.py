"""The adapter folded into the base that it was trained on.

That base is the dequantized one. In 4-bit weights the tuning would be rounded away, and the
original 16-bit weights are another model, whose errors the adapter never learnt to undo.
"""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ftmagic.host import internals
from ftmagic.models.libraries import import_bitsandbytes


@torch.no_grad()
def merged_copy(tuned: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A plain model on the CPU, built a layer at a time. `tuned` is taken apart."""
    bitsandbytes, base = import_bitsandbytes(), tuned.get_base_model()
    quantized, folded = (bitsandbytes.nn.Linear4bit, bitsandbytes.nn.Linear8bitLt), {}
    for name, module in list(base.named_modules()):
        layer = module.get_base_layer() if hasattr(module, "get_base_layer") else module
        if isinstance(layer, quantized) and not name.endswith(".base_layer"):
            weight = _dequantized(layer, bitsandbytes.functional).float()
            if layer is not module:
                weight += module.get_delta_weight("default")
                base.set_submodule(name, layer)
            folded[name] = weight.to("cpu", dtype)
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
    state = {}
    for key in plain.state_dict():
        owner, _, kind = key.rpartition(".")
        if kind == "weight" and owner in folded:
            is_transposed = isinstance(plain.get_submodule(owner), Conv1D)
            state[key] = folded.pop(owner).T.contiguous() if is_transposed else folded.pop(owner)
        else:
            tensor = tensors[key]
            state[key] = tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype)
    plain.load_state_dict(state, assign=True)
    plain.tie_weights()
    return plain


def _dequantized(layer: Any, functional: Any) -> Any:
    weight = layer.weight
    if hasattr(weight, "quant_state"):
        return functional.dequantize_4bit(weight.data, weight.quant_state)
    # The first pass through an 8-bit layer moves its scales from the weight to its state.
    scales = layer.state.SCB if weight.SCB is None else weight.SCB
    return functional.int8_vectorwise_dequant(weight.data, scales)
