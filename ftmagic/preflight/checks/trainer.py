"""The trainer: its fields, its state, what it is trained to predict, and how its loss is scaled."""

import math

from ftmagic.messages import code, counted
from ftmagic.recipe.derived import method_of, trainer_values
from ftmagic.recipe.recipe import Recipe
from ftmagic.recipe.trainer_keys import INERT_FIELDS, OWNED_FIELDS
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Observed, TrainerOptions
from ftmagic.records.trainer import LossScale, NoTrial, ObservedLoss, OwnTrainer

# Nearer to 1 than this, a factor may be a router's loss, or a count that is off by one.
_LEAST_FACTOR = 1.4
# Halving may be a weight that is meant.
_LEAST_COUNT = 3
# Beyond this factor from the stock loss's gradient, a different loss is not called sound.
_MOST_MEANT = 10
_BY_ITEMS = (
    "Sum the loss over the trained tokens and divide it by `num_items_in_batch` alone, as "
    "`model(**inputs, num_items_in_batch=num_items_in_batch).loss` does."
)


def _loss(observed: Observed | None) -> ObservedLoss:
    return (observed and observed.loss) or ObservedLoss()


@check("labels-misaligned")
def labels_are_the_next_tokens(
    data: Data, trainer: OwnTrainer, observed: Observed | None = None
) -> Findings:
    """Whether each position is trained to predict the token that follows it."""
    if not (targets := data.targets):
        return
    shift = _loss(observed).shift
    if trainer.has_own_loss and shift is None:
        yield found("not_checked", "It was not seen how this trainer's own loss reads the labels.")
        return
    if not targets.misaligned_rows:
        yield found("ok", "Each position is trained to predict the token that follows it.")
        return
    if targets.offset is None:
        fault = "the labels are not the tokens of `input_ids`"
    elif targets.offset == -1:
        fault = "each position is trained to repeat its own token, and not to predict the next"
    else:
        ahead = targets.offset + 1
        place = f"{counted(abs(ahead), 'place')} {'ahead' if ahead > 0 else 'back'}"
        fault = f"each position is trained to predict the token {place}, and not the next"
    fix = "Make `labels` a copy of `input_ids`, padded alike, with -100 where nothing is learnt. "
    yield found(
        "error" if 2 * targets.misaligned_rows > targets.rows else "warning",
        f"In {targets.misaligned_rows:,} of {counted(targets.rows, 'row')} {fault}.",
        fix + "Do not shift them: the loss does."
        if shift in (1, None)
        else fix + "In the loss, shift them once: compare `logits[:, :-1]` with `labels[:, 1:]`.",
    )


@check("padding-trained")
def padding_has_no_labels(
    data: Data, trainer: OwnTrainer, observed: Observed | None = None
) -> Findings:
    """Whether padding carries loss."""
    if not (targets := data.targets):
        return
    if not targets.trained_padding:
        yield found("ok", "No padding carries loss.")
    elif trainer.has_own_loss and _loss(observed).skips_padding is None:
        message = "Padding has labels, and it was not seen whether this trainer's loss skips them."
        yield found("not_checked", message)
    else:
        yield found(
            "error" if 2 * targets.trained_padding > targets.trained else "warning",
            f"{targets.trained_padding:,} of {counted(targets.trained, 'trained token')} are "
            "padding. It is easy to predict, so the loss flatters, and the rows count for less.",
            "Set the labels to -100 wherever a row is padded. An attention mask does not keep "
            "padding out of the loss. `DataCollatorForSeq2Seq` pads unpadded rows in that way.",
        )


@check("loss-scaled-wrongly")
def loss_is_a_mean(trainer: OwnTrainer, observed: Observed) -> Findings:
    """Whether the loss is a mean over the optimizer step, whatever the gradient accumulation."""
    if not observed.loss:
        return
    if not (scale := observed.loss.scale):
        yield found("not_checked", "The gradient of this trainer's loss could not be measured.")
        return
    grown, size, steps = scale.by_accumulation, scale.gradient, scale.accumulation
    under = f"Under `gradient_accumulation_steps={steps}` the gradient is"
    effect = "The logged loss and `max_grad_norm` are off by as much."
    if _side(grown) and _side(grown) == _side(size or grown):
        cause, fix = _cause(trainer, grown)
        yield found("warning", f"{under} {_too(grown)}: {cause}. {effect}", fix)
    elif size and (slip := _miscount(scale, size)):
        message = f"The gradient is {_too(size)} beside the stock loss's: {slip}. {effect}"
        yield found("warning", message, _BY_ITEMS)
    elif size and _side(size) and (_side(grown) or not 1 / _MOST_MEANT < size < _MOST_MEANT):
        message = f"The gradient is {size:.3g} times the stock loss's, which may be meant or not."
        yield found("not_checked", message)
    elif size:
        yield found("ok", f"The gradient is {size:.2g} times the size of the stock loss's.")
    elif steps > 1:
        yield found("ok", f"{under} the size that it has without accumulation.")
    elif trainer.has_own_loss:
        yield found("not_checked", "The model gave no stock loss to compare this one with.")


def _side(factor: float) -> int:
    return (factor > _LEAST_FACTOR) - (factor < 1 / _LEAST_FACTOR)


def _too(factor: float) -> str:
    return f"{round(max(factor, 1 / factor), 1):g} times too {'large' if factor > 1 else 'small'}"


def _cause(trainer: OwnTrainer, grown: float) -> tuple[str, str]:
    if grown < 1:
        return "the loss is divided by the number of micro-batches twice", _BY_ITEMS
    cause = "the losses of the micro-batches are added up, and not averaged"
    by_trainer = "`trainer.model_accepts_loss_kwargs = False`, so that the trainer averages them."
    if trainer.has_own_loss:
        return cause, f"{_BY_ITEMS} Or, if `compute_loss` returns a mean, set {by_trainer}"
    cause += ", since this version's label smoothing or this model ignores `num_items_in_batch`"
    return cause, f"Set {by_trainer}"


def _miscount(scale: LossScale, size: float) -> str | None:
    """A message for where the loss is the stock one, multiplied or divided by a count."""
    if not math.isclose(size, scale.loss or 0, rel_tol=0.15):
        return None
    counts = {
        "the number of micro-batches": scale.accumulation,
        "the number of tokens": scale.tokens,
    }
    for name, count in counts.items():
        if count >= _LEAST_COUNT and math.isclose(max(size, 1 / size), count, rel_tol=0.2):
            return f"the loss is divided by {name} once too {'seldom' if size > 1 else 'often'}"
    return None


@check("trainer-field", can_be_ignored=False)
def fields_are_valid(recipe: Recipe, options: TrainerOptions) -> Findings:
    """Whether each field under `trainer` exists in the installed TRL, and is the user's to set."""
    config = f"`{method_of(recipe).trl_name('Config')}` in TRL {options.trl_version}"
    for name, key in {name: key for key, name, _ in trainer_values(recipe)}.items():
        if name in OWNED_FIELDS:
            yield found(
                "error", f"`trainer.{name}` is set by ftmagic.", OWNED_FIELDS[name], key=key
            )
        elif name in options.unknown:
            fix = options.unknown[name] or "Remove it, or look up its present name."
            yield found("error", f"`{name}` is not a field of {config}.", fix, key=key)
        elif name in options.invalid:
            message = f"`trainer.{name}` is refused: {options.invalid[name]}"
            yield found("error", message, "Correct it, or remove it.", key=key)
    if reason := options.invalid.get(""):
        message = f"{config} refuses the fields under `trainer`: {reason}"
        yield found("error", message, "Correct them, or remove them.", key="trainer")


@check("trainer-field-inert")
def fields_take_effect(recipe: Recipe, data: Data) -> Findings:
    """Whether each field under `trainer` has an effect."""
    for name in recipe.trainer:
        reason = INERT_FIELDS.get(name)
        if name.startswith("eval_") and not data.eval_rows:
            reason = "there is no evaluation set"
        if reason:
            key = f"trainer.{name}"
            yield found("warning", f"`{key}` has no effect: {reason}.", "Remove it.", key=key)


@check("trial-failed", "trainer")
def trial_ran(observed: Observed | None = None, no_trial: NoTrial | None = None) -> Findings:
    """Whether two steps of the trainer run."""
    if observed:
        yield found("ok", "Two steps of the trainer ran.")
    elif no_trial and (failure := no_trial.failure):
        message = f"{no_trial.reason} {failure.message}"
        yield found("error", message, failure.fix, evidence=failure.evidence)
    else:
        yield found("not_checked", no_trial.reason if no_trial else "No step has run yet.")


@check("yaml-number-as-string", can_be_ignored=False)
def numbers_are_numbers(trainer: OwnTrainer) -> Findings:
    """Whether an argument that must be a number is text."""
    if texts := trainer.numbers_as_text:
        yield found(
            "error",
            f"{code(f'{name}={text!r}' for name, text in texts.items())} is text. PyYAML reads "
            "`2e-4` so, because it has no dot.",
            "Convert it with `float()`, or write `2.0e-4` in the file.",
        )
    else:
        yield found("ok", "Every numeric argument is a number.")


@check("restart-on-trained-weights")
def starts_fresh(trainer: OwnTrainer) -> Findings:
    """Whether `train()` would start its schedule again on half-trained weights."""
    if trainer.steps_taken:
        yield found(
            "warning",
            f"An earlier `train()` stopped after {counted(trainer.steps_taken, 'step')}. This "
            "one starts the schedule and the data again, on those half-trained weights.",
            "Call `train(resume_from_checkpoint=True)`, or load the model again.",
        )
