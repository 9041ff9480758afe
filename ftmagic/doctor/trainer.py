"""What a built Trainer will do, with its checkpoint to resume from and its MLflow callback."""

import dataclasses
import json
import math
import os
import re
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch.utils.checkpoint
from safetensors import SafetensorError, safe_open
from transformers import Trainer, TrainingArguments, modeling_utils

from ftmagic.doctor.model import read_adapters
from ftmagic.host import internals
from ftmagic.host.autologging import wrappers_of
from ftmagic.host.distributed_state import hooked_wrappers
from ftmagic.host.secrets import scrubbed
from ftmagic.methods import DEFAULT_METHOD, METHODS
from ftmagic.models import libraries
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import dtype_name
from ftmagic.records.trainer import (
    Checkpointing,
    Distribution,
    Evaluation,
    MlflowUse,
    OwnTrainer,
    SavedCheckpoint,
)

_NUMBER = re.compile(r"[-+]?\d[\d_.]*(e[-+]?\d+)?", re.IGNORECASE)


def read_checkpoint(trainer: "Trainer", asked: object) -> SavedCheckpoint | None:
    if not asked or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None  # those have files of their own
    beside = Path(trainer.args.output_dir) if asked is True else Path(str(asked)).parent
    numbered = (p for p in beside.glob("checkpoint-*") if p.name.partition("-")[2].isdecimal())
    newest_first = sorted(numbered, key=lambda path: -int(path.name.partition("-")[2]))
    if asked is True and not newest_first:
        return None  # the trainer says so plainly
    path = newest_first[0] if asked is True else Path(str(asked))
    return SavedCheckpoint(
        path=str(path),
        lacks=_lacking(path),
        last_whole=next((str(each) for each in newest_first if not _lacking(each)), None),
        step=_state(path).get("global_step", 0),
        updates=_state(path).get("max_steps", 0),
    )


def _state(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "trainer_state.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _lacking(folder: Path) -> list[str]:
    lacking = [] if _state(folder) else ["trainer_state.json"]
    # torch's files are zip archives, whose index stands at the end.
    for name in ("optimizer.pt", "scheduler.pt", "rng_state*.pth"):
        if not (paths := list(folder.glob(name))) or not all(map(zipfile.is_zipfile, paths)):
            lacking.append(name.replace("*", ""))
    for path in folder.glob("*.safetensors"):
        try:
            with safe_open(path, "pt"):  # type: ignore[no-untyped-call,unused-ignore]
                pass
        except SafetensorError:
            lacking.append(path.name)
    return lacking


def read_mlflow(trainer: "Trainer") -> MlflowUse | None:
    callbacks = trainer.callback_handler.callbacks
    if not any(type(each).__name__ == "MLflowCallback" for each in callbacks):
        return None
    import mlflow

    config: Any = getattr(trainer.model, "config", None)
    names = trainer.args.to_dict().keys() | (config.to_dict() if hasattr(config, "to_dict") else {})
    cap = os.environ.get("MLFLOW_MAX_LOG_PARAMS", "")
    scheme, problem, is_used = urlsplit(mlflow.get_tracking_uri()).scheme, None, False
    try:
        # Opening a database would create it, and a server is not asked before its time.
        if scheme in ("", "file"):
            mlflow.MlflowClient()
        if run := mlflow.active_run():
            is_used = "per_device_train_batch_size" in mlflow.get_run(run.info.run_id).data.params
    except Exception as error:
        problem = scrubbed(str(error))[:300]
    return MlflowUse(
        scheme=scheme,
        problem=problem,
        open_run_has_parameters=is_used,
        parameters=min(len(names), int(cap)) if cap.isdecimal() else len(names),
    )


def read_trainer(trainer: Trainer, updates: int = 0, resumes: object = None) -> OwnTrainer:
    """`resumes` is what `train()` was given as `resume_from_checkpoint`."""
    args, model, state = trainer.args, trainer.model, trainer.state
    parameters = list(model.parameters())
    device_map = getattr(model, "hf_device_map", None) or {}
    is_cut_short = (
        trainer.is_in_train and state.global_step < state.max_steps and not trainer.model_init
    )
    return OwnTrainer(
        name=type(trainer).__name__,
        wrappers=wrappers_of(type(trainer)),
        checkpointing=_checkpointing(trainer),
        distribution=_distribution(trainer),
        adapters=read_adapters(model),
        evaluation=_evaluation(trainer),
        flagged_precision="fp16" if args.fp16 else "bf16" if args.bf16 else None,
        mixed_precision=None if (kind := _precision_of(trainer)) == "no" else kind,
        quantized_compute=next(
            (dtype_name(t) for m in model.modules() if (t := getattr(m, "compute_dtype", None))),
            None,
        ),
        trainable_parameters=sum(p.numel() for p in parameters if p.requires_grad),
        trainable_dtypes=sorted({dtype_name(p.dtype) for p in parameters if p.requires_grad}),
        placement=sorted({str(p.device) for p in parameters} | {*device_map.values()} & {"disk"}),
        moves_model=len(set(device_map.values())) < 2 and not getattr(model, "is_quantized", False),
        attention=internals.attention_of(architecture_of(model).text_config),
        has_sdpa=internals.supports_sdpa(model),
        packing=args.packing_strategy if getattr(args, "packing", False) else None,
        is_supervised=is_trl(trainer, "SFTTrainer") or not is_trl(trainer),
        has_own_loss=_has_own_loss(trainer),
        method=next(
            (name for name, each in METHODS.items() if is_trl(trainer, each.trl_name("Trainer"))),
            DEFAULT_METHOD.name,
        ),
        recomputes_some=bool(getattr(args, libraries.checkpointing_field()))
        and bool({"every_n_layers", "selective"} & libraries.checkpointing_options(args).keys()),
        deepspeed_stage=getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", None),
        will_repack=libraries.will_repack(model),
        numbers_as_text=_numbers_as_text(args),
        checkpoints_kept=_checkpoints_kept(args, updates),
        resumes_from=read_checkpoint(trainer, resumes),
        mlflow=read_mlflow(trainer) if updates else None,
        steps_taken=state.global_step if is_cut_short and not resumes else 0,
    )


def is_trl(trainer: Trainer, name: str = "") -> bool:
    kinds = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl."))
    return any(name in ("", kind.__name__) for kind in kinds)


def _has_own_loss(trainer: Trainer) -> bool:
    model = architecture_of(trainer.model).base
    parts = [trainer.compute_loss, trainer.training_step, trainer.compute_loss_func, type(model)]
    parts.append(internals.own_loss_function(model))
    homes = (str(getattr(each, "__module__", "")) for each in parts if each)
    return not all(home.startswith(("transformers.", "trl.")) for home in homes)


def _checkpointing(trainer: Trainer) -> Checkpointing:
    args, field = trainer.args, libraries.checkpointing_field()
    options, will_enable = libraries.checkpointing_options(args), bool(getattr(args, field))
    layers = architecture_of(trainer.model).layers
    flagged = {i: m for i, m in enumerate(layers) if getattr(m, "gradient_checkpointing", False)}
    for_torch = {k: v for k, v in options.items() if k not in ("every_n_layers", "offload")}
    if not will_enable and flagged:
        function = internals.checkpoint_function(next(iter(flagged.values())))
        for_torch = {"use_reentrant": getattr(function, "keywords", {}).get("use_reentrant")}
    functions = (torch.utils.checkpoint.checkpoint, modeling_utils.checkpoint)
    modules = (str(getattr(each, "__module__", "")) for each in functions)
    return Checkpointing(
        reads_on=bool(args.gradient_checkpointing),
        will_enable=will_enable,
        field=field,
        on_model=list(flagged),
        reentrant=libraries.is_reentrant(for_torch),
        offload=bool(will_enable and options.get("offload"))
        or getattr(args, "activation_offloading", False),
        options_ignored=will_enable and (args.gradient_checkpointing_kwargs or options) != options,
        function_from=next((name for name in modules if not name.startswith("torch.")), None),
    )


def _precision_of(trainer: Trainer) -> str:
    shared = internals.shared_precision(trainer.accelerator)
    flagged = "fp16" if trainer.args.fp16 else "bf16" if trainer.args.bf16 else "no"
    return str(getattr(trainer.args, "mixed_precision", shared or flagged))


def _distribution(trainer: Trainer) -> Distribution:
    # Every accelerator's `state` is one dict, which each new `TrainingArguments` empties.
    shared = vars(trainer.accelerator.state)
    handler, asked = trainer.accelerator.ddp_handler, trainer.args.ddp_find_unused_parameters
    # transformers 4 decides only in `train()`. A PEFT model is no `PreTrainedModel`.
    by_default = asked is None and not isinstance(trainer.model, modeling_utils.PreTrainedModel)
    is_wrapped = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    is_distributed = shared.get("distributed_type", "NO") != "NO"
    sharded_by = "DeepSpeed" if trainer.is_deepspeed_enabled else None
    sharded_by = sharded_by or ("FSDP" if trainer.is_fsdp_enabled else None)
    own = set(map(id, trainer.model.parameters()))
    precision = internals.shared_precision(trainer.accelerator)
    is_replaced = precision != _precision_of(trainer) and not sharded_by
    return Distribution(
        is_distributed=is_distributed or is_wrapped,
        processes=shared.get("num_processes", 1),
        gpus=trainer.args.n_gpu,
        sharded_by=sharded_by,
        finds_unused=handler.find_unused_parameters if handler else bool(asked or by_default),
        static_graph=bool(handler and handler.static_graph),
        state_is_lost="distributed_type" not in shared or is_replaced,
        old_wrappers=sum(
            each is not trainer.model_wrapped and not own.isdisjoint(map(id, each.parameters()))
            for each in hooked_wrappers()
        ),
    )


def _evaluation(trainer: Trainer) -> Evaluation | None:
    args, held_out = trainer.args, trainer.eval_dataset
    if held_out is None or (args.eval_strategy == "no" and not args.eval_on_start):
        return None
    sets = held_out.values() if isinstance(held_out, dict) else [held_out]
    is_reduced = trainer.preprocess_logits_for_metrics or args.batch_eval_metrics
    is_reduced = (
        is_reduced or args.prediction_loss_only or getattr(args, "predict_with_generate", 0)
    )
    return Evaluation(
        rows=max((len(each) for each in sets if hasattr(each, "__len__")), default=0),
        batch_size=args.per_device_eval_batch_size,
        keeps_logits=trainer.compute_metrics is not None and not is_reduced,
    )


def _numbers_as_text(args: TrainingArguments) -> dict[str, str]:
    numeric = (f.name for f in dataclasses.fields(args) if type(f.default) in (int, float))
    values = {name: getattr(args, name, None) for name in numeric}
    return {k: v for k, v in values.items() if isinstance(v, str) and _NUMBER.fullmatch(v.strip())}


def _checkpoints_kept(args: TrainingArguments, updates: int) -> int:
    if args.save_strategy == "no" or not updates:
        return 0
    saves = math.ceil(args.num_train_epochs)
    if args.save_strategy == "steps":
        every = args.save_steps if args.save_steps >= 1 else math.ceil(updates * args.save_steps)
        saves = math.ceil(updates / max(every, 1))
    # The new one is written before the oldest is removed.
    return int(min(saves, args.save_total_limit + 1) if args.save_total_limit else saves)
