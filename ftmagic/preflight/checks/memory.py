"""Whether the run fits, and what takes memory needlessly."""

from ftmagic.messages import Level, counted, listing, size
from ftmagic.preflight.planning.decide import USABLE_SHARE
from ftmagic.preflight.planning.techniques import accumulation_effects
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Observed, Plan, Route
from ftmagic.records.host import Host
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_NOTABLE_BYTES = 100 * 2**20
_FP32 = 4


@check("quantized-model-spills", "recipe")
def weights_fit(plan: Plan) -> Findings:
    """Whether the weights, adapters and optimizer fit on the device."""
    held, limit = _held(plan), plan.memory.limit_bytes
    if held <= limit:
        yield found("ok", f"Weights, adapters and optimizer take {size(held)} of {size(limit)}.")
        return
    yield found(
        "error",
        f"Weights, adapters and optimizer alone need {size(held)}, and a step "
        f"{size(plan.memory.predicted_bytes)} in all: {_too_much(plan)}.",
        _remedies(plan),
        key="model",
    )


@check("plan-does-not-fit", "recipe")
def step_fits(plan: Plan) -> Findings:
    """Whether the heaviest step is predicted to fit, with a tenth to spare."""
    needed, limit = plan.memory.predicted_bytes, plan.memory.limit_bytes
    needs = (
        f"At its leanest a step needs {'roughly ' if plan.memory.is_rough else ''}{size(needed)}"
    )
    if needed <= USABLE_SHARE * limit:
        yield found("ok", f"A step is predicted to take {size(needed)} of {size(limit)}.")
    elif needed <= limit:
        message = f"{needs} of {size(limit)}, which leaves less than a tenth to spare."
        yield found("warning", message, _remedies(plan), key="memory_limit")
    elif _held(plan) <= limit:
        # A rule of thumb refuses nothing that the trial could show to fit.
        level: Level = "warning" if plan.memory.is_rough else "error"
        yield found(level, f"{needs}: {_too_much(plan)}.", _remedies(plan), key="memory_limit")


@check("peak-over-limit", "recipe")
def trial_fits(plan: Plan, observed: Observed) -> Findings:
    """Whether the trial step stayed within the memory limit."""
    peak, limit = observed.peak_bytes, plan.memory.limit_bytes
    if peak <= limit:
        yield found("ok", f"The trial took {size(peak)} of {size(limit)}.")
        return
    message = f"The trial took {size(peak)}, which is {size(peak - limit)} over the limit."
    yield found(
        "error", message, "Raise `memory_limit`, or lower `max_length`.", key="memory_limit"
    )


@check("memory-replanned", "recipe")
def setbacks_are_told(recipe: Recipe, model: Model, plan: Plan) -> Findings:
    """Whether the plan had to be made leaner."""
    outcome = "What is learnt is the same."
    if effects := accumulation_effects(recipe, model):
        outcome = f"The result will differ a little from the first plan's: {listing(effects)}."
    for cause in plan.setbacks:
        yield found("fixed", f"{cause}, so a leaner plan took over. {outcome}")


def _held(plan: Plan) -> int:
    parts = plan.memory.by_component
    return plan.memory.predicted_bytes - sum(
        parts.get(name, 0) for name in ("activations", "logits", "sampling")
    )


def _too_much(plan: Plan) -> str:
    limit = plan.memory.limit_bytes
    return f"{size(plan.memory.predicted_bytes - limit)} more than the {size(limit)} there is"


def _remedies(plan: Plan) -> str:
    if remedies := plan.memory.remedies:
        return f"It would fit with {listing(remedies, 'or')}."
    return "Free the memory that other notebooks hold, or choose a smaller model."


@check("quantized-model-spills", can_be_ignored=False)
def nothing_is_offloaded(trainer: OwnTrainer, plan: Plan) -> Findings:
    """Whether the weights, adapters and optimizer fit on the device."""
    away = [name for name in trainer.placement if name in ("cpu", "disk", "meta")]
    away = [name for name in away if name != plan.device]
    if away and not trainer.moves_model and not trainer.distribution.sharded_by:
        yield found(
            "error",
            f"Part of the model is on {listing(away)}, where it cannot be trained. "
            '`device_map="auto"` does that when the GPU is short of memory.',
            "Run `%finetune free` or restart, then load it in 4 bits or choose a smaller model.",
        )
    else:
        yield found("ok", "No part of the model is offloaded.")


@check("moe-experts-not-quantized")
def experts_shrink(model: Model, plan: Plan) -> Findings:
    """Whether a quantized mixture keeps most of its weights in experts that stay whole."""
    stay_whole = plan.quantization == "8bit" or not model.quantizes_experts
    is_most = model.expert_parameters > model.parameters / 2
    if plan.quantization != "none" and stay_whole and is_most:
        yield found(
            "warning",
            f"{model.expert_parameters / model.parameters:.0%} of the weights are fused experts, "
            f"which bitsandbytes does not quantize. The model takes "
            f"{size(plan.memory.by_component['weights'])}.",
            "A new run with `quantization: 4bit` stores them in 4 bits too.",
            in_code="Allow for that, or load it with `ftmagic.load_model`, which quantizes them.",
            key="quantization",
        )


@check("oom-logits")
def logits_fit(model: Model, plan: Plan) -> Findings:
    """Whether the logits of the heaviest batch take most of the memory."""
    logits, limit = plan.memory.by_component["logits"], plan.memory.limit_bytes
    if logits > limit / 2:
        yield found(
            "warning",
            f"With a vocabulary of {model.vocabulary:,}, the logits of the heaviest batch take "
            f"about {size(logits)} of {size(limit)}.",
            "Lower `max_length`, and remove any `label_smoothing_factor`: it needs all logits.",
            in_code="Lower `per_device_train_batch_size` and raise `gradient_accumulation_steps`. "
            "TRL's `SFTTrainer` needs only a slice of them, unless labels are smoothed.",
        )
    elif logits:
        yield found("ok", f"Logits take about {size(logits)}.")


@check("oom-evaluation")
def evaluation_fits(trainer: OwnTrainer, model: Model, data: Data, plan: Plan) -> Findings:
    """Whether an evaluation's logits fit, reckoned at the length of the training rows."""
    if not (evaluation := trainer.evaluation):
        return
    per_row, limit = data.longest * model.vocabulary * _FP32, plan.memory.limit_bytes
    kept, at_once = per_row * evaluation.rows, 2 * per_row * evaluation.batch_size
    if evaluation.keeps_logits and kept > limit:
        yield found(
            "error",
            f"For `compute_metrics`, evaluation keeps the logits of all "
            f"{counted(evaluation.rows, 'row')}: {size(kept)}, with {size(limit)} to hold them.",
            "Pass `preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)`.",
        )
    elif evaluation.batch_size > plan.micro_batch_rows and at_once > limit:
        yield found(
            "warning",
            f"Evaluation takes {evaluation.batch_size} rows at a time, and training "
            f"{plan.micro_batch_rows}. Their logits can need {size(at_once)} of {size(limit)}.",
            f"Pass `per_device_eval_batch_size={plan.micro_batch_rows}`.",
        )
    else:
        yield found("ok", "An evaluation's logits fit.")


@check("oom-stale-notebook")
def notebook_holds_nothing(host: Host, route: Route) -> Findings:
    """Whether old tracebacks, outputs or models in the notebook hold memory."""
    if host.pinned_bytes > _NOTABLE_BYTES:
        message = f"Old tracebacks and cell outputs hold {size(host.pinned_bytes)} of tensors."
        yield found("warning", message, "Run `%finetune free`.")
    elif route == "recipe" and (host.cuda_bytes or 0) > 5 * _NOTABLE_BYTES:
        message = f"This notebook holds {size(host.cuda_bytes or 0)} of the GPU's memory."
        yield found("warning", message, "`%finetune free` names the variables that hold it.")
    else:
        yield found("ok", "No old traceback or cell output holds a model.")
