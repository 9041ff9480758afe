"""What the arguments of the user's own Trainer ask of each setting, and what they add up to."""

from ftmagic.messages import code, counted, listing, magnitude
from ftmagic.preflight.settings.observed import ONE_PROCESS
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts, Plan
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer


def as_asked(own: OwnTrainer, facts: Facts) -> dict[str, Setting]:
    plan, device, state = facts.plan, facts.device, own.checkpointing
    assert facts.model
    source = "the 4-bit compute type" if own.quantized_compute else "the weights' own type"
    is_mixed = plan and plan.precision == own.mixed_precision
    flag = f"`{state.field}` is {state.will_enable}"
    if state.on_model and not state.will_enable:
        flag += f", but {counted(len(state.on_model), 'layer')} of the model are switched on"
    is_spread = len(own.placement) > 1 and not own.moves_model
    return {
        "precision": Setting(
            asked=own.flagged_precision or "no flag",
            reason="mixed precision" if is_mixed else f"without mixed precision, {source} decides",
        ),
        "checkpointing": Setting(asked="on" if state.reads_on else "off", reason=flag),
        "quantization": Setting(
            asked=plan.quantization if plan else "4bit" if own.quantized_compute else "as loaded",
            reason="as the model was loaded",
        ),
        "lora": _adapters(own, facts.model),
        "device_map": Setting(
            asked=listing(own.placement),
            planned=listing(own.placement) if is_spread else None,
            reason=f"the trainer runs on {device.name}" if device else "",
        ),
        "distribution": _distribution(own, facts),
    } | (_schedule(plan) if plan else {})


def _adapters(own: OwnTrainer, model: Model) -> Setting:
    adapters, kinds = own.adapters, listing(own.trainable_dtypes)
    trained = f"{magnitude(own.trainable_parameters)} in {kinds}" if kinds else "nothing trainable"
    left_out = [name for name in model.linear_names if name not in adapters.targets]
    where = f"on {code(adapters.targets)}" if left_out else "on every linear layer"
    return Setting(
        asked=f"r {adapters.rank}, alpha {adapters.alpha:g}" if adapters.alpha else "none",
        planned=trained,
        reason=where if adapters.tensors else "no LoRA: whatever is not frozen is trained",
    )


def _distribution(own: OwnTrainer, facts: Facts) -> Setting:
    how = own.distribution
    processes = counted(how.processes, "process", "processes")
    return Setting(
        asked=facts.host.launcher or "no launcher",
        planned=how.sharded_by
        or ("DistributedDataParallel" if how.is_distributed else ONE_PROCESS),
        reason=f"{processes}, `find_unused_parameters` is {how.finds_unused}"
        if how.is_distributed
        else "one device needs no DDP",
    )


def _schedule(plan: Plan) -> dict[str, Setting]:
    rows, warmup = plan.micro_batch_rows, counted(plan.warmup_updates, "step")
    epochs = f"{plan.updates / plan.updates_per_epoch:.3g}" if plan.updates_per_epoch else None
    return {
        "batch_size": Setting(
            asked=f"{rows} × {plan.batch_size // rows}",
            reason="rows in a micro-batch × gradient accumulation and devices",
        ),
        "learning_rate": Setting(
            asked=f"{plan.learning_rate:g}",
            reason=f"warms up for {warmup}" if plan.warmup_updates else "",
        ),
        "epochs": Setting(asked=counted(plan.updates, "step"), planned=epochs),
    }
