"""Where an attempt takes a run up, and its last word."""

import json
import shutil
import time
from contextlib import suppress

from ftmagic.host.scratch import keep_log_and_clean_up
from ftmagic.messages import Finding, FtmagicError, counted
from ftmagic.preflight.checks.watchdog import notices
from ftmagic.preflight.planning.decide import decide_as_timed, plan_again
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of
from ftmagic.records.data import Data
from ftmagic.records.events import Ended, report_dict
from ftmagic.records.facts import Device, Plan, Resume
from ftmagic.records.files import write_once
from ftmagic.records.model import Model
from ftmagic.runs.worker.job import Job

_CUT_OFF = Finding(
    id="output-lost",
    level="warning",
    message="The worker lost access to the run's folder, as it does on Databricks when its kernel "
    "ends. It stopped, and saved its work to local disk, from where that has now been copied.",
    fix="Run the cell again to resume.",
)


def newest_complete(job: Job) -> tuple[Checkpoint | None, list[int]]:
    """The checkpoint to go on from, and the steps of the newer ones that are torn."""
    torn: list[int] = []
    for each in checkpoints_of(job.storage.attempt.run):
        if each.is_complete(thoroughly=True):
            return each, torn
        torn.append(each.step)
    return None, torn


def plan_attempt(
    job: Job, device: Device, model: Model, data: Data
) -> tuple[Plan, Resume | None, Checkpoint | None]:
    before, (checkpoint, torn) = job.state.trained, newest_complete(job)
    if not (checkpoint and before and before.plan and before.data):
        continues, stored = job.manifest.start is not None, before.plan if before else None
        plan = decide_as_timed(job.recipe, device, model, data, stored, continues)
        if checkpoint:
            lost = "the stored one was lost"
            return plan, Resume(step=checkpoint.step, torn=torn, replanned_because=lost), checkpoint
        return plan, Resume(step=0, torn=torn) if stored or torn else None, None
    is_alike = _shaping(job.state.trained_execution) == _shaping(job.state.execution)
    plan, why = plan_again(job.recipe, device, model, data, before.plan, is_alike)
    if _sharding(plan) != _sharding(before.plan):
        raise FtmagicError(
            f"The checkpoint was saved under `strategy: {before.plan.strategy}` on "
            f"{counted(before.plan.processes, 'device')}, and its optimizer fits nothing else.",
            "Go back to those, or start anew with `--fresh`.",
            id="resume-stale-run",
        )
    resume = Resume(
        step=checkpoint.step,
        torn=torn,
        replanned_because=why,
        precision=before.plan.precision,
        trained_tokens=before.data.trained_tokens,
        is_relabelled=_sizes(before.data) != _sizes(data)
        and job.manifest.ftmagic_version != job.state.facts.host.versions["ftmagic"],
    )
    return plan, resume, checkpoint


def _sizes(data: Data) -> tuple[int, int, int]:
    return data.rows, data.tokens, data.trained_tokens


def _sharding(plan: Plan) -> tuple[str, int]:
    return plan.strategy, plan.processes * plan.strategy.startswith("zero")


def _shaping(execution: dict[str, object]) -> tuple[object, ...]:
    """The execution keys that a plan is made from."""
    fields = execution["trainer"]
    assert isinstance(fields, dict)
    keys = ("checkpointing", "memory_limit", "fast_path", "devices", "strategy")
    return *map(execution.get, keys), fields.get(MICRO_BATCH_FIELD)


def close(job: Job, ended: Ended) -> None:
    if not job.storage.has_its_folder:  # writing would bring it back, or mix with a new run's
        shutil.rmtree(job.scratch, ignore_errors=True)
        return
    run = job.storage.attempt.run
    if job.storage.is_cut_off and ended.status == "stopped":
        ended = ended.model_copy(update={"failures": [_CUT_OFF]})
    if not (ended.adapter or job.state.is_choosing) and (whole := newest_complete(job)[0]):
        ended = ended.model_copy(update={"adapter": whole.path.relative_to(run.path).as_posix()})
    keep_log_and_clean_up(job.scratch, job.storage.attempt.log)
    job.state.apply(ended)
    job.state.notices = notices(job.state, time.time())
    with suppress(OSError):  # on a full disk, the last event matters more
        report = json.dumps(report_dict(job.state), indent=1)
        write_once(job.storage.attempt.report, report.encode())
    job.events.end(ended)
    for each in checkpoints_of(run) if ended.status == "finished" else ():
        each.remove()
