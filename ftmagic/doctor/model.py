"""A model in the user's own process: loading it, its adapters, and the plan that it amounts to."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import errors, try_to_load_from_cache

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.probes import stored_bytes
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.host import internals
from ftmagic.host.survey import survey_host
from ftmagic.messages import FtmagicError
from ftmagic.methods import METHODS
from ftmagic.methods.reference import ReferenceMethod
from ftmagic.models import hub, loading
from ftmagic.models.architecture import architecture_of
from ftmagic.models.description import describe_model, last_names, summarize
from ftmagic.models.device import dtype_name, find_device
from ftmagic.models.hub import load_tokenizer
from ftmagic.models.libraries import checkpointing_options
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.planning.decide import decide
from ftmagic.preflight.planning.memory import ADAMW_BYTES, Footprint, MicroBatch, optimizer_bytes
from ftmagic.preflight.settings.observed import quantization_of
from ftmagic.recipe.derived import lora_of, model_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Facts, Memory, Plan, Reference
from ftmagic.records.model import Model, Precision
from ftmagic.records.trainer import Adapters, OwnTrainer

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer


_PRECISIONS: dict[str | None, Precision] = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32"}

# The plan's weights and precision do not depend on the rows.
_ANY_ROWS = Data(rows=1, tokens=2, trained_tokens=1, longest=2, max_length=2)


def read_model(model: "PreTrainedModel") -> Model:
    name = getattr(model, "name_or_path", "") or type(model).__name__
    adapted = _adapted_layers(model)
    listed = getattr(_lora_config(model), "target_modules", None)
    # A string is a pattern, and PEFT itself refuses one that matches nothing.
    targets = [] if isinstance(listed, str) or not adapted else sorted(listed or ())
    fused = " ".join(getattr(_lora_config(model), "target_parameters", None) or ())
    unmatched = [
        target
        for target in targets
        if target not in fused and not any(f".{key}".endswith(f".{target}") for key in adapted)
    ]
    return summarize(model, name).model_copy(update={"unmatched_targets": unmatched})


def read_adapters(model: "PreTrainedModel") -> Adapters:
    tensors = {name: p for name, p in model.named_parameters() if ".lora_" in name}
    if not tensors:
        return Adapters()
    config = _lora_config(model)
    return Adapters(
        tensors=len(tensors),
        trainable=sum(p.requires_grad for p in tensors.values()),
        rank=getattr(config, "r", None),
        alpha=getattr(config, "lora_alpha", None),
        targets=last_names(_adapted_layers(model)),
        wrapped_twice=any(name.count("base_model.model.") > 1 for name in tensors),
        grown_embeddings=_grown_embeddings(model),
    )


def read_plan(
    trainer: "Trainer", own: OwnTrainer, model: Model, device: Device, batch: Inputs | None
) -> Plan:
    """What the arguments say will happen. `batch` is the heaviest, if one could be made."""
    args, frozen = trainer.args, stored_bytes(trainer.model)
    quantization = quantization_of(frozen)
    precision = _precision(trainer, own, device)
    options = checkpointing_options(args)
    every = range(0, model.layers, options.get("every_n_layers", 1))
    checkpointed = list(every) if own.checkpointing.reads_on else []

    rows = args.train_batch_size * args.gradient_accumulation_steps * own.distribution.processes
    dataset = trainer.train_dataset
    per_epoch = math.ceil(len(dataset) / rows) if hasattr(dataset, "__len__") else 0
    updates = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)

    ids = batch.get("input_ids") if batch is not None else None
    tokens = ids.numel() if ids is not None else 0
    # Only TRL's configs have a `max_length`, and only its trainers a head that works in slices.
    has_own_loss = trainer.label_smoother or trainer.compute_loss_func
    is_sliced = hasattr(args, "max_length") and not has_own_loss
    length = ids.shape[-1] if ids is not None else 0
    heaviest = MicroBatch(tokens, tokens // max(length, 1), length, labelled=tokens)
    footprint = Footprint(model, device.kind, precision, quantization, (), not is_sliced)
    at_the_head, logits, in_a_layer = footprint.moments(
        heaviest, checkpointed or own.checkpointing.on_model, False
    )
    step = {
        "activations": max(at_the_head, in_a_layer),
        "logits": logits * writes_text(trainer.model),
    }
    trained = sum(p.nbytes for p in trainer.model.parameters() if p.requires_grad)
    held = {"weights": sum(frozen.values()), "trained": trained}
    known = None if trainer.optimizer else optimizer_bytes(args.optim.value, own.adapters.rank)
    state_bytes = ADAMW_BYTES if known is None else known
    return Plan(
        method=own.method,
        reference=_reference(trainer, own),
        device=device.torch_name,
        precision=precision,
        quantization=quantization,
        checkpointed=checkpointed,
        learning_rate=_rate(trainer),
        batch_size=rows,
        updates=updates,
        updates_per_epoch=per_epoch,
        warmup_updates=0 if _has_no_warmup(trainer) else args.get_warmup_steps(updates),
        micro_batch_tokens=tokens,
        micro_batch_rows=args.per_device_train_batch_size,
        memory=Memory(
            by_component=held
            | {"gradients": trained, "optimizer": round(trained / 4 * state_bytes)}
            | step,
            limit_bytes=min(device.total_bytes, device.free_bytes + sum(held.values())),
        ),
        reasons={},
    )


def writes_text(model: "PreTrainedModel") -> bool:
    can_generate = getattr(model, "can_generate", lambda: False)()
    return bool(can_generate and not getattr(model.config, "is_encoder_decoder", False))


def _reference(trainer: "Trainer", own: OwnTrainer) -> Reference | None:
    """With PEFT, `ref_model` is None by design."""
    if not issubclass(METHODS[own.method], ReferenceMethod) or not trainer.beta:
        return None
    if getattr(trainer, "precompute_ref_logps", False):
        return "precomputed"
    if trainer.ref_model is not None:
        return "model"
    copied = (p for name, p in trainer.model.named_parameters() if ".lora_B.ref." in name)
    return "start" if any(p.any() for p in copied) else "base"


def _precision(trainer: "Trainer", own: OwnTrainer, device: Device) -> Precision:
    is_inert = own.mixed_precision == "fp16" and device.kind == "cpu"
    stored = (dtype_name(m.weight.dtype) for m in architecture_of(trainer.model).linears.values())
    candidates = (None if is_inert else own.mixed_precision, own.quantized_compute, *stored)
    return next((_PRECISIONS[name] for name in candidates if name in _PRECISIONS), "fp32")


def _rate(trainer: "Trainer") -> float:
    groups = trainer.optimizer.param_groups if trainer.optimizer else ()
    rates = [group.get("initial_lr", group["lr"]) for group in groups]
    return float(max(rates, default=trainer.args.learning_rate))


def _has_no_warmup(trainer: "Trainer") -> bool:
    is_users = internals.has_the_users_scheduler(trainer)
    return bool(is_users or trainer.args.lr_scheduler_type == "constant")


def _lora_config(model: "PreTrainedModel") -> Any:
    return next(iter((getattr(model, "peft_config", None) or {}).values()), None)


def _adapted_layers(model: "PreTrainedModel") -> list[str]:
    return [
        name for name, module in model.named_modules() if "lora_A" in dict(module.named_children())
    ]


def _grown_embeddings(model: "PreTrainedModel") -> int:
    """Against the base's own `config.json`, where that is on this disk."""
    name, embeddings = getattr(model, "name_or_path", ""), architecture_of(model).embeddings
    try:
        is_folder = Path(name).is_dir()
        file = (
            Path(name, "config.json") if is_folder else try_to_load_from_cache(name, "config.json")
        )
        config = json.loads(Path(file).read_bytes())
        return len(embeddings.weight) - int(config.get("text_config", config)["vocab_size"])
    except (OSError, TypeError, KeyError, ValueError, AttributeError, errors.HFValidationError):
        return 0


def load_for_training(
    recipe: Recipe, gpu: int
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    device = find_device(gpu)
    files = hub.fetch_description(
        model_of(recipe), recipe.revision, recipe.hub_endpoint, recipe.trust_remote_code
    )
    model, _ = describe_model(files, lora_of(recipe))
    plan = decide(recipe, device, model, _ANY_ROWS)
    facts = Facts(host=survey_host(), device=device, model=model, plan=plan)
    if errors := [each for each in run_checks(facts, recipe) if each.level == "error"]:
        raise FtmagicError(errors[0].message, errors[0].fix, id=errors[0].id)
    tokenizer = load_tokenizer(files, model.vocabulary)
    hub.fetch_weights(files)
    base = loading.load_base(
        files,
        device=plan.device,
        precision=loading.stored_precision(lora_of(recipe), plan.precision),
        quantization=plan.quantization,
    )
    with rng_state_kept(base.device):
        return loading.attach_adapters(base, lora_of(recipe), recipe.seed, files).train(), tokenizer
