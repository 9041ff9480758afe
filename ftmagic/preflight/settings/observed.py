"""The words for what is planned and observed, which are the same for a recipe and a Trainer."""

import math
from collections.abc import Mapping, Sequence

from ftmagic.messages import counted, listing, magnitude, size
from ftmagic.records.costs import TECHNIQUES
from ftmagic.records.facts import Facts, Observed, Plan
from ftmagic.records.model import Quantization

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
        "lora": (trained, f"{moved} tensors moved"),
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
