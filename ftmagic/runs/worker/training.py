"""Training from the start or a checkpoint, and ending with the kept weights and their scores."""

from pathlib import Path

from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host.handed_code import receive_code
from ftmagic.models import loading
from ftmagic.models.libraries import reading_any_numpy
from ftmagic.recipe.derived import lora_of
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.events import Began, Ended, Kept
from ftmagic.records.files import copy_once
from ftmagic.runs.worker.job import Job, StopRequested
from ftmagic.runs.worker.keeping import Keeper
from ftmagic.runs.worker.progress import Progress
from ftmagic.runs.worker.scorer import Scorer


def train(job: Job, trainer: BaseTrainer, checkpoint: Checkpoint | None, scorer: Scorer) -> Ended:
    scratch, group = job.scratch, trainer.setup.group
    trainer.before_training(job.stoppable("scoring"))
    if group.broadcast(job.should_stop):
        raise StopRequested
    resumed = _fetch(job, trainer, checkpoint) if checkpoint else None
    job.events.record(Began(step=checkpoint.step if checkpoint else 0))
    job.begin("training")
    if checkpoint:  # a stop passes over the evaluation that is due at its step
        is_due = trainer.args.eval_strategy == "steps" and scorer.is_due(checkpoint.step)
        was_made = any(each.step == checkpoint.step for each in job.state.held_out)
        trainer.args.eval_on_start = is_due and not was_made
    trainer.more_scores, keeper = scorer.watched, Keeper(trainer, job, resumed)
    progress = Progress(trainer, job, keeper)
    for callback in (*receive_code(scratch, "callbacks").values(), progress):
        trainer.add_callback(callback)
    with reading_any_numpy():
        trainer.train(resume_from_checkpoint=resumed and str(resumed))
    if progress.is_stopped:
        return Ended(status="stopped")

    job.begin("saving")
    job.storage.assert_still_in_charge()
    job.events.record(Kept(step=keeper.restore()), at_once=True)
    trainer.save_model(str(scratch / "adapter"))
    if group.rank == 0:
        job.storage.save_adapter(scratch / "adapter")
        scorer.close()
    return Ended(
        status="finished", adapter=job.storage.attempt.run.adapter.name, failures=scorer.failures
    )


def _fetch(job: Job, trainer: BaseTrainer, checkpoint: Checkpoint) -> Path:
    """safetensors maps its files into memory, which a mount may refuse."""
    copy_once(checkpoint.path, local := job.scratch / "resumed")
    if trainer.accelerator.scaler is None:  # Trainer would load it all the same
        (local / "scaler.pt").unlink(missing_ok=True)
    if lora_of(job.recipe) and not trainer.is_sharded:  # Trainer would not mind a misfit
        loading.load_trained_weights(trainer.model, local)
    return local
