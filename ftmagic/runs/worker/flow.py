"""The worker's flow: facts, plan, load, trial, train, save. Each step's facts are checked first."""

import dataclasses
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ftmagic.data.chat import pin_date
from ftmagic.data.prepare import Prepared, prepare
from ftmagic.data.tokenizer_changes import apply_changes, change_tokenizer
from ftmagic.engine.distributed import SINGLE_PROCESS, PeerLost, ProcessGroup
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.engine.tracing import with_layer_costs
from ftmagic.engine.trainer import BaseTrainer
from ftmagic.host import autologging
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.survey import host_memory
from ftmagic.messages import FtmagicError, listing
from ftmagic.models import hub
from ftmagic.models.description import describe_model, with_tokenizer_changes
from ftmagic.models.device import find_device, hold_to
from ftmagic.models.hub import load_tokenizer, model_stop_ids
from ftmagic.models.libraries import forget_mixed_precision
from ftmagic.preflight.arguments import review_options
from ftmagic.preflight.planning.cards import card_named
from ftmagic.preflight.planning.decide import decide_precision, timing_on
from ftmagic.preflight.planning.precision import best_precision, decide_quantization
from ftmagic.preflight.planning.scoring import decide_scoring
from ftmagic.preflight.planning.techniques import choose_techniques
from ftmagic.recipe.derived import lora_of, model_of
from ftmagic.records.checkpoints import Checkpoint
from ftmagic.records.events import Ended
from ftmagic.records.facts import Device
from ftmagic.records.ladder import AUTO, ModelName
from ftmagic.records.model import Model
from ftmagic.runs.worker.attempts import close, plan_attempt
from ftmagic.runs.worker.building import Builder
from ftmagic.runs.worker.classifiers import train_classifier
from ftmagic.runs.worker.job import Job, Refused, StopRequested, Superseded
from ftmagic.runs.worker.ladder import choose_model
from ftmagic.runs.worker.planner import Planner, try_triton_head
from ftmagic.runs.worker.scorer import DecoderScorer, IsBehind
from ftmagic.runs.worker.sweep import Sweep, decoder_rate, decoder_short_run
from ftmagic.runs.worker.training import train
from ftmagic.runs.worker.verify import Fp16Overflow, verify_plan
from ftmagic.serving.decoding import choose_cuda_attention
from ftmagic.serving.vision import Vision

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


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
    is_open = model_of(recipe) == AUTO or job.state.chosen
    if is_open and (ended := choose_model(job, device, partial(_as_a_candidate, job, device))):
        return ended
    if _names_a_classifier(job):
        return train_classifier(job, device)
    if not (trained := _tune_decoder(job, device, group)):
        return Ended(status="finished")
    folder, _, scorer = trained
    if group.rank:
        return Ended(status="finished", adapter=job.storage.attempt.run.adapter.name)
    job.storage.save_adapter(folder)
    return scorer.close()


def _names_a_classifier(job: Job) -> bool:
    recipe, begun = job.recipe, job.state.trained
    if (name := ModelName.of(model_of(recipe))).is_cheap or name.is_apart:
        return True
    if begun and begun.model:
        return begun.is_classifier
    about = name.base, recipe.revision, recipe.hub_endpoint, recipe.trust_remote_code
    return not job.manifest.start and hub.is_encoder(hub.fetch_description(*about))


def _as_a_candidate(job: Job, device: Device, is_behind: IsBehind) -> Path:
    try:
        trained = _tune_decoder(job, device, SINGLE_PROCESS, is_behind)
        assert trained
        folder, trainer, scorer = trained
        scorer.let_go()
        trainer.dismantle()
        return folder
    finally:
        forget_mixed_precision()


def _tune_decoder(
    job: Job, device: Device, group: ProcessGroup, is_behind: IsBehind | None = None
) -> tuple[Path, BaseTrainer, DecoderScorer] | None:
    """None where the goal is not to train."""
    # A branch may have moved on since the run began.
    recipe, begun_on = job.recipe, job.history.trained and job.history.trained.model
    revision = begun_on.commit if begun_on else recipe.revision
    files = hub.fetch_description(
        model_of(recipe), revision, recipe.hub_endpoint, recipe.trust_remote_code
    )
    if fitted := begun_on or next(reversed(job.history.earlier_runs()), None):
        files = dataclasses.replace(files, layout=fitted.layout)
    model, empty = describe_model(files, lora_of(recipe), needs_weights=not device.is_imagined)
    tokenizer = load_tokenizer(files, model.vocabulary)
    vision = (
        Vision(files.folder, files.name, files.is_trusted)
        if job.storage.attempt.run.images.exists()
        else None
    )
    if vision:
        tokenizer.chat_template = vision.processor.chat_template or tokenizer.chat_template
    if begun_on:
        apply_changes(tokenizer, changes := begun_on.tokenizer_changes)
        model = model.model_copy(update={"overflowed_in_trial": begun_on.overflowed_in_trial})
    else:
        changes = change_tokenizer(tokenizer, recipe, job.storage.attempt.run)
    pin_date(tokenizer, job.manifest.created, recipe.template_options)
    model = with_tokenizer_changes(model, changes)
    rows = _tokenize(job, files, model, tokenizer, vision)
    if not rows.facts.rows:
        job.add_facts(model=model, data=rows.facts)  # which a check refuses
    image_features = (
        ImageFeatures(vision, host_memory()[1] // 4 // group.on_this_machine) if vision else None
    )
    scorer = DecoderScorer(job, rows.facts)
    rows = rows.oversampled(scorer.task.label_weights, recipe.seed)
    if any(each.kind == "copied" for each in scorer.task.fields.values()):
        rows = dataclasses.replace(
            rows, facts=rows.facts.model_copy(update={"for_extraction": True})
        )
    builder = Builder(job, files, tokenizer, rows, group, image_features)
    is_undecided = recipe.sweep and not job.state.winner
    rate_of = partial(decoder_rate, model=model, data=rows.facts)
    if sweep := Sweep(job, rate_of) if is_undecided else None:
        job.recipe = sweep.largest()
    trainer, checkpoint = _make_ready(builder, scorer, device, model, empty, is_final=not sweep)
    if not trainer or job.state.goal == "check":
        return None
    if sweep:
        builder.take_back(trainer)
        job.recipe = sweep.winner(partial(decoder_short_run, builder))
        model = job.state.facts.model or model
        trainer, checkpoint = _make_ready(builder, scorer, device, model, empty, is_final=True)
        assert trainer
    if group.rank == 0:
        job.storage.save_decisions(scorer.task, rows.decided())
    scorer.is_behind = is_behind
    return train(job, trainer, checkpoint, scorer), trainer, scorer


def _make_ready(
    builder: Builder,
    scorer: DecoderScorer,
    device: Device,
    model: Model,
    empty: "PreTrainedModel",
    *,
    is_final: bool,
) -> tuple[BaseTrainer | None, Checkpoint | None]:
    """Plan, load and verify the job's recipe. There is no trainer where a plan is all it wants."""
    job, recipe = builder.job, builder.job.recipe
    # A sweep's candidate may have other adapters than were described, and `empty` serves once.
    if recipe.sweep or model.overflowed_in_trial:
        changes, overflowed = model.tokenizer_changes, model.overflowed_in_trial
        model, empty = describe_model(builder.files, lora_of(recipe), needs_weights=False)
        model = with_tokenizer_changes(model, changes)
        model = model.model_copy(update={"overflowed_in_trial": overflowed})
    updates, data = builder.heavy_steps()
    timing = timing_on(device, job.state.trained.plan if job.state.trained else None)
    techniques, _ = choose_techniques(recipe, device, model, data, timing.slower if timing else {})
    precision, quantization = (
        decide_precision(recipe, device, model)[0],
        decide_quantization(recipe, model),
    )
    model = with_layer_costs(model, empty, precision, quantization, techniques)
    plan, resume, checkpoint = plan_attempt(job, device, model, data)
    begun = job.state.trained.scoring if checkpoint and job.state.trained else None
    scoring = begun or decide_scoring(recipe, plan, data, scorer.answers)
    known = {"model": model, "data": data, "plan": plan, "answers": scorer.answers}
    untried = dict.fromkeys(("comparison", "sampled", "observed"))
    job.add_facts(**known, **untried, scoring=scoring, resume=resume)
    if job.state.goal == "plan":
        return None, None

    hold_to(plan.memory.limit_bytes, device)
    if device.capability:
        choose_cuda_attention(device.capability[0], plan.precision)
    try_triton_head(job, plan)
    trainer = builder.trainer(plan, is_tracked=is_final and job.state.goal == "train")
    scorer.prepare(trainer)
    with suppress(Fp16Overflow):  # whose traceback would keep the failed pass's tensors
        verify_plan(job, planner := Planner(job, builder.files), trainer, updates)
        if not trainer.is_sharded:  # whose ranks all wait for each pass, so none can repeat one
            trainer.with_fallback = partial(planner.with_fallback, trainer)
        trainer.replan = lambda: planner.leaner(
            f"Memory ran out after step {trainer.state.global_step:,}"
        )
        return trainer, checkpoint
    scorer.let_go()
    trainer.dismantle()
    forget_mixed_precision()
    model = model.model_copy(update={"overflowed_in_trial": True})
    return _make_ready(builder, scorer, device, model, empty, is_final=is_final)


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


def _tokenize(
    job: Job,
    files: hub.ModelFiles,
    model: Model,
    tokenizer: "PreTrainedTokenizerBase",
    vision: Vision | None,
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
        path=job.scratch / "rows.arrow",
        vision=vision,
        split=job.history.split(),
        progress=lambda done: report(done, total),
    )
