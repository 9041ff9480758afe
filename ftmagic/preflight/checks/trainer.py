"""The state of the user's own trainer, and how its trial step ended."""

from ftmagic.messages import code, counted
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.facts import Observed
from ftmagic.records.trainer import NoTrial, OwnTrainer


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
