"""Encoders such as BERT: their facts, and loading one."""

from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModel

from ftmagic.host.internals import without_progress_bars
from ftmagic.messages import FtmagicError
from ftmagic.models import hub
from ftmagic.models.description import summarize
from ftmagic.models.hub import ModelFiles, is_encoder, own_reading
from ftmagic.models.libraries import from_pretrained, silenced, without_hub_kernels
from ftmagic.records.model import Model
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.reading import Reading

_LONGEST = 8192


def describe_encoder(files: ModelFiles) -> Model:
    """From the config alone. The embedding table stays frozen, and is not among what is trained."""
    if not is_encoder(files):
        fix = "Name a BERT-like or sentence-transformers model."
        raise FtmagicError(f"`{files.name}` is not an encoder.", fix, id="model-unusable")
    with hub.reading_model(files.name), init_empty_weights(), without_hub_kernels(files.is_trusted):
        config = AutoConfig.from_pretrained(files.folder, trust_remote_code=files.is_trusted)
        empty = AutoModel.from_config(config, trust_remote_code=files.is_trusted)
    # RoBERTa and MPNet count positions from past the padding's id.
    positions = getattr(getattr(empty, "embeddings", None), "position_embeddings", None)
    unused = 0 if (padding := getattr(positions, "padding_idx", None)) is None else padding + 1
    facts = {
        "kind": "encoder",
        "commit": files.commit,
        "auto_class": "AutoModelForSequenceClassification",
        "context": min(getattr(config, "max_position_embeddings", 512) - unused, _LONGEST),
        "is_tuned_whole": True,
        "idle_parameters": sum(each.numel() for each in frozen_parameters(empty)),
        "pickled": any(name.endswith(".bin") for name in hub.weight_names(files)),
    }
    return summarize(empty, files.name).model_copy(update=facts)


def frozen_parameters(body: Any) -> list[torch.nn.Parameter]:
    """The embedding table, which is most of a small model and its optimizer, and the pooler."""
    parts = body.get_input_embeddings(), getattr(body, "pooler", None)
    return [each for part in parts if part is not None for each in part.parameters()]


def load_encoder(files: ModelFiles, reading: Reading) -> Encoder:
    """In fp32 on the CPU. The weights have been fetched."""
    with (
        hub.reading_model(files.name),
        without_progress_bars(),
        silenced("transformers.modeling_utils"),  # which lists the head that is left behind
    ):
        body, report = from_pretrained(
            AutoModel, files.folder, files.is_trusted, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
        message = f"`{files.name}` lacks the weights of `{missing[0]}`, which would be random."
        raise FtmagicError(message, "Check that its files are whole.", id="model-unusable")
    return Encoder(body, hub.load_tokenizer(files), reading)


def fetch_embedder(name: str, endpoint: str | None) -> Encoder:
    """A published model, frozen and ready to embed."""
    files = hub.fetch_description(name, None, endpoint, is_trusted=False)
    hub.fetch_weights(files)
    encoder = load_encoder(files, own_reading(files, describe_encoder(files).context or 512))
    return encoder.placed("cuda" if torch.cuda.is_available() else "cpu")
