"""The words for what is planned and observed, and for what a Trainer's own arguments ask."""

import math
from collections.abc import Mapping, Sequence

from ftmagic.messages import code, counted, listing, magnitude, size
from ftmagic.records.costs import TECHNIQUES
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts, Observed, Plan
from ftmagic.records.model import Model, Quantization
from ftmagic.records.trainer import OwnTrainer

ONE_PROCESS = "one process"


def as_planned(facts: Facts) -> dict[str, str]:
    planned = {"device_map": facts.device.torch_name} if facts.device else {}
    if not (plan := facts.plan) or not facts.model:
        return planned
    return planned | {
        "precision": plan.precision,
        "checkpointing": layers_word(plan.checkpointed, facts.model.layers),
        "quantization": plan.quantization,
        "fast_path": _fast_path_word(plan),
        "batch_size": str(plan.batch_size),
        "learning_rate": f"{plan.learning_rate:g}",
    }


def as_observed(facts: Facts) -> dict[str, tuple[str | None, str]]:
    """By setting, what the trial step saw, and the detail of it."""
    if not (seen := facts.observed) or not facts.plan:
        return {}
    precision = (
        f"compute {listing(seen.compute_dtypes) or 'not seen'}, autocast {seen.autocast or 'off'}, "
        f"{'loss scaler on' if seen.scaler else 'no scaler'}"
    )
    checkpointed = f"{len(seen.recomputed)} of {seen.layers} layers are checkpointed"
    if facts.trainer and seen.recomputed:
        checkpointed += f", {'' if seen.reentrant else 'not '}reentrant"
    stored = ", ".join(f"{size(count)} {kind}" for kind, count in seen.stored_bytes.items())
    if seen.quantized_share:
        stored = f"{math.floor(100 * seen.quantized_share)}% of the layers' weights; {stored}"
    trained = f"{magnitude(seen.trainable_parameters)} in {listing(seen.adapter_dtypes)}"
    moved = f"{seen.trainable_tensors - seen.unmoved.count} of {seen.trainable_tensors}"
    processes = seen.wrapper or ONE_PROCESS, "" if seen.wrapper else "no DDP wrapper"
    if facts.plan.processes > 1:  # of a recipe, whose ranks sum gradients without a wrapper
        processes = counted(seen.ranks, "process", "processes"), "each ran the trial"
    shape = counted(seen.rows * seen.row_length, "token")
    if facts.trainer:
        shape = f"{counted(seen.rows, 'row')} × {seen.row_length:,} tokens"
    return {
        "precision": (observed_precision(seen), precision),
        "checkpointing": (layers_word(seen.recomputed, seen.layers), checkpointed),
        "quantization": (quantization_of(seen.stored_bytes), stored),
        **dict.fromkeys(("lora", "weights"), (trained, f"{moved} tensors moved")),
        "fast_path": _fast_path(facts, facts.plan, seen),
        "device_map": (listing(seen.devices), ""),
        "distribution": processes,
        "batch_size": (None, f"the heaviest micro-batch has {shape}" if seen.rows else ""),
    }


def _fast_path_word(plan: Plan) -> str:
    return "off" if not plan.techniques else "partly" if plan.left_out else "on"


def _fast_path(facts: Facts, plan: Plan, seen: Observed) -> tuple[str | None, str]:
    details, word = [], None
    if (ran := seen.techniques) is not None:
        due = {each for each in plan.techniques if each != "shared_prefix" or seen.shareable_prefix}
        due -= {"varlen_attention"} - {*ran}  # which rows past a window may have to do without
        count = counted(len(ran), "technique")
        word = _fast_path_word(plan) if set(ran) == due else count if ran else "off"
        if ran:
            listed = listing(TECHNIQUES[each] for each in ran)
            details.append(f"{count} ran" if set(ran) == set(plan.techniques) else f"ran {listed}")
    if facts.comparison and (difference := facts.comparison.difference) is not None:
        details.append(f"gradients {agreement(difference, plan.precision)}")
    if plan.timing and plan.techniques:
        gain = plan.timing.gain
        details.append(f"{gain:.1f} times its speed" if gain else "stock TRL does not fit")
    return word, "; ".join(details)


def layers_word(indices: Sequence[int], layers: int | None) -> str:
    if not indices or len(indices) == layers:
        return "on" if indices else "off"
    if len(indices) > 3 and list(indices) == list(range(len(indices))):
        return f"the first {len(indices)}"
    return f"[{', '.join(map(str, indices))}]"


def observed_precision(observed: Observed) -> str:
    kinds = {*observed.compute_dtypes, *filter(None, [observed.autocast])}
    return " + ".join(sorted(kinds)) or "fp32"


def quantization_of(stored: Mapping[str, int]) -> Quantization:
    return (
        "4bit"
        if {"nf4", "fp4", "mxfp4"} & stored.keys()
        else "8bit"
        if "int8" in stored
        else "none"
    )


def agreement(difference: float, precision: str) -> str:
    if precision == "fp32":
        return f"within {difference:.0e} of stock TRL's"
    return f"as stock TRL's, to {precision}'s rounding ({difference:.1%})"


def as_a_trainer_asks(own: OwnTrainer, facts: Facts) -> dict[str, Setting]:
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
