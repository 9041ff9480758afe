"""The settings of the user's own Trainer: as its arguments read, add up, and were observed."""

from ftmagic.methods import METHODS
from ftmagic.preflight.planning.settings import layers_word, observed_precision, precision_detail
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts, Model, Observed, Plan
from ftmagic.records.trainer import OwnTrainer
from ftmagic.records.wording import code, counted, listing, magnitude, size

_QUANTIZED = {"nf4": "4bit", "fp4": "4bit", "int8": "8bit"}


def describe_own_settings(facts: Facts) -> dict[str, Setting]:
    own, model, plan, seen = facts.trainer, facts.model, facts.plan, facts.observed
    if own is None or model is None:
        return {}
    settings = {
        "precision": _precision(own, plan, seen),
        "checkpointing": _checkpointing(own, model, plan, seen),
        "quantization": _quantization(own, plan, seen),
        "lora": _adapters(own, model, seen),
        "device_map": _device_map(own, facts),
        "distribution": _distribution(own, facts),
    }
    return METHODS[own.method].settings(facts) | settings | (_schedule(plan, seen) if plan else {})


def _precision(own: OwnTrainer, plan: Plan | None, seen: Observed | None) -> Setting:
    source = "the 4-bit compute type" if own.quantized_compute else "the weights' own type"
    is_mixed = plan and plan.precision == own.mixed_precision
    return Setting(
        asked=own.flagged_precision or "no flag",
        planned=plan and plan.precision,
        observed=seen and observed_precision(seen),
        reason="mixed precision" if is_mixed else f"without mixed precision, {source} decides",
        detail=precision_detail(seen) if seen else "",
    )


def _checkpointing(
    own: OwnTrainer, model: Model, plan: Plan | None, seen: Observed | None
) -> Setting:
    state = own.checkpointing
    reason = f"`{state.field}` is {state.will_enable}"
    if state.on_model and not state.will_enable:
        reason += f", but {counted(len(state.on_model), 'layer')} of the model are switched on"
    kind = f", {'' if seen.reentrant else 'not '}reentrant" if seen and seen.recomputed else ""
    return Setting(
        asked="on" if state.reads_on else "off",
        planned=plan and layers_word(plan.checkpointed, model.layers),
        observed=seen and layers_word(seen.recomputed, seen.layers),
        reason=reason,
        detail=f"{len(seen.recomputed)} of {seen.layers} layers recompute{kind}" if seen else "",
    )


def _quantization(own: OwnTrainer, plan: Plan | None, seen: Observed | None) -> Setting:
    stored = seen.stored_bytes if seen else {}
    return Setting(
        asked=plan.quantization if plan else "4bit" if own.quantized_compute else "as loaded",
        planned=plan and plan.quantization,
        observed=seen and next((_QUANTIZED[kind] for kind in stored if kind in _QUANTIZED), "none"),
        reason="as the model was loaded",
        detail=", ".join(f"{size(count)} {kind}" for kind, count in stored.items()),
    )


def _adapters(own: OwnTrainer, model: Model, seen: Observed | None) -> Setting:
    adapters, kinds = own.adapters, listing(own.trainable_dtypes)
    trained = f"{magnitude(own.trainable_parameters)} in {kinds}" if kinds else "nothing trainable"
    moved = seen.trainable_tensors - seen.unmoved.count if seen else 0
    left_out = [name for name in model.linear_names if name not in adapters.targets]
    where = f"on {code(adapters.targets)}" if left_out else "on every linear layer"
    return Setting(
        asked=f"r {adapters.rank}, alpha {adapters.alpha:g}" if adapters.alpha else "none",
        planned=trained,
        observed=seen
        and f"{magnitude(seen.trainable_parameters)} in {listing(seen.adapter_dtypes)}",
        reason=where if adapters.tensors else "no LoRA: whatever is not frozen is trained",
        detail=f"{moved} of {seen.trainable_tensors} tensors moved" if seen else "",
    )


def _device_map(own: OwnTrainer, facts: Facts) -> Setting:
    device, is_split = facts.device, len(own.placement) > 1 and not own.moves_model
    return Setting(
        asked=listing(own.placement),
        planned=listing(own.placement) if is_split else device and device.torch_name,
        observed=facts.observed and listing(facts.observed.devices),
        reason=f"the trainer runs on {device.name}" if device else "",
    )


def _distribution(own: OwnTrainer, facts: Facts) -> Setting:
    how, seen, launcher = own.distribution, facts.observed, facts.host.launcher
    planned = how.sharded_by or ("DistributedDataParallel" if how.is_distributed else "one process")
    return Setting(
        asked=launcher or "no launcher",
        planned=planned,
        observed=seen and (seen.wrapper or "one process"),
        reason=f"{counted(how.processes, 'process', 'processes')}, `find_unused_parameters` is "
        f"{how.finds_unused}"
        if how.is_distributed
        else "one device needs no DDP",
        detail="no DDP wrapper" if seen and not seen.wrapper else "",
    )


def _schedule(plan: Plan, seen: Observed | None) -> dict[str, Setting]:
    rate, rows = f"{plan.learning_rate:g}", plan.micro_batch_rows
    epochs = f"{plan.updates / plan.updates_per_epoch:.3g}" if plan.updates_per_epoch else None
    warmup = counted(plan.warmup_updates, "update")
    shape = f"{counted(seen.rows, 'row')} × {seen.row_length:,} tokens" if seen else ""
    return {
        "batch_size": Setting(
            asked=f"{rows} × {plan.batch_size // rows}",
            planned=str(plan.batch_size),
            reason="rows per device × accumulation and devices",
            detail=f"heaviest batch: {shape}" if seen and seen.rows else "",
        ),
        "learning_rate": Setting(
            asked=rate, planned=rate, reason=f"warms up for {warmup}" if plan.warmup_updates else ""
        ),
        "epochs": Setting(asked=counted(plan.updates, "update"), planned=epochs),
    }
