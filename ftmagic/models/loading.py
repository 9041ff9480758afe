"""Weights onto the one device, and adapters onto the weights."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel, set_seed

from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.messages import FtmagicError, counted
from ftmagic.models import libraries
from ftmagic.models.adapters import with_adapters
from ftmagic.models.architecture import architecture_of, empty_architecture
from ftmagic.models.device import DTYPES
from ftmagic.models.experts import unpack_by_layer
from ftmagic.models.hub import ModelFiles, stored_as
from ftmagic.models.quantizing import quantizing, ready_for_training
from ftmagic.models.token_rows import TOKEN_ROWS
from ftmagic.records.folder import ADAPTER_WEIGHTS
from ftmagic.records.model import USUAL_LAYOUT, LoraSpec, Precision, Quantization


def load_base(
    files: ModelFiles,
    *,
    device: str | None,
    precision: Precision,
    quantization: Quantization,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> PreTrainedModel:
    """Not `prepare_model_for_kbit_training`: it would widen embeddings and the head to fp32.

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
