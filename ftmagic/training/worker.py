"""The worker's flow: facts, plan, load, trial, train, save. Each step's facts are checked first."""

import shutil
from pathlib import Path
from typing import Any

from datasets import Dataset

from ftmagic.data.prepare import Prepared, prepare
from ftmagic.host import autologging
from ftmagic.host.scratch import put_away
from ftmagic.planning.cards import card_named
from ftmagic.planning.decide import decide_precision, total_updates
from ftmagic.planning.techniques import obstacles
from ftmagic.planning.updates import Schedule, heavy_updates, shape_of
from ftmagic.recipe.schema import Recipe
from ftmagic.records.checkpoints import Checkpoint, checkpoints_of, copy_whole
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Began, Ended
from ftmagic.records.facts import Data, Model, Plan
from ftmagic.records.files import copy_once
from ftmagic.records.folder import Attempt
from ftmagic.training import architecture, hub, loading
from ftmagic.training.arguments import build_config, review_options
from ftmagic.training.device import DTYPES, find_device, hold_to
from ftmagic.training.embeddings import inspect_embeddings
from ftmagic.training.failures import explain_failure
from ftmagic.training.journal import Journal, Refused, StopRequested, Superseded
from ftmagic.training.planner import Planner
from ftmagic.training.progress import Progress
from ftmagic.training.resuming import newest_whole, plan_attempt
from ftmagic.training.sft import UpdateTrainer, build_trainer
from ftmagic.training.tokenizer import load_tokenizer, model_stop_ids
from ftmagic.training.tracing import trace_layer


def work(journal: Journal) -> None:
    """Carry out an attempt's request. However it goes, the last event says so."""
    attempt, scratch = journal.attempt, Path(journal.request.scratch)
    try:
        with autologging.suspended():
            ended = _carry_out(journal, scratch)
    except Refused:
        ended = Ended(status="failed")
    except (StopRequested, Superseded):
        ended = Ended(status="stopped")
    except FtmagicError as error:
        ended = Ended(status="failed", failures=error.findings)
    except Exception as error:
        ended = Ended(status="failed", failures=[explain_failure(error, in_recipe=True)])
    if not journal.has_its_folder:  # writing would bring it back, or mix with a new run's
        shutil.rmtree(scratch, ignore_errors=True)
        return
    if not ended.adapter and (whole := newest_whole(journal)[0]):
        ended = ended.model_copy(update={"adapter": _relative(whole.path, attempt)})
    put_away(scratch, attempt.log)
    journal.end(ended)
    for each in checkpoints_of(attempt.run) if ended.status == "finished" else ():
        each.remove()


def _carry_out(journal: Journal, scratch: Path) -> Ended:
    recipe = journal.recipe
    journal.begin("inspecting")
    device = card_named(gpu) if (gpu := journal.request.gpu) else find_device()
    journal.learn(device=device, options=review_options(recipe, device, scratch))

    # A branch may have moved on since the run began.
    begun_on = journal.state.trained and journal.state.trained.model
    revision = begun_on.commit if begun_on else recipe.revision
    files = hub.fetch_description(recipe.model, revision, recipe.hub_endpoint)
    model, empty = architecture.describe_model(files, recipe)
    tokenizer = load_tokenizer(files, recipe.trust_remote_code, model.vocabulary)
    rows = _tokenize(journal, files, model, tokenizer, scratch)
    if not rows.facts.rows:
        journal.learn(model=model, data=rows.facts)  # which a check refuses
    updates, data = _sample_updates(recipe, rows)
    is_fused = "fused_lora" not in obstacles(recipe, model, data)
    cost = trace_layer(empty, DTYPES[decide_precision(recipe, device)[0]], is_fused=is_fused)
    model = model.model_copy(update={"layer_cost": cost})
    plan, resume, checkpoint = plan_attempt(journal, device, model, data)
    journal.learn(model=model, data=data, plan=plan, resume=resume)
    if journal.state.goal == "plan":
        return Ended(status="finished")

    hold_to(plan.memory.limit_bytes, device)
    trainer = _load(journal, files, tokenizer, rows, plan, scratch)
    planner = Planner(journal, trainer, files, updates)
    planner.run_trial()
    if journal.state.goal == "check":
        return Ended(status="finished")
    trainer.recover = planner.recover
    return _train(journal, trainer, checkpoint)


def _sample_updates(recipe: Recipe, rows: Prepared) -> tuple[list[list[int]], Data]:
    schedule = Schedule(len(rows.train), recipe.batch_size, recipe.seed)
    total = total_updates(recipe, len(rows.train))
    updates = heavy_updates(schedule, total, rows.lengths[rows.train])
    stored = Dataset.from_file(str(rows.path))
    shapes = [shape_of([stored[int(row)] for row in rows.train[update]]) for update in updates]
    return updates, rows.facts.model_copy(update={"heavy_updates": shapes})


def _tokenize(
    journal: Journal, files: hub.ModelFiles, model: Model, tokenizer: Any, scratch: Path
) -> Prepared:
    total = sum(source.rows for source in journal.state.facts.sources)
    journal.begin("tokenizing", total)
    report = journal.progress("tokenizing")
    return prepare(
        journal.recipe,
        journal.attempt.run,
        tokenizer,
        context=model.context,
        model_stop_ids=model_stop_ids(files),
        path=scratch / "rows.arrow",
        progress=lambda done: report(done, total),
    )


def _load(
    journal: Journal,
    files: hub.ModelFiles,
    tokenizer: Any,
    rows: Prepared,
    plan: Plan,
    scratch: Path,
) -> UpdateTrainer:
    recipe = journal.recipe
    hub.fetch_weights(files, journal.progress("downloading"))
    journal.begin("loading")
    base = loading.load_base(
        files,
        device=plan.device,
        precision=plan.precision,
        quantization=plan.quantization,
        trust_remote_code=recipe.trust_remote_code,
        progress=journal.progress("loading"),
    )
    journal.learn(embeddings=inspect_embeddings(base, rows.facts.special_tokens))
    model = loading.attach_adapters(base, recipe)
    if journal.manifest.start:
        copy_once(journal.attempt.run.starting_adapter, scratch / "start")
        loading.load_adapter_weights(model, scratch / "start")
    return build_trainer(
        model,
        tokenizer,
        build_config(recipe, plan, scratch, has_held_out=len(rows.held_out) > 0),
        rows,
        Schedule(len(rows.train), plan.batch_size, recipe.seed),
        plan,
    )


def _train(journal: Journal, trainer: UpdateTrainer, checkpoint: Checkpoint | None) -> Ended:
    attempt, scratch = journal.attempt, Path(journal.request.scratch)
    if journal.should_stop:
        raise StopRequested
    local = None
    if checkpoint:
        # safetensors maps its files into memory, which a mount may refuse.
        copy_once(checkpoint.path, local := scratch / "resumed")
        trainer.args.eval_on_start = False
    journal.record(Began(step=checkpoint.step if checkpoint else 0))
    journal.begin("training")
    progress = Progress(trainer, journal)
    trainer.add_callback(progress)
    trainer.train(resume_from_checkpoint=local and str(local))
    if progress.stopped_at:
        return Ended(status="stopped", adapter=_relative(progress.stopped_at, attempt))

    journal.begin("saving")
    journal.assert_still_in_charge()
    trainer.save_model(str(scratch / "adapter"))
    # No event names one that is there, so it was cut off as it was copied.
    shutil.rmtree(attempt.run.adapter, ignore_errors=True)
    copy_whole(scratch / "adapter", attempt.run.adapter)
    return Ended(status="finished", adapter=_relative(attempt.run.adapter, attempt))


def _relative(path: Path, attempt: Attempt) -> str:
    return path.relative_to(attempt.run.path).as_posix()
