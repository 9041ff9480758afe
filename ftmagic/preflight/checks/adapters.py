"""Whether the adapters and the tokens' embeddings exist and learn."""

import json

from ftmagic.messages import code, counted, did_you_mean
from ftmagic.methods import METHODS
from ftmagic.recipe.derived import lora_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Observed, Plan
from ftmagic.records.model import Embeddings, Model
from ftmagic.records.trainer import OwnTrainer

# TRL's default of 2e-5 is for full fine-tuning. Its maintainers advise ten times that for LoRA.
_LOWEST_LORA_RATE = 5e-5

# The strategies under which tokens can be added, in full fine-tuning and under LoRA.
_ADD_TOKENS = {False: ("ddp", "fsdp", "zero2"), True: ("ddp",)}


@check("lora-targets-unmatched", "recipe", can_be_ignored=False)
def targets_match(recipe: Recipe, model: Model) -> Findings:
    """Whether each LoRA target names a layer of the model."""
    if model.unsavable:
        yield found(
            "error",
            f"{code(model.unsavable)} cannot be trained in full: {model.architecture} has no "
            "embeddings, head or norm of that name.",
            f"Choose from {code(each.rpartition('.')[2] for each in model.tables)} and its norms. "
            "For its linear layers, there are `targets`, and `lora: none`.",
            key="lora.modules_to_save",
        )
    if (lora := lora_of(recipe)) and lora.experts and not model.has_experts:
        message = f"{model.architecture} is no mixture, so it has no experts to adapt."
        yield found("error", message, "Remove `experts`.", key="lora.experts")
    for target in model.unmatched_targets:
        yield found(
            "error",
            f"`{target}` is not a layer that can take an adapter in {model.architecture}.",
            f"{did_you_mean(target, model.linear_names)} Use `targets: all-linear`, or choose "
            f"from {code(model.linear_names)}.".lstrip(),
            key="lora.targets",
        )
    if not model.unmatched_targets and not model.is_tuned_whole:
        yield found("ok", "Every LoRA target matches a layer.")


@check("lora-targets-unmatched")
def targets_were_matched(trainer: OwnTrainer, model: Model) -> Findings:
    """Whether each LoRA target names a layer of the model."""
    if model.unmatched_targets:
        yield found(
            "warning",
            f"{model.architecture} has no layer named {code(model.unmatched_targets, 'or')}. PEFT "
            f"says nothing, and only {code(trainer.adapters.targets)} got adapters.",
            f'Use `target_modules="all-linear"`, or choose from {code(model.linear_names)}.',
        )
    elif trainer.adapters.tensors:
        yield found("ok", "Every LoRA target matches a layer.")


@check("gc-no-grads")
def adapters_get_gradients(observed: Observed) -> Findings:
    """Whether every trained tensor gets a gradient."""
    lacking, total = observed.without_gradient, observed.trainable_tensors
    if not lacking:
        yield found("ok", f"All {total} trained tensors get a gradient.")
        return
    if observed.outside_optimizer:
        return  # while `lora_B` stays zero, `lora_A` gets none
    is_cut = observed.reentrant and lacking.count > total / 2
    bypassed = "Text does not pass through those layers, as in a vision tower or a rare expert."
    yield found(
        "error" if is_cut or lacking.count == total else "warning",
        f"{lacking.count} of {total} trained tensors got no gradient.",
        f"{bypassed} Leave them out with `lora: {{targets: [...]}}`.",
        in_code="Reentrant checkpointing behind frozen embeddings cuts the graph. Pass "
        '`gradient_checkpointing_kwargs={"use_reentrant": False}`.'
        if is_cut
        else f"{bypassed} Leave them out of `target_modules`, or freeze them.",
        evidence=lacking,
    )


@check("adapter-frozen", "recipe")
def adapters_move(observed: Observed) -> Findings:
    """Whether the adapters can be trained, and change within two steps."""
    still, total = observed.unmoved, observed.trainable_tensors
    if observed.not_finite:
        return  # the overflow is the cause, and has its own finding
    if still.count <= observed.without_gradient.count < total:
        yield found("ok", f"{total - still.count} trained tensors moved in two steps.")
        return
    yield found(
        "error",
        f"{still.count} of {total} trained tensors did not change in two steps.",
        "Raise `learning_rate`, and check the optimizer's fields under `trainer`.",
        evidence=still,
        key="learning_rate",
    )


@check("adapter-frozen", can_be_ignored=False)
def something_is_trainable(trainer: OwnTrainer) -> Findings:
    """Whether the adapters can be trained, and change within two steps."""
    adapters = trainer.adapters
    if adapters.tensors and not adapters.trainable:
        yield found(
            "warning" if trainer.trainable_dtypes else "error",
            f"All {adapters.tensors} adapter tensors are frozen. Training can run to its end "
            "like that, and change nothing in them.",
            "Load the adapter with `PeftModel.from_pretrained(base, folder, is_trainable=True)`, "
            "and call `prepare_model_for_kbit_training`, if at all, before it is attached.",
        )
    elif not trainer.trainable_dtypes:
        message = "Every parameter of the model is frozen."
        yield found("error", message, "Attach an adapter, or call `model.requires_grad_()`.")
    else:
        yield found("ok", "The model has trainable parameters.")


@check("weights-do-not-move", "trainer")
def trained_weights_move(observed: Observed) -> Findings:
    """Whether the optimizer holds the trained tensors, and changes them within two steps."""
    still, total = observed.unmoved, observed.trainable_tensors
    if outside := observed.outside_optimizer:
        yield found(
            "error" if outside.count == total else "warning",
            f"The optimizer does not hold {outside.count} of the {total} trainable tensors.",
            "Build it after the adapters are attached, or leave `optimizers` out.",
            evidence=outside,
        )
    elif observed.not_finite:
        return
    elif still.count - observed.without_gradient.count > total / 2:
        yield found(
            "error" if still.count == total else "warning",
            f"{still.count} of {total} trained tensors did not change in two steps.",
            "Raise `learning_rate`, and keep the trained weights in fp32.",
            evidence=still,
        )
    elif still.count < total:
        yield found("ok", f"{total - still.count} trained tensors moved in two steps.")


@check("adapter-keys-missing")
def wrapped_once(trainer: OwnTrainer) -> Findings:
    """Whether the model was wrapped by PEFT twice, which saves keys that no base matches."""
    if trainer.adapters.wrapped_twice:
        yield found(
            "error",
            "PEFT has wrapped this model twice, as when a cell is run again. The saved adapter "
            "would match no base, and load as if it were empty.",
            "Load the base again, and call `get_peft_model` once.",
        )
    elif trainer.adapters.tensors:
        yield found("ok", "PEFT wraps the model once.")


@check("lora-learning-rate-too-low")
def rate_suits_lora(model: Model, plan: Plan, trainer: OwnTrainer | None = None) -> Findings:
    """Whether the rate, after any warm-up, is high enough for LoRA to change the answers."""
    is_supervised = trainer.is_supervised if trainer else METHODS[plan.method].is_supervised
    if not model.adapter_parameters or not is_supervised:
        return
    if plan.learning_rate < _LOWEST_LORA_RATE:
        yield found(
            "warning",
            f"A rate of {plan.learning_rate:g} suits full fine-tuning. With LoRA the model will "
            "probably still answer like its base.",
            "Leave `learning_rate` on `auto`, or set it to `2e-4` or more.",
            in_code="Pass `learning_rate=2e-4`.",
            key="learning_rate",
        )
    elif plan.warmup_updates >= max(plan.updates, 2):
        yield found(
            "warning",
            f"The warm-up takes {counted(plan.warmup_updates, 'step')} and the run has "
            f"{plan.updates:,}, so the rate never reaches {plan.learning_rate:g}.",
            "Lower `warmup_steps` to a tenth of the run or less.",
            key="trainer.warmup_steps",
        )
    else:
        yield found("ok", f"A rate of {plan.learning_rate:g} is high enough for LoRA.")


@check("tokens-added", "recipe", can_be_ignored=False)
def added_tokens_can_be_trained(recipe: Recipe, model: Model, data: Data) -> Findings:
    """Which tokens get trained embeddings, from `special_tokens` or for the `chat_template`."""
    changes, lora = model.tokenizer_changes, lora_of(recipe)
    tokens = code(token.text for token in changes.own_tokens or changes.tokens)
    targets = lora.targets if lora else ()
    adapted = [t for t in targets if any(f".{name}".endswith(f".{t}") for name in model.tables)]
    if changes.tokens and adapted:
        message = f"The embeddings of {tokens} are trained, so {code(adapted)} can take no adapter."
        yield found("error", message, "Remove it from `lora.targets`.", key="lora.targets")
    elif changes.tokens and recipe.devices != 1 and recipe.strategy not in _ADD_TOKENS[bool(lora)]:
        yield found(
            "error",
            f"The embeddings of {tokens} cannot be added under `strategy: {recipe.strategy}`.",
            f"Set `strategy` to {code(_ADD_TOKENS[bool(lora)], 'or')}.",
            key="strategy",
        )
    elif used := [token.text for token in changes.own_tokens if token.id in data.special_tokens]:
        saved = "and saved in the adapter" if lora else "with all other weights"
        yield found("fixed", f"The embeddings of {code(used)} are trained {saved}.")


@check("special-tokens-unused", "recipe")
def listed_tokens_are_used(recipe: Recipe, model: Model, data: Data) -> Findings:
    """Whether each token in `special_tokens` occurs in a row."""
    own = (
        token for token in model.tokenizer_changes.own_tokens if token.id not in data.special_tokens
    )
    if unused := [token.text for token in own if token.text in recipe.special_tokens]:
        yield found(
            "warning",
            f"No row holds {code(unused, 'or')}, so the model has nothing to learn that from.",
            "Spell each token as the rows do, or remove it from `special_tokens`.",
            key="special_tokens",
        )


@check("vocab-resize-mismatch", can_be_ignored=False)
def tokens_have_embeddings(data: Data, model: Model) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if data.largest_token_id >= model.vocabulary:
        yield found(
            "error",
            f"The rows use token {data.largest_token_id:,}, and the model has "
            f"{model.vocabulary:,} embeddings.",
            "The tokenizer gained tokens that the model lacks: list them in `special_tokens`, or "
            "use the model's own tokenizer.",
            in_code="The tokenizer gained tokens that the model lacks. Reuse one that it has, or "
            "call `model.resize_token_embeddings(len(tokenizer))`.",
            key="model",
        )


@check("vocab-resize-mismatch")
def embeddings_are_the_bases(trainer: OwnTrainer) -> Findings:
    """Whether the embeddings suit the tokens in use, and the base that the adapter will load on."""
    if grown := trainer.adapters.grown_embeddings:
        yield found(
            "warning",
            f"The model has {counted(abs(grown), 'embedding')} {'more' if grown > 0 else 'fewer'} "
            'than its base, so loading the adapter on that base ends in "size mismatch".',
            "For padding, reuse a token and do not resize. Else resize the base in the same way "
            "before the adapter is loaded.",
        )


@check("untrained-special-tokens")
def special_tokens_were_trained(embeddings: Embeddings) -> Findings:
    """Whether the special tokens that the rows use have trained embeddings."""
    if not embeddings.untrained:
        yield found("ok", "The special tokens in use have embeddings of their own.")
        return
    yield found(
        "error",
        f"The model was never trained on {code(embeddings.untrained)}, and LoRA leaves embeddings "
        "frozen, so it could not learn to start or end a turn.",
        f"Add the line `{_listing(embeddings.untrained)}`, which trains their embeddings. Or start "
        "from this model's instruct variant.",
        in_code="Start from this model's instruct variant, or pass "
        '`modules_to_save=["embed_tokens", "lm_head"]` to `LoraConfig`.',
        evidence="their vectors are zero, or the same as those of other tokens",
        key="model",
    )


def _listing(tokens: list[str]) -> str:
    return f"special_tokens: {json.dumps(tokens, ensure_ascii=False)}"
