"""Whether what is saved can be written and will last, and whether a run goes on from it whole."""

from pathlib import PurePath

from ftmagic.host.storage import IN_ANOTHER_OUTPUT
from ftmagic.messages import code, counted, listing, size
from ftmagic.records.checks import Findings, check, found
from ftmagic.records.data import Data
from ftmagic.records.facts import Plan, Resume, Route
from ftmagic.records.host import Host, Installation, Storage
from ftmagic.records.model import Model
from ftmagic.records.trainer import OwnTrainer

_DURABLE = {
    "databricks": "a Volume, `/Volumes/CATALOG/SCHEMA/VOLUME`",
    "colab": "a folder in `/content/drive/MyDrive`, after mounting Drive",
    "kaggle": "a folder in `/kaggle/working`, with *Persistence* switched on for files",
}
# The weights of a model of 7B in 16 bits.
_ROOM_FOR_A_MODEL = 14 * 2**30
# Two checkpoints with their optimizer state and the best weights, and the adapter.
_ADAPTERS_PER_RUN = 9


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


@check("ephemeral-output", "recipe", "trainer")
def output_outlives_the_host(host: Host, storage: Storage, route: Route) -> Findings:
    """Whether the output is still there when the host has gone."""
    if storage.lasting:
        yield found("ok", f"`{storage.path}` outlives this session.")
        return
    durable, path = _DURABLE[host.runtime.name], PurePath(storage.path)
    fate = "is on this machine's own disk, and goes when the machine does"
    if host.runtime.name == "kaggle" and path.is_relative_to("/kaggle/working"):
        if host.runtime.job:
            yield found("ok", f"`{storage.path}` is kept as this version's output.")
            return
        fate = "is wiped when the session ends, unless the notebook's *Persistence* keeps files"
    elif path.is_relative_to("/content/drive"):
        fate += ": Drive is not mounted there, and will not mount until that folder is removed"
    is_lost = host.runtime.job and route == "recipe"  # no one is there to copy it in time
    elsewise = " If this job exports what it needs, add `ignore: [ephemeral-output]`."
    yield found(
        "error" if is_lost else "warning",
        f"`{storage.path}` {fate}.",
        f"Set `output` to {durable}.{elsewise if is_lost else ''}",
        in_code=f"When training ends, copy what you need to {durable}.",
        key="output",
    )


@check("output-unwritable", "recipe")
def run_has_room(storage: Storage, model: Model, plan: Plan | None = None) -> Findings:
    """Whether the output can be written as it will be, and has room."""
    needed = model.trained_parameters * 4 * _ADAPTERS_PER_RUN
    largest = max(
        model.trained_parameters * 4, plan.memory.by_component.get("optimizer", 0) if plan else 0
    )
    fix = IN_ANOTHER_OUTPUT
    if storage.refuses:
        yield found("error", f"`{storage.path}` cannot be written to.", fix, key="output")
    elif storage.largest_file and largest > storage.largest_file:
        message = (
            f"A checkpoint has a file of {size(largest)}, and `{storage.path}` takes at most "
            f"{storage.largest_file // 10**6} MB a file."
        )
        yield found("error", message, f"Set `output` to {_DURABLE['databricks']}.", key="output")
    elif storage.free_bytes is not None and storage.free_bytes < needed:
        free = size(storage.free_bytes)
        message = f"The run can need {size(needed)}, and `{storage.path}` has {free} free."
        yield found("warning", message, fix, key="output")
    else:
        yield found("ok", "The output can be written to.")


@check("output-unwritable")
def checkpoints_have_room(trainer: OwnTrainer, storage: Storage, plan: Plan) -> Findings:
    """Whether the output can be written as it will be, and has room."""
    parts, kept = plan.memory.by_component, trainer.checkpoints_kept
    # With adapters, those alone are saved.
    weights = parts["trained"] + (0 if trainer.adapters.tensors else parts["weights"])
    needed = kept * (weights + parts["optimizer"])
    if storage.refuses and kept:
        yield found(
            "error" if storage.refuses == "write" else "warning",
            f"`{storage.path}` refuses to {storage.refuses}, which saving a checkpoint can need.",
            "Set `output_dir` to a folder on local disk, and copy whole files from there.",
        )
    elif storage.free_bytes is not None and storage.free_bytes < needed:
        yield found(
            "error",
            f"{counted(kept, 'checkpoint')} will take {size(needed)}, and `{storage.path}` has "
            f"{size(storage.free_bytes)} free.",
            "Pass `save_total_limit=1`, or set `output_dir` to a folder on a larger disk.",
        )
    elif kept:
        yield found("ok", f"The output takes {counted(kept, 'checkpoint')} of {size(needed)}.")


@check("disk-space-low")
def cache_has_room(installation: Installation) -> Findings:
    """Whether the disk of the Hub's cache has room for a model."""
    if not (cache := installation.cache) or cache.free_bytes is None:
        return
    if cache.refuses:
        message = f"The Hub's cache, `{cache.path}`, cannot be written to."
        yield found("error", message, "Set `HF_HOME` to a folder that can.")
    elif cache.free_bytes < _ROOM_FOR_A_MODEL:
        yield found(
            "warning",
            f"The Hub's cache, `{cache.path}`, has {size(cache.free_bytes)} free. A model of 7B "
            "is a download of about 14 GB, even for 4-bit training.",
            "Free some space, or set `HF_HOME` to a folder on a larger disk.",
        )
    else:
        yield found("ok", f"The Hub's cache has {size(cache.free_bytes)} free.")
