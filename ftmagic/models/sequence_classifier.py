"""An encoder with its head as one of transformers' own `...ForSequenceClassification` models.

Those heads read the first token, and most embedders take the mean of all. So the model gets one
more layer, whose attention is uniform: it moves the mean into the first token, and normalizes it.
"""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from ftmagic.messages import FtmagicError
from ftmagic.models.architecture import architecture_of
from ftmagic.models.libraries import silenced, without_hub_kernels
from ftmagic.serving.classifier import Classifier
from ftmagic.serving.encoder import Encoder
from ftmagic.serving.predictor import Example

_PROBLEMS = {
    "label": "single_label_classification",
    "tags": "multi_label_classification",
    "number": "regression",
}
# So large that the first token's own state vanishes beside the mean, and so small that tanh is
# linear. Both stay within fp16.
_GAIN, _SHRINKING = 2000.0, 1 / 256
_TOLERANCE = 0.02
_PROBES = [Example("a"), Example("Two texts of different lengths show whether padding counts.")]


@torch.no_grad()
def as_sequence_classifier(classifier: Classifier, is_trusted: bool = False) -> Any:
    """In fp32 on the CPU. `classifier` is an encoder that reads one text or one pair."""
    encoder, task = classifier.features, classifier.task
    assert isinstance(encoder, Encoder)
    config, width = copy.deepcopy(encoder.body.config), encoder.body.config.hidden_size
    names = (
        list(task.label_counts) if task.kind != "number" else [*task.answer_columns, "number"][:1]
    )
    config.id2label, config.problem_type = dict(enumerate(names)), _PROBLEMS[task.kind]
    config.label2id = {name: number for number, name in enumerate(names)}
    if pools_itself := hasattr(config, "classifier_pooling"):  # as ModernBERT does
        config.classifier_pooling, config.classifier_activation = encoder.reading.pooling, "linear"
    else:
        config.num_hidden_layers += 1
    try:
        with without_hub_kernels(is_trusted), silenced("transformers.modeling_utils"):
            model = AutoModelForSequenceClassification.from_config(
                config, trust_remote_code=is_trusted, dtype=torch.float32
            )
        model.base_model.load_state_dict(encoder.body.state_dict(), strict=False)
        if not pools_itself:
            _make_it_pool(architecture_of(model).layers[-1], encoder.reading.pooling != "cls")
        weights = torch.as_tensor(classifier.head.weights).T / math.sqrt(width)
        _set_head(model, weights, torch.as_tensor(classifier.head.bias).float(), pools_itself)
        ours = classifier.head.logits(encoder.of(_PROBES)[0])
        inputs = encoder.collated([row[0] for row in encoder.tokens(_PROBES)])
        error = model.eval()(**inputs).logits - torch.as_tensor(ours)
        is_alike = error.abs().max() <= _TOLERANCE * weights.norm(dim=1).max()
    except (ValueError, RuntimeError, IndexError):
        is_alike = False
    if not is_alike:
        raise FtmagicError(
            f"transformers' own classifier for `{config.model_type}` cannot pool as this run does.",
            "Export `onnx` or `mlflow`.",
        )
    return model


def _make_it_pool(layer: torch.nn.Module, takes_the_mean: bool) -> None:
    """BERT and its kin all define a layer's maps in this order, with a norm after each half."""
    _, _, value, output, _, _ = (it for it in layer.modules() if isinstance(it, torch.nn.Linear))
    _clear(layer)
    value.weight.fill_diagonal_(1)
    output.weight.fill_diagonal_(_GAIN * takes_the_mean)


def _set_head(model: Any, weights: torch.Tensor, bias: torch.Tensor, is_linear: bool) -> None:
    """Each head has a dense layer and an activation before its last map. They are made to pass."""
    body = set(model.base_model.modules()) - set(_modules_of(model.base_model, "pooler"))
    parts = [each for each in model.modules() if each not in body and each is not model]
    dense, last = (each for each in parts if isinstance(each, torch.nn.Linear))
    for each in parts:
        _clear(each)
    scale, shift = 1 if is_linear else _SHRINKING, 0.0
    if hasattr(model, "pre_classifier"):  # DistilBERT's ReLU passes what is above 0
        scale, shift = 1, math.sqrt(dense.in_features)
        dense.bias.fill_(shift)
    elif model.config.model_type == "electra":  # whose GELU does so only well above 0
        scale, shift = 1, math.sqrt(dense.in_features) + 6
        dense.bias.fill_(shift)
    dense.weight.fill_diagonal_(scale)
    last.weight.copy_(weights / scale)
    last.bias.copy_(bias - shift * weights.sum(1))


def _modules_of(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    return list(part.modules()) if (part := getattr(model, name, None)) is not None else []


def _clear(module: torch.nn.Module) -> None:
    for parameter in module.parameters():
        parameter.zero_()
    for each in module.modules():
        if isinstance(each, torch.nn.LayerNorm):
            each.weight.fill_(1)
