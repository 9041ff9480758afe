"""Weights onto the one device, in 4 or 8 bits if asked, and adapters onto the weights."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import BitsAndBytesConfig, Mxfp4Config, PreTrainedModel, set_seed

from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.messages import FtmagicError, counted
from ftmagic.models import libraries
from ftmagic.models.adapters import with_adapters
from ftmagic.models.architecture import Architecture, architecture_of, empty_architecture, values_in
from ftmagic.models.device import DTYPES
from ftmagic.models.embeddings import TOKEN_ROWS
from ftmagic.models.experts import packing_experts, unpack_by_layer
from ftmagic.models.hub import ModelFiles, stored_as
from ftmagic.models.libraries import keep_4bit_layout
from ftmagic.records.folder import ADAPTER_WEIGHTS
from ftmagic.records.model import USUAL_LAYOUT, LoraSpec, Precision, Quantization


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
    """The quantized share of the decoder layers' frozen weights, and the bytes of the others, by
    their name."""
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


def load_base(
    files: ModelFiles,
    *,
    device: str | None,
    precision: Precision,
    quantization: Quantization,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> PreTrainedModel:
    """Load the base, without `prepare_model_for_kbit_training`: it would widen embeddings and the
    head to fp32.

    Without a `device` it stays in the host's memory, for whatever shards it.
    """
    empty = empty_architecture(files)
    try:
        with (
            libraries.loading_progress(progress),
            quantizing(empty, stored_as(files), quantization, DTYPES[precision]) as options,
        ):
            model, loaded = libraries.from_pretrained(
                empty.auto_class,
                files.folder,
                files.is_trusted,
                dtype=DTYPES[precision],
                # Never "auto", which spills to the CPU or the disk when memory is short.
                device_map=device and {"": device},
                output_loading_info=True,
                **options,
            )
    except (OSError, SafetensorError) as error:
        raise FtmagicError(
            f"The weights of `{files.name}` are missing or damaged.",
            f"Copy or download them again, into `{files.folder}`.",
            id="model-unusable",
            evidence=str(error)[:400],
        ) from None
    if missing := loaded["missing_keys"]:  # which transformers has filled with random values
        raise FtmagicError(
            f"The weights of `{files.name}` do not fit its config: "
            f"{_odd_tensors(missing, loaded['unexpected_keys'])}.",
            "Copy or download the model again, or use the version of transformers that saved it.",
            id="model-unusable",
        )
    if model.generation_config.temperature == 0:  # an export's, which transformers 4 cannot save
        model.generation_config.temperature = 1.0
    ready_for_training(model, DTYPES[precision])
    unpack_by_layer(architecture_of(model).layers)
    # The adapter records this, and a cache path would mean nothing on another machine.
    model.name_or_path = model.config.name_or_path = files.name
    return model


def attach_adapters(
    model: PreTrainedModel,
    lora: LoraSpec | None,
    seed: int,
    files: ModelFiles | None = None,
    token_ids: Sequence[int] = (),
) -> PreTrainedModel:
    """Without `lora`, all that text passes through is left to be trained."""
    set_seed(seed)
    parts = architecture_of(model, files.layout if files else USUAL_LAYOUT)
    if not lora:
        for parameter in parts.idle_parameters:
            parameter.requires_grad = False
        return model
    adapted = with_adapters(parts, lora, token_ids, files.commit if files else None)
    unpack_by_layer(parts.layers)
    return adapted


def stored_precision(lora: LoraSpec | None, computed: Precision) -> Precision:
    """Trained weights are fp32: 16 bits round steps away, and a loss scaler refuses them."""
    return computed if lora else "fp32"


def load_trained_weights(
    model: PreTrainedModel, folder: Path, *, adds_tokens: bool = False
) -> None:
    """PEFT itself passes over tensors that are missing or have no place.

    With `adds_tokens`, the model trains more tokens than those weights have, and theirs come first.
    """
    try:
        weights = load_file(folder / ADAPTER_WEIGHTS)
        fresh = get_peft_model_state_dict(model, save_embedding_layers=False) if adds_tokens else {}
        for name, rows in (
            (name, rows.cpu()) for name, rows in fresh.items() if TOKEN_ROWS in name
        ):
            learnt = weights.get(name, rows[:0])
            weights[name] = torch.cat([learnt, rows[len(learnt) :]])
        result = set_peft_model_state_dict(model, weights)
    except (OSError, SafetensorError, RuntimeError, KeyError) as error:
        if is_out_of_memory(error):
            raise
        raise _misfit(folder, " ".join(str(error).split())) from None
    missing = [key for key in result.missing_keys if ".lora_" in key and ".default" in key]
    if missing or result.unexpected_keys:
        raise _misfit(folder, _odd_tensors(missing, result.unexpected_keys))


def _odd_tensors(missing: Collection[str], unexpected: Collection[str]) -> str:
    kinds = {"missing": missing, "without a place": unexpected}
    return "; ".join(
        f"{counted(len(keys), 'tensor')} {kind}, such as {min(keys)}"
        for kind, keys in kinds.items()
        if keys
    )


def _misfit(folder: Path, evidence: str) -> FtmagicError:
    return FtmagicError(
        f"The trained weights do not fit the model: {evidence[:300]}.",
        "Use the base, and the versions of transformers and PEFT, that they were trained with.",
        id="adapter-does-not-fit",
        evidence=str(folder),
    )
