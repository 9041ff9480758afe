"""Each setting as asked, planned and observed, in one vocabulary so that they can be compared."""

from collections.abc import Sequence

from ftmagic.preflight.planning.decide import decide_precision
from ftmagic.recipe.derived import lora_of, method_of, recomputation
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.costs import TECHNIQUES
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts, Observed, Quantization
from ftmagic.records.wording import counted, listing, magnitude, size

_ONE_PROCESS = "one process"
_STRATEGY_WORDS = {
    "ddp": "each takes a share of an update, and their gradients are summed",
    "fsdp": "FSDP shards weights, gradients and optimizer",
    "zero2": "DeepSpeed shards gradients and optimizer",
    "zero3": "DeepSpeed shards weights, gradients and optimizer",
}


def describe_settings(recipe: Recipe, facts: Facts) -> dict[str, Setting]:
    return method_of(recipe).settings(facts) | {
        "precision": _precision(recipe, facts),
        "checkpointing": _checkpointing(recipe, facts),
        "quantization": _quantization(recipe, facts),
        "lora": _lora(recipe, facts),
        "fast_path": _fast_path(recipe, facts),
        "device_map": _device_map(facts),
        "distribution": _distribution(recipe, facts),
        "batch_size": _batch_size(recipe, facts),
        "max_length": _max_length(recipe, facts),
        "learning_rate": _learning_rate(recipe, facts),
        "epochs": _epochs(recipe, facts),
    }


def layers_word(indices: Sequence[int], layers: int | None) -> str:
    if not indices or len(indices) == layers:
        return "on" if indices else "off"
    if len(indices) > 3 and list(indices) == list(range(len(indices))):
        return f"the first {len(indices)}"
    return f"[{', '.join(map(str, indices))}]"


def observed_precision(observed: Observed) -> str:
    kinds = {*observed.compute_dtypes, *filter(None, [observed.autocast])}
    return " + ".join(sorted(kinds)) or "fp32"


def observed_quantization(observed: Observed) -> Quantization:
    stored = observed.stored_bytes
    return "4bit" if {"nf4", "fp4"} & stored.keys() else "8bit" if "int8" in stored else "none"


def precision_detail(seen: Observed) -> str:
    return (
        f"compute {listing(seen.compute_dtypes) or 'not seen'}, autocast {seen.autocast or 'off'}, "
        f"{'loss scaler on' if seen.scaler else 'no scaler'}"
    )


def _precision(recipe: Recipe, facts: Facts) -> Setting:
    planned, reason = decide_precision(recipe, facts.device) if facts.device else (None, "")
    if plan := facts.plan:
        planned, reason = plan.precision, plan.reasons["precision"]
    if not (seen := facts.observed):
        return Setting(asked=recipe.precision, planned=planned, reason=reason)
    return Setting(
        asked=recipe.precision,
        planned=planned,
        reason=reason,
        observed=observed_precision(seen),
        detail=precision_detail(seen),
    )


def _checkpointing(recipe: Recipe, facts: Facts) -> Setting:
    (asked, offload), plan, seen = recomputation(recipe), facts.plan, facts.observed
    count = facts.model.layers if facts.model else None
    offloading = "; their inputs go to host memory" * bool(plan and plan.offload)
    return Setting(
        asked=(asked if isinstance(asked, str) else layers_word(asked, None))
        + ", offload" * offload,
        planned=layers_word(plan.checkpointed, count) if plan else None,
        reason=plan.reasons["checkpointing"] + offloading if plan else "",
        observed=layers_word(seen.recomputed, seen.layers) if seen else None,
        detail=f"{len(seen.recomputed)} of {seen.layers} layers recompute" if seen else "",
    )


def _fast_path(recipe: Recipe, facts: Facts) -> Setting:
    if not (plan := facts.plan):
        return Setting(asked=recipe.fast_path)
    word = "off" if not plan.techniques else "partly" if plan.left_out else "on"
    reasons = [listing(TECHNIQUES[each] for each in plan.techniques)]
    for why in dict.fromkeys(plan.left_out.values()):
        names = (TECHNIQUES[each] for each, its in plan.left_out.items() if its == why)
        reasons.append(f"left out ({listing(names)}): {why}")
    seen, details, observed = facts.observed, [], None
    if seen and (ran := seen.techniques) is not None:
        due = {each for each in plan.techniques if each != "shared_prefix" or seen.shareable_prefix}
        observed = word if set(ran) == due else counted(len(ran), "technique") if ran else "off"
        listed = listing(TECHNIQUES[each] for each in ran)
        if ran:
            is_all = set(ran) == set(plan.techniques)
            details.append(f"{counted(len(ran), 'technique')} ran" if is_all else f"ran {listed}")
    if facts.comparison and (difference := facts.comparison.difference) is not None:
        details.append(f"gradients {agreement(difference, plan.precision)}")
    return Setting(
        asked=recipe.fast_path,
        planned=word,
        reason="stock TRL, as asked"
        if recipe.fast_path == "off"
        else "; ".join(filter(None, reasons)),
        observed=observed,
        detail="; ".join(details),
    )


def agreement(difference: float, precision: str) -> str:
    if precision == "fp32":
        return f"within {difference:.0e} of stock TRL's"
    return f"as stock TRL's, to {precision}'s rounding ({difference:.1%})"


def _quantization(recipe: Recipe, facts: Facts) -> Setting:
    stored = facts.observed.stored_bytes if facts.observed else {}
    why = "NF4 keeps frozen linear layers in a quarter of 16 bits"
    why = why if lora_of(recipe) else "no weight is frozen"
    return Setting(
        asked=recipe.quantization,
        planned=facts.plan.quantization if facts.plan else None,
        reason=why if recipe.quantization == "auto" else "as asked",
        observed=observed_quantization(facts.observed) if facts.observed else None,
        detail=", ".join(f"{size(count)} {kind}" for kind, count in stored.items()),
    )


def _lora(recipe: Recipe, facts: Facts) -> Setting:
    model, seen, asked, where = facts.model, facts.observed, "none", "every weight is trained"
    if lora := lora_of(recipe):
        asked = f"r {lora.r}, alpha {lora.alpha:g}"
        where = f"on {'every linear layer' if lora.all_linear else listing(lora.targets)}"
        where += f", dropout {lora.dropout:g}" * bool(lora.dropout)
    return Setting(
        asked=asked,
        planned=f"{magnitude(model.trained_parameters)} in fp32" if model else None,
        reason=f"{where}; fp32, since 16 bits would round small updates away",
        observed=f"{magnitude(seen.trainable_parameters)} in {listing(seen.adapter_dtypes)}"
        if seen
        else None,
        detail=f"{seen.trainable_tensors - seen.unmoved.count} of {seen.trainable_tensors} "
        "tensors moved"
        if seen
        else "",
    )


def _device_map(facts: Facts) -> Setting:
    device = facts.device
    if device is None:
        return Setting(asked="auto")
    plan = facts.plan
    what = "the whole model" if not plan or plan.strategy in ("ddp", "zero2") else "a shard"
    where = f"{what} on {'each rank, as on ' * bool(plan and plan.processes > 1)}{device.name}"
    where += ", which is not here" * device.is_imagined
    return Setting(
        asked="auto",
        planned=device.torch_name,
        reason=where + ("; no GPU is usable" if device.kind == "cpu" else ""),
        observed=listing(facts.observed.devices) if facts.observed else None,
    )


def _distribution(recipe: Recipe, facts: Facts) -> Setting:
    seen, stray, plan = facts.observed, facts.host.launcher_variables, facts.plan
    if recipe.devices != 1:
        by = "torchrun" if recipe.launcher == "local" else "Spark's TorchDistributor"
        return Setting(
            asked=counted(recipe.devices, "device") if recipe.devices != "all" else "all",
            planned=plan and counted(plan.processes, "process", "processes"),
            reason=f"{_STRATEGY_WORDS[recipe.strategy]}; started by {by}",
            observed=seen and counted(seen.ranks, "process", "processes"),
            detail="each ran the trial" if seen else "",
        )
    return Setting(
        asked="auto",
        planned=_ONE_PROCESS,
        reason=f"{counted(len(stray), 'launcher variable')} hidden from the worker"
        if stray
        else "one device needs no DDP",
        observed=(seen.wrapper or _ONE_PROCESS) if seen else None,
        detail="no DDP wrapper" if seen and not seen.wrapper else "",
    )


def _batch_size(recipe: Recipe, facts: Facts) -> Setting:
    plan, seen = facts.plan, facts.observed
    return Setting(
        asked=str(recipe.batch_size),
        planned=str(plan.batch_size) if plan else None,
        reason=plan.reasons["batch_size"] if plan else "",
        detail=f"heaviest split: {counted(seen.rows * seen.row_length, 'token')}" if seen else "",
    )


def _max_length(recipe: Recipe, facts: Facts) -> Setting:
    asked, data = str(recipe.max_length), facts.data
    if data is None:
        return Setting(asked=asked)
    reason = "as asked"
    if recipe.max_length == "auto":
        fits = data.longest <= data.max_length
        reason = "the longest row, so none is cut" if fits else "the most that the model can read"
    return Setting(asked=asked, planned=str(data.max_length), reason=reason)


def _learning_rate(recipe: Recipe, facts: Facts) -> Setting:
    asked = recipe.learning_rate
    schedule = recipe.trainer.get("lr_scheduler_type", "linear")
    usual = f"the usual rate for {'LoRA' if lora_of(recipe) else 'full tuning'}"
    usual += f" in {recipe.method.upper()}" * (not method_of(recipe).is_supervised)
    return Setting(
        asked=asked if asked == "auto" else f"{asked:g}",
        planned=f"{facts.plan.learning_rate:g}" if facts.plan else None,
        reason=f"{usual if asked == 'auto' else 'as asked'}; {schedule} schedule",
    )


def _epochs(recipe: Recipe, facts: Facts) -> Setting:
    asked = counted(recipe.max_steps, "update") if recipe.max_steps else f"{recipe.epochs:g}"
    if not (plan := facts.plan):
        return Setting(asked=asked)
    reason = f"{counted(plan.updates, 'update')}, at {plan.updates_per_epoch:,} an epoch"
    return Setting(
        asked=asked,
        planned=f"{round(plan.updates / plan.updates_per_epoch, 3):g}",
        reason=reason + ("; `max_steps` takes the place of `epochs`" if recipe.max_steps else ""),
    )
