"""What a recipe asks of each setting, and why the plan is as it is."""

from ftmagic.messages import counted, listing, magnitude
from ftmagic.preflight.planning.decide import decide_precision
from ftmagic.preflight.settings.observed import ONE_PROCESS, layers_word
from ftmagic.recipe.derived import checkpointing_of, lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.costs import TECHNIQUES
from ftmagic.records.events import Setting
from ftmagic.records.facts import Facts

_STRATEGY_WORDS = {
    "ddp": "each takes a share of a step, and their gradients are summed",
    "fsdp": "FSDP shards weights, gradients and optimizer",
    "zero2": "DeepSpeed shards gradients and optimizer",
    "zero3": "DeepSpeed shards weights, gradients and optimizer",
}


def as_asked(recipe: Recipe, facts: Facts) -> dict[str, Setting]:
    reasons = facts.plan.reasons if facts.plan else {}
    precision, why = (
        decide_precision(recipe, facts.device, facts.model) if facts.device else (None, "")
    )
    layers, offload = checkpointing_of(recipe)
    offloading = "; their inputs go to host memory" if facts.plan and facts.plan.offload else ""
    quantized = "QLoRA keeps the frozen linear layers in NF4, a quarter of 16 bits"
    if facts.model and facts.model.stored_in:
        quantized = f"the weights stay as they are published, in {facts.model.stored_as}"
    quantized = quantized if lora_of(recipe) else "no weight is frozen"
    settings = {
        "precision": Setting(
            asked=recipe.precision,
            planned=None if facts.plan else precision,
            reason=reasons.get("precision", why),
        ),
        "checkpointing": Setting(
            asked=(layers if isinstance(layers, str) else layers_word(layers, None))
            + (", offload" if offload else ""),
            reason=reasons.get("checkpointing", "") + offloading,
        ),
        "quantization": Setting(
            asked=recipe.quantization,
            reason=quantized if recipe.quantization == "auto" else "as asked",
        ),
        "lora": _lora(recipe, facts),
        "fast_path": Setting(asked=recipe.fast_path, reason=_why_fast(recipe, facts)),
        "device_map": Setting(asked="auto", reason=_where(facts)),
        "distribution": _distribution(recipe, facts),
        "batch_size": Setting(asked=str(recipe.batch_size), reason=reasons.get("batch_size", "")),
        "max_length": _max_length(recipe, facts),
        **_image_size(recipe, facts),
        "learning_rate": _learning_rate(recipe, facts),
        "epochs": _epochs(recipe, facts),
    } | _of_the_scores(recipe, facts)
    return settings | _as_swept(recipe, settings)


def _as_swept(recipe: Recipe, settings: dict[str, Setting]) -> dict[str, Setting]:
    """The recipe holds one candidate's values, and what was asked for is all of them."""
    asked: dict[str, list[str]] = {}
    for path, values in recipe.sweep.items() if isinstance(recipe.sweep, dict) else ():
        name, _, inner = path.partition(".")
        words = f"{inner or ('steps' if name == 'max_steps' else '')} {listing(values, 'or')}"
        asked.setdefault("epochs" if name == "max_steps" else name, []).append(words.strip())
    return {
        name: settings[name].model_copy(update={"asked": f"sweep: {'; '.join(words)}"})
        for name, words in asked.items()
        if name in settings
    }


def of_a_classifier(recipe: Recipe, facts: Facts, usual: dict[str, Setting]) -> dict[str, Setting]:
    """The settings that apply, of those that a decoder has."""
    model, names = facts.model, ["answers"]
    if model and model.kind != "linear":
        names = ["precision", "device_map", "max_length", *names]
    if not model or model.kind != "encoder":
        return {name: usual[name] for name in names if name in usual}
    weights = Setting(
        asked="auto",
        planned=f"{magnitude(model.trained_parameters)} in fp32",
        reason="all but the embedding table, with a linear head",
    )
    unfit = ("quantization", "fast_path")
    return {
        "weights" if name == "lora" else name: weights if name == "lora" else each
        for name, each in usual.items()
        if name not in unfit
    }


def _of_the_scores(recipe: Recipe, facts: Facts) -> dict[str, Setting]:
    settings = {}
    if answers := facts.answers:
        how = answers.reason if recipe.answers == "auto" else "as asked"
        if answers.metrics:
            how += f"; scored by {listing(answers.metrics)}"
        settings["answers"] = Setting(asked=recipe.answers, planned=answers.kind, reason=how)
    if scoring := facts.scoring:
        stops = f"; stops after {counted(recipe.patience or 0, 'evaluation')} without a new best"
        settings["keep"] = Setting(
            asked=recipe.keep,
            planned="best" if scoring.keeps_best else "last",
            reason=scoring.reason + (stops if recipe.patience else ""),
        )
    return settings


def _lora(recipe: Recipe, facts: Facts) -> Setting:
    asked, where = "none", "every weight is trained"
    if lora := lora_of(recipe):
        asked = f"r {lora.r}, alpha {lora.alpha:g}"
        where = f"on {'every linear layer' if lora.all_linear else listing(lora.targets)}"
        if facts.model and not facts.model.layout.is_flat:
            if lora.all_linear and facts.model.idle_parameters:
                where += " of the language model"
            experts = ", and the experts" if lora.experts else ", but not the experts or the router"
            if facts.model.has_experts and (lora.all_linear or lora.experts):
                where += experts
        if lora.dropout:
            where += f", dropout {lora.dropout:g}"
        where += (", as DoRA" if lora.use_dora else "") + (
            ", rank-stabilized" if lora.use_rslora else ""
        )
        if lora.modules_to_save:
            where += f", and {listing(lora.modules_to_save)} in full"
    return Setting(
        asked=asked,
        planned=facts.model and f"{magnitude(facts.model.trained_parameters)} in fp32",
        reason=f"{where}; fp32, since 16 bits would round small changes away",
    )


def _why_fast(recipe: Recipe, facts: Facts) -> str:
    if not (plan := facts.plan):
        return ""
    if recipe.fast_path == "off":
        return "stock TRL, as asked"
    reasons = [listing(TECHNIQUES[each] for each in plan.techniques)]
    for why in dict.fromkeys(plan.left_out.values()):
        names = (TECHNIQUES[each] for each, its in plan.left_out.items() if its == why)
        reasons.append(f"left out ({listing(names)}): {why}")
    return "; ".join(filter(None, reasons))


def _where(facts: Facts) -> str:
    if not (device := facts.device):
        return ""
    plan = facts.plan
    what = "the whole model" if not plan or plan.strategy in ("ddp", "zero2") else "a shard"
    where = f"{what} on {'each rank, as on ' if plan and plan.processes > 1 else ''}{device.name}"
    if device.is_imagined:
        where += ", which is not here"
    return where + ("; no GPU is usable" if device.kind == "cpu" else "")


def _distribution(recipe: Recipe, facts: Facts) -> Setting:
    if recipe.devices != 1:
        by = "torchrun" if recipe.launcher == "local" else "Spark's TorchDistributor"
        untested = "; sharding is tested on CPUs alone" if recipe.strategy != "ddp" else ""
        return Setting(
            asked=counted(recipe.devices, "device") if recipe.devices != "all" else "all",
            planned=facts.plan and counted(facts.plan.processes, "process", "processes"),
            reason=f"{_STRATEGY_WORDS[recipe.strategy]}; started by {by}{untested}",
        )
    stray = len(facts.host.launcher_variables)
    hidden = f"{counted(stray, 'launcher variable')} hidden from the worker"
    reason = hidden if stray else "one device needs no DDP"
    return Setting(asked="auto", planned=ONE_PROCESS, reason=reason)


def _image_size(recipe: Recipe, facts: Facts) -> dict[str, Setting]:
    if not (facts.data and (images := facts.data.images)):
        return {}
    why = "as asked" if recipe.image_size != "auto" else "larger ones cost more tokens"
    reason = why if images.size else "this model gives every image a size of its own choice"
    planned = str(images.size or "the model's")
    return {"image_size": Setting(asked=str(recipe.image_size), planned=planned, reason=reason)}


def _max_length(recipe: Recipe, facts: Facts) -> Setting:
    asked, data = str(recipe.max_length), facts.data
    if data is None:
        return Setting(asked=asked)
    reason = "as asked"
    if recipe.max_length == "auto":
        fits = data.longest <= data.max_length
        fits = fits and not data.for_a_classifier
        reason = "the longest row, so none is cut" if fits else "the most that the model can read"
    return Setting(asked=asked, planned=str(data.max_length), reason=reason)


def _learning_rate(recipe: Recipe, facts: Facts) -> Setting:
    asked = recipe.learning_rate
    schedule = recipe.trainer.get("lr_scheduler_type", "linear")
    usual = f"the usual rate for {'LoRA' if lora_of(recipe) else 'full tuning'}"
    usual = "the usual rate for an encoder" if facts.is_classifier else usual
    if not method_of(recipe).is_supervised:
        usual += f" in {recipe.method.upper()}"
    if facts.model and facts.plan and method_of(recipe).narrow_rate:
        length = counted(facts.plan.updates, "step")
        usual += f" over {length} at a width of {facts.model.hidden_size:,}"
    steps = facts.plan.warmup_updates if facts.plan else 0
    how = f"{schedule} schedule" + (f", after {counted(steps, 'step')} of warm-up" if steps else "")
    if recipe.sweep == "auto" or "learning_rate" in (recipe.sweep or ()):
        return Setting(asked="sweep", reason=f"a candidate's, and in the end the winner's; {how}")
    return Setting(
        asked=asked if asked == "auto" else f"{asked:g}",
        reason=f"{usual if asked == 'auto' else 'as asked'}; {how}",
    )


def _epochs(recipe: Recipe, facts: Facts) -> Setting:
    epochs = recipe.epochs if recipe.epochs == "auto" else f"{recipe.epochs:g}"
    asked = counted(recipe.max_steps, "step") if recipe.max_steps else epochs
    if not (plan := facts.plan):
        return Setting(asked=asked)
    reason = f"{counted(plan.updates, 'step')}, at {plan.updates_per_epoch:,} an epoch"
    return Setting(
        asked=asked,
        planned=f"{round(plan.updates / plan.updates_per_epoch, 3):g}",
        reason=reason + ("; `max_steps` takes the place of `epochs`" if recipe.max_steps else ""),
    )
