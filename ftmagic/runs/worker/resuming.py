"""Where a later attempt takes a run up."""

from ftmagic.messages import FtmagicError, counted
from ftmagic.preflight.planning.resume import decide_as_timed, plan_again
from ftmagic.recipe.trainer_keys import MICRO_BATCH_FIELD
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of
from ftmagic.records.data import Data
from ftmagic.records.facts import Device, Plan, Resume
from ftmagic.records.model import Model
from ftmagic.runs.worker.job import Job


def newest_whole(job: Job) -> tuple[Checkpoint | None, list[int]]:
    """The checkpoint to go on from, and the steps of the newer ones that are torn."""
    torn: list[int] = []
    for each in checkpoints_of(job.storage.attempt.run):
        if each.is_whole(thoroughly=True):
            return each, torn
        torn.append(each.step)
    return None, torn


def plan_attempt(
    job: Job, device: Device, model: Model, data: Data
) -> tuple[Plan, Resume | None, Checkpoint | None]:
    before, (checkpoint, torn) = job.state.trained, newest_whole(job)
    if not (checkpoint and before and before.plan and before.data):
        continues, stored = job.manifest.start is not None, before.plan if before else None
        plan = decide_as_timed(job.recipe, device, model, data, stored, continues)
        if checkpoint:
            lost = "the stored one was lost"
            return plan, Resume(step=checkpoint.step, torn=torn, replanned_because=lost), checkpoint
        return plan, Resume(step=0, torn=torn) if before or torn else None, None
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
