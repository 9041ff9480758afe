"""What a model is made of, read from an empty copy that has shapes and no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from ftmagic.recipe.schema import Lora, Recipe
from ftmagic.records.errors import FtmagicError
from ftmagic.records.facts import Model
from ftmagic.training.hub import ModelFiles


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    """The stack of layers. A vision tower may have as many, but is the smaller."""
    count = model.config.get_text_config().num_hidden_layers
    stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count]
    return list(max(stacks, key=_parameter_count, default=[]))


def linear_layers(model: Any) -> dict[str, Any]:
    """Those that 4-bit loading and `all-linear` reach: all but the output head."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
    }


def lora_config(model: Any, lora: Lora) -> Any:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if lora.all_linear else list(lora.targets),
        # GPT-2 stores its weights transposed, unless 4-bit loading has replaced those layers.
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in linear_layers(model).values()),
    )


def describe_model(files: ModelFiles, recipe: Recipe) -> Model:
    with _explained(files.name):
        model = _empty_model(files, recipe)
    text, layers = model.config.get_text_config(), decoder_layers(model)
    linears = linear_layers(model)
    outputs = sum(getattr(module, "nf", None) or module.out_features for module in linears.values())

    def is_matched(target: str) -> bool:
        if recipe.lora.all_linear or any(f".{name}".endswith(f".{target}") for name in linears):
            return True
        # PEFT also reaches embeddings and fused experts.
        alone = recipe.lora.model_copy(update={"targets": (target,)})
        return _adapter_parameters(_empty_model(files, recipe), alone) > 0

    return Model(
        name=files.name,
        commit=files.commit,
        architecture=type(model).__name__,
        parameters=_parameter_count(model),
        linear_parameters=sum(module.weight.numel() for module in linears.values()),
        adapter_parameters=_adapter_parameters(_empty_model(files, recipe), recipe.lora),
        layers=len(layers),
        hidden_size=text.hidden_size,
        layer_width=outputs // max(len(layers), 1),
        vocabulary=model.get_input_embeddings().weight.shape[0],
        context=getattr(text, "max_position_embeddings", None),
        supports_checkpointing=model.supports_gradient_checkpointing,
        linear_names=list(dict.fromkeys(name.rpartition(".")[2] for name in linears)),
        unmatched_targets=[target for target in recipe.lora.targets if not is_matched(target)],
    )


def load_tokenizer(files: ModelFiles, recipe: Recipe, vocabulary: int) -> Any:
    with _explained(files.name):
        tokenizer = AutoTokenizer.from_pretrained(
            files.folder, trust_remote_code=recipe.trust_remote_code
        )
    # Without its files, transformers 5 builds an empty tokenizer and says nothing.
    if not getattr(tokenizer, "is_fast", False) or not tokenizer.tokenize("a"):
        raise FtmagicError(
            f"`{files.name}` has no tokenizer that tells where each token stands in the text.",
            "Put the model's `tokenizer.json` beside it: `tokenizer.save_pretrained(folder)`.",
            id="model-unusable",
        )
    # Padding is masked, so any token will do that has an embedding. One added later may have none.
    if tokenizer.pad_token_id is None or tokenizer.pad_token_id >= vocabulary:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def model_stop_ids(files: ModelFiles) -> list[int]:
    if not (files.folder / "generation_config.json").exists():
        return []
    ids = GenerationConfig.from_pretrained(files.folder).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def _empty_model(files: ModelFiles, recipe: Recipe) -> Any:
    trust = {"trust_remote_code": recipe.trust_remote_code}
    config = AutoConfig.from_pretrained(files.folder, **trust)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, **trust)
    model.tie_weights()
    return model


def _adapter_parameters(empty: Any, lora: Lora) -> int:
    """As PEFT itself attaches them; 0 where it cannot, or where TRL would refuse the result."""
    head = empty.get_output_embeddings()
    try:
        with init_empty_weights():
            adapted = get_peft_model(empty, lora_config(empty, lora))
    except ValueError:
        return 0
    if empty.get_output_embeddings() is not head:
        return 0
    return sum(p.numel() for p in adapted.parameters() if p.requires_grad)


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, KeyError, ImportError, TypeError) as error:
        reason = str(error).strip().partition("\n")[0]
        if "trust_remote_code" in str(error):
            message = f"`{name}` comes with Python code of its own, which would run here."
            fix = "Read that code, and if you trust it, set `trust_remote_code: true`."
        elif "AutoModelForCausalLM" in reason:
            message = f"`{name}` is not a causal language model."
            fix = "Choose one that writes text left to right, such as a Llama, Qwen or Gemma."
        else:
            message = f"transformers cannot read the config or the tokenizer of `{name}`."
            fix = "Check that its files are whole. A new architecture needs a newer transformers."
        raise FtmagicError(message, fix, id="model-unusable", evidence=reason[:400]) from None
