"""Whether a run goes on from a whole checkpoint, as the run that it was."""

from ftmagic.messages import code, counted, listing
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan, Resume
from ftmagic.records.trainer import OwnTrainer


@check("checkpoint-incomplete", "recipe")
def torn_ones_are_passed(resume: Resume | None = None) -> Findings:
    """Whether the checkpoint that is resumed from is whole."""
    if resume and resume.torn:
        start = f"that of step {resume.step:,}" if resume.step else "the start"
        torn = f"{counted(len(resume.torn), 'checkpoint')} that was not whole"
        evidence = f"of step {listing(resume.torn)}"
        yield found("fixed", f"Passed over {torn}, and went back to {start}.", evidence=evidence)


@check("resume-relabelled", "recipe", can_be_ignored=False)
def labels_are_as_they_began(resume: Resume | None = None) -> Findings:
    """Whether a run that an earlier release began would go on with the labels that it had."""
    if resume and resume.is_relabelled:
        yield found(
            "error",
            "Another release of ftmagic began this run, and its rows now give other tokens. "
            f"Going on from step {resume.step:,} would mix the two labellings.",
            "Start anew with `--fresh`. The stopped run stays as it is.",
        )


@check("resume-stale-run", "recipe")
def run_is_the_same(
    resume: Resume | None = None, plan: Plan | None = None, data: Data | None = None
) -> Findings:
    """Whether the checkpoint belongs to the same data and settings."""
    if not (resume and resume.step and plan and data) or resume.is_relabelled:
        return
    if resume.precision is None and not resume.trained_tokens:
        yield found(
            "warning",
            f"The record of how this run began is lost. It goes on from step {resume.step:,}, "
            "but whether the base's commit and the precision are still the same is not known.",
            "To restore the record, copy the run's `attempts` folder again. `--fresh` starts anew.",
        )
    elif resume.trained_tokens != data.trained_tokens:
        yield found(
            "error",
            f"The rows now give {data.trained_tokens:,} trained tokens, and gave "
            f"{resume.trained_tokens:,} when this run began: the tokenizer has changed.",
            "Go back to the versions of the libraries that began it, or start anew with `--fresh`.",
        )
    elif resume.precision != plan.precision:
        yield found(
            "warning",
            f"This run began in {resume.precision}, which this device does not run. It goes on "
            f"in {plan.precision}, so it will not match an unbroken run exactly.",
            "To keep to one precision, resume on a device like the first, or use `--fresh`.",
        )
    else:
        yield found("ok", "The checkpoint is of these rows and settings.")


@check("checkpoint-incomplete")
def named_checkpoint_is_whole(trainer: OwnTrainer) -> Findings:
    """Whether the checkpoint that is resumed from is whole."""
    if (saved := trainer.resumes_from) and saved.lacks:
        whole = f"Pass `resume_from_checkpoint={saved.last_whole!r}`, the newest whole one."
        yield found(
            "error",
            f"`{saved.path}` lacks a whole {code(saved.lacks)}. Resuming would crash, or silently "
            "give other weights.",
            whole
            if saved.last_whole
            else "No whole checkpoint is beside it: train from the start.",
        )
    elif saved:
        yield found("ok", f"`{saved.path}` is whole.")


@check("resume-stale-run")
def checkpoint_is_of_this_run(trainer: OwnTrainer, plan: Plan) -> Findings:
    """Whether the checkpoint belongs to the same data and settings."""
    if not (saved := trainer.resumes_from) or saved.lacks:
        return
    if saved.step >= plan.updates or saved.updates != plan.updates:
        effect = "end at once" if saved.step >= plan.updates else f"skip {saved.step:,} of them"
        yield found(
            "warning",
            f"The checkpoint is at step {saved.step:,} of a run of {saved.updates:,}. This run "
            f"has {counted(plan.updates, 'step')}, and would {effect}.",
            "For new data, load that adapter with `is_trainable=True`, and do not resume.",
        )
