"""The worker's flow: facts, plan, load, trial, train, save. Each step's facts are checked first."""

import tempfile
from pathlib import Path
from typing import Any

from ftmagic.data.prepare import Prepared, prepare
from ftmagic.host import autologging
from ftmagic.planning.decide import decide
from ftmagic.planning.updates import Schedule, Splitter, heaviest_micro_batch
from ftmagic.records.errors import FtmagicError
from ftmagic.records.events import Ended
from ftmagic.records.facts import Model, Plan
from ftmagic.records.folder import Attempt
from ftmagic.training import architecture, hub, loading
from ftmagic.training.arguments import build_config, review_options
from ftmagic.training.device import find_device
from ftmagic.training.embeddings import inspect_embeddings
from ftmagic.training.failures import explain_failure
from ftmagic.training.journal import Journal, Refused, StopRequested
from ftmagic.training.progress import Progress
from ftmagic.training.saving import save_adapter
from ftmagic.training.sft import UpdateTrainer, build_trainer
from ftmagic.training.trial import STEPS, run_trial


def work(attempt: Attempt, local_disk: Path) -> None:
    """Carry out an attempt's request. However it goes, the last event says so."""
    journal = Journal(attempt)
    try:
        with autologging.suspended(), tempfile.TemporaryDirectory(dir=local_disk) as scratch:
            ended = _carry_out(journal, Path(scratch))
    except Refused:
        ended = Ended(status="failed")
    except StopRequested:
        ended = Ended(status="stopped")
    except FtmagicError as error:
        ended = Ended(status="failed", failures=error.findings)
    except Exception as error:
        ended = Ended(status="failed", failures=[explain_failure(error, in_recipe=True)])
    journal.end(ended)


def _carry_out(journal: Journal, scratch: Path) -> Ended:
    recipe = journal.recipe
    journal.begin("inspecting")
    device = find_device()
    journal.learn(device=device, options=review_options(recipe, device, scratch))

    files = hub.fetch_description(recipe.model, recipe.revision, recipe.hub_endpoint)
    model = architecture.describe_model(files, recipe)
    tokenizer = architecture.load_tokenizer(files, recipe, model.vocabulary)
    rows = _tokenize(journal, files, model, tokenizer, scratch)
    plan = decide(recipe, device, model, rows.facts) if rows.facts.rows else None
    journal.learn(model=model, data=rows.facts, plan=plan)
    assert plan, "a check refuses a run without rows"
    if journal.state.goal == "plan":
        return Ended(status="finished")

    trainer = _load(journal, files, tokenizer, rows, plan, scratch)
    journal.begin("trial", STEPS)
    heaviest = heaviest_micro_batch(
        trainer.schedule, plan.updates, trainer.splitter, rows.lengths[rows.train]
    )
    batch = trainer.collate([trainer.train_dataset[index] for index in heaviest])
    journal.learn(observed=run_trial(trainer, batch, journal.progress("trial")))
    if journal.state.goal == "check":
        return Ended(status="finished")
    return _train(journal, trainer, rows, plan, scratch)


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
        model_stop_ids=architecture.model_stop_ids(files),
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
    loading.checkpoint_layers(base, plan.checkpointed)
    return build_trainer(
        loading.attach_adapters(base, recipe),
        tokenizer,
        build_config(recipe, plan, scratch, has_held_out=len(rows.held_out) > 0),
        rows,
        Schedule(len(rows.train), plan.batch_size, recipe.seed),
        Splitter(plan.micro_batch_tokens, plan.micro_batch_rows),
    )


def _train(
    journal: Journal, trainer: UpdateTrainer, rows: Prepared, plan: Plan, scratch: Path
) -> Ended:
    attempt = journal.attempt
    journal.begin("training", plan.updates)
    progress = Progress(trainer, journal)
    trainer.add_callback(progress)
    trainer.train()
    journal.begin("saving")
    adapter = attempt.unfinished_adapter if progress.stopped_early else attempt.run.adapter
    save_adapter(trainer.model, trainer.processing_class, rows.facts.template, scratch, adapter)
    return Ended(
        status="stopped" if progress.stopped_early else "finished",
        adapter=adapter.relative_to(attempt.run.path).as_posix(),
    )
