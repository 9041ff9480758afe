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
from ftmagic.models.experts import bare_experts, packed_experts, unpacked_weights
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
                if module.use_dora["default"]:
                    lengths = module.lora_magnitude_vector["default"].weight
                    weight *= (lengths / weight.norm(dim=1))[:, None]
                base.set_submodule(name, layer)
            folded[f"{name}.weight"] = weight.to("cpu", dtype)
    for name, module in list(packed_experts(base)):
        for kind, weight in unpacked_weights(module, torch.float32).items():
            folded[f"{name}.{kind}"] = weight.to("cpu", dtype).contiguous()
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
            state[key] = tensor.to("cpu", tensor.dtype if is_kept else dtype)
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
