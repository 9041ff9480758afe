"""The worker's flow: facts, plan, load, trial, train, save. Each step's facts are checked first."""

import dataclasses
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from datasets import Dataset

from ftmagic.data.prepare import Prepared, prepare
from ftmagic.data.tokenizer_changes import apply_changes, change_tokenizer
from ftmagic.engine.group import SINGLE_PROCESS, PeerLost, ProcessGroup
from ftmagic.engine.schedule import Schedule, heavy_updates, shape_of
from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trackers import log_to_the_run
from ftmagic.engine.trainer import BaseTrainer, Setup
from ftmagic.host import autologging
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.scratch import note_download
from ftmagic.models import hub, loading
from ftmagic.models.description import describe_model, with_tokenizer_changes
from ftmagic.models.device import find_device, hold_to
from ftmagic.models.libraries import avoid_broken_triton, choose_cuda_attention, reading_any_numpy
from ftmagic.models.tokenizer import load_tokenizer, model_stop_ids
from ftmagic.preflight.arguments import build_config, review_options
from ftmagic.preflight.planning.cards import card_named
from ftmagic.preflight.planning.decide import decide_precision, total_steps
from ftmagic.preflight.planning.precision import best_precision, decide_quantization
from ftmagic.preflight.planning.techniques import choose_techniques
from ftmagic.recipe.derived import eval_sources, lora_of, method_of
from ftmagic.recipe.recipe import Recipe
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.data import Data
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Began, Ended
from ftmagic.records.facts import Device, Plan
from ftmagic.records.files import copy_once
from ftmagic.records.model import Model
from ftmagic.records.wording import listing
from ftmagic.runs.worker.ending import close
from ftmagic.runs.worker.job import Job, Refused, StopRequested
from ftmagic.runs.worker.planner import Planner
from ftmagic.runs.worker.progress import Progress
from ftmagic.runs.worker.resuming import plan_attempt
from ftmagic.runs.worker.starting_model import starting_model
from ftmagic.runs.worker.storage import Superseded
from ftmagic.runs.worker.verify import verify_plan

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def work(job: Job) -> None:
    """Carry out an attempt's request. However it goes, the last event says so."""
    close(job, ending_of(job, SINGLE_PROCESS))


def ending_of(job: Job, group: ProcessGroup) -> Ended:
    try:
        with autologging.suspended():
            return _carry_out(job, group)
    except Refused:
        return Ended(status="failed")
    except (StopRequested, Superseded):
        return Ended(status="stopped")
    except PeerLost:
        raise
    except FtmagicError as error:
        return Ended(status="failed", failures=error.findings)
    except Exception as error:
        return Ended(status="failed", failures=[explain_failure(error, in_recipe=True)])


def _carry_out(job: Job, group: ProcessGroup) -> Ended:
    recipe, scratch = job.recipe, job.scratch
    job.begin("inspecting")
    device = card_named(gpu) if (gpu := job.request.gpu) else _least_device(job, group)
    job.add_facts(device=device, options=review_options(recipe, device, scratch))

    # A branch may have moved on since the run began.
    begun_on = job.state.trained and job.state.trained.model
    revision = begun_on.commit if begun_on else recipe.revision
    files = hub.fetch_description(
        recipe.model, revision, recipe.hub_endpoint, recipe.trust_remote_code
    )
    if begun_on or job.manifest.start:
        files = dataclasses.replace(files, loading=_earlier_loading(job))
    model, empty = describe_model(files, lora_of(recipe), needs_weights=not device.is_imagined)
    tokenizer = load_tokenizer(files, model.vocabulary)
    if begun_on:
        apply_changes(tokenizer, changes := begun_on.tokenizer_changes)
    else:
        changes = change_tokenizer(tokenizer, recipe, job.storage.attempt.run)
    model = with_tokenizer_changes(model, changes)
    rows = _tokenize(job, files, model, tokenizer, scratch)
    if not rows.facts.rows:
        job.add_facts(model=model, data=rows.facts)  # which a check refuses
    updates, data = _sample_steps(recipe, rows)
    techniques, _ = choose_techniques(recipe, device, model, {})
    precision, quantization = (
        decide_precision(recipe, device)[0],
        decide_quantization(recipe, model),
    )
    model = with_layer_costs(model, empty, precision, quantization, techniques)
    plan, resume, checkpoint = plan_attempt(job, device, model, data)
    job.add_facts(model=model, data=data, plan=plan, resume=resume)
    if job.state.goal == "plan":
        return Ended(status="finished")

    hold_to(plan.memory.limit_bytes, device)
    if device.capability:
        choose_cuda_attention(device.capability[0], plan.precision)
    avoid_broken_triton(plan.device)
    trainer = _load(job, files, tokenizer, rows, plan, group)
    verify_plan(job, planner := Planner(job), trainer, files, updates)
    if job.state.goal == "check":
        return Ended(status="finished")
    trainer.replan = lambda: planner.leaner(
        f"Memory ran out after step {trainer.state.global_step:,}"
    )
    return _train(job, trainer, checkpoint)


def _earlier_loading(job: Job) -> int:
    """An adapter fits only the base as it was loaded for it."""
    if job.state.trained and job.state.trained.model:
        return job.state.trained.model.loading
    return next((each.loading for each in job.storage.attempt.run.earlier_runs()[-1:]), 1)


def _least_device(job: Job, group: ProcessGroup) -> Device:
    """All ranks plan for the one with the least room, and so plan alike."""
    device = find_device(group.device_index)
    if device.kind == "cpu":
        is_planning = job.state.goal == "plan" and isinstance(job.recipe.devices, int)
        sharers = int(job.recipe.devices) if is_planning else group.on_this_machine
        device = device.model_copy(update={"free_bytes": device.free_bytes // sharers})
    devices = group.all_gather(device)
    if len({(each.kind, best_precision(each)[0]) for each in devices}) > 1:
        raise FtmagicError(
            f"The ranks have devices of different kinds: {listing(each.name for each in devices)}.",
            "Lower `devices`, or name like GPUs in `CUDA_VISIBLE_DEVICES`.",
            id="strategy-unusable",
        )
    return device.model_copy(update={"free_bytes": min(each.free_bytes for each in devices)})


def _sample_steps(recipe: Recipe, rows: Prepared) -> tuple[list[list[int]], Data]:
    schedule = Schedule(len(rows.train), method_of(recipe).rows_per_step, recipe.seed)
    total = total_steps(recipe, len(rows.train))
    updates = heavy_updates(schedule, total, rows.lengths[rows.train])
    stored = Dataset.from_file(str(rows.path))
    shapes = [shape_of([stored[int(row)] for row in rows.train[update]]) for update in updates]
    return updates, rows.facts.model_copy(update={"heavy_updates": shapes})


def _tokenize(
    job: Job,
    files: hub.ModelFiles,
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
    scratch: Path,
) -> Prepared:
    total = sum(source.rows for source in job.state.facts.sources)
    job.begin("tokenizing", total)
    report = job.events.progress("tokenizing")
    return prepare(
        job.recipe,
        job.storage.attempt.run,
        tokenizer,
        context=model.context,
        model_stop_ids=model_stop_ids(files),
        path=scratch / "rows.arrow",
        progress=lambda done: report(done, total),
    )


def _load(
    job: Job,
    files: hub.ModelFiles,
    tokenizer: "PreTrainedTokenizerBase",
    rows: Prepared,
    plan: Plan,
    group: ProcessGroup,
) -> BaseTrainer:
    recipe, scratch, is_sharded = job.recipe, job.scratch, plan.strategy != "ddp"
    if files.commit:
        note_download(scratch, files.repository)
    hub.fetch_weights(files, job.events.progress("downloading"))
    job.begin("loading")
    # Shards are saved side by side. ZeRO-3 must know of its config before the model loads.
    staging = Path(job.request.scratch) if is_sharded else scratch
    config = build_config(recipe, plan, staging, has_held_out=len(rows.held_out) > 0)
    if job.state.goal == "train" and group.rank == 0:
        log_to_the_run(config, job.storage.attempt.run, staging)
    model = starting_model(job, files, plan, rows.facts)
    stored = Dataset.from_file(str(rows.path))
    train, held_out = (
        stored.select(each, keep_in_memory=True) for each in (rows.train, rows.held_out)
    )
    schedule = Schedule(len(train), method_of(recipe).rows_per_step, recipe.seed)
    return method_of(recipe).trainer_class()(
        Setup(plan, schedule, rows.facts, recipe.system, group, scratch, _eval_sources(job, rows)),
        model=model,
        args=config,
        processing_class=tokenizer,
        train_dataset=train,
        eval_dataset=held_out or None,
    )


def _eval_sources(job: Job, rows: Prepared) -> list[int]:
    """Only supervised tuning scores a row alike whatever rows share its step."""
    several = eval_sources(job.recipe) or job.recipe.data
    if len(several) == 1 or not method_of(job.recipe).is_supervised:
        return []
    ends = list(accumulate(source.rows for source in job.state.facts.sources))
    return [bisect_right(ends, number) + 1 for number in rows.held_out_numbers]


def _train(job: Job, trainer: BaseTrainer, checkpoint: Checkpoint | None) -> Ended:
    scratch, group = job.scratch, trainer.setup.group
    report = job.events.progress("scoring")

    def scoring(done: int, total: int) -> None:
        if job.should_stop:
            raise StopRequested
        report(done, total)

    trainer.before_training(scoring)
    if group.broadcast(job.should_stop):
        raise StopRequested
    local = None
    if checkpoint:
        # safetensors maps its files into memory, which a mount may refuse.
        copy_once(checkpoint.path, local := scratch / "resumed")
        if trainer.accelerator.scaler is None:  # Trainer would load it all the same
            (local / "scaler.pt").unlink(missing_ok=True)
        if lora_of(job.recipe) and not trainer.is_sharded:  # Trainer would not mind a misfit
            loading.load_trained_weights(trainer.model, local)
        trainer.args.eval_on_start = False
    job.events.record(Began(step=checkpoint.step if checkpoint else 0))
    job.begin("training")
    trainer.add_callback(progress := Progress(trainer, job))
    with reading_any_numpy():
        trainer.train(resume_from_checkpoint=local and str(local))
    if progress.is_stopped:
        return Ended(status="stopped")

    job.begin("saving")
    job.storage.assert_still_in_charge()
    trainer.save_model(str(scratch / "adapter"))
    if group.rank == 0:
        job.storage.save_adapter(scratch / "adapter")
    return Ended(status="finished", adapter=job.storage.attempt.run.adapter.name)
