"""A Trainer's facts, in the order in which they can be had. Nothing about the trainer changes."""

import copy
import logging
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from transformers import Trainer

from ftmagic.doctor.batches import NoBatches, TargetReader, sample_rows
from ftmagic.doctor.labels import describe_rows, tokenizer_of
from ftmagic.doctor.last_error import load_of
from ftmagic.doctor.loss import observe_loss
from ftmagic.doctor.model import read_model, read_plan, writes_text
from ftmagic.doctor.trainer import read_trainer
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.restoring import copied_trainer
from ftmagic.engine.switches import enable_checkpointing
from ftmagic.engine.trial import STEPS, run_trial
from ftmagic.host import internals
from ftmagic.host.diagnosis.explain import explain_failure
from ftmagic.host.storage import survey_storage
from ftmagic.host.survey import host_memory
from ftmagic.methods import METHODS
from ftmagic.methods.grpo.sampling import (
    MOST_GROUPS,
    SampledGroup,
    last_groups,
    sample_until_told_apart,
)
from ftmagic.models import libraries
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import describe_device
from ftmagic.models.embeddings import inspect_embeddings
from ftmagic.preflight.checks import run_checks
from ftmagic.preflight.settings import describe_settings
from ftmagic.records.checks import crashes
from ftmagic.records.events import Event, Preflight, Stage, StageName
from ftmagic.records.facts import Facts, Sampled
from ftmagic.records.host import Host
from ftmagic.records.model import Embeddings
from ftmagic.records.trainer import NoTrial, ObservedLoss

if TYPE_CHECKING:
    from transformers import PreTrainedModel


_GREEDY_TOKENS = 8

_NOT_RUN = "The trial step was not run."

T = TypeVar("T")


def sample_groups(
    trainer_copy: Trainer, progress: Callable[[int, int], None]
) -> tuple[Sampled, Inputs]:
    """The batch holds the completions that stand out most from their groups."""
    if trainer_copy.use_vllm or trainer_copy.environment_factories or trainer_copy.tools:
        raise NoBatches("Sampling by vLLM or with tools has effects that cannot be undone.")
    if getattr(trainer_copy.args, libraries.checkpointing_field()):
        enable_checkpointing(trainer_copy.model)
    trainer_copy.model.train()
    scored: list[Inputs] = []

    def sample(rows: object) -> list[SampledGroup]:
        scored.append(internals.sample_and_score(trainer_copy, rows))
        return last_groups(trainer_copy, scored[-1], trainer_copy.num_generations)

    # The loader gives each batch once for every step that learns from it.
    repeats = trainer_copy.args.steps_per_generation * trainer_copy.num_iterations
    batches = islice(trainer_copy.get_train_dataloader(), 0, MOST_GROUPS * repeats, repeats)
    sampled = sample_until_told_apart(trainer_copy, batches, sample, progress)
    batch = max(scored, key=lambda each: float(each["advantages"].abs().max()))
    chosen = batch["advantages"].abs().argsort()[-trainer_copy.args.per_device_train_batch_size :]
    prompt = batch["prompt_ids"][0][batch["prompt_mask"][0].bool()].tolist()
    batch = {k: v[chosen] if torch.is_tensor(v) and v.dim() else v for k, v in batch.items()}
    differs = _greedy(trainer_copy, prompt, is_training=True) != _greedy(
        trainer_copy, prompt, is_training=False
    )
    return sampled.model_copy(update={"differs_in_training": differs}), batch


def _greedy(trainer_copy: Trainer, prompt: list[int], *, is_training: bool) -> Any:
    trainer_copy.model.train(is_training)
    trainer_copy.generation_config = config = copy.deepcopy(trainer_copy.generation_config)
    config.top_k, config.max_new_tokens = 1, min(config.max_new_tokens, _GREEDY_TOKENS)
    return internals.complete_once(trainer_copy, prompt)


def examine(
    trainer: "Trainer",
    host: Host,
    ignore: Collection[str],
    resumes: object,
    tell: Callable[[Event], None],
) -> None:
    facts = Facts(route="trainer", host=host)

    def learn(**more: object) -> bool:
        """Whether it is safe to go on."""
        nonlocal facts
        facts = facts.model_copy(update=more)
        findings = run_checks(facts, ignore=ignore)
        tell(Preflight(facts=facts, settings=describe_settings(None, facts), findings=findings))
        return not crashes(findings, "trainer")

    own, model = read_trainer(trainer), read_model(trainer.model)
    device = describe_device(trainer.args.device) if not own.distribution.state_is_lost else None
    learn(trainer=own, model=model, device=device)
    if device is None or own.numbers_as_text:  # then not even a batch can be made
        learn(no_trial=NoTrial(reason=f"{_NOT_RUN} It would crash."))
        return

    method = METHODS[own.method]
    sample, no_trial = (
        (None, None) if method.samples else _look(trainer, tell, "collating", sample_rows)
    )
    plan = read_plan(trainer, own, model, device, sample.heaviest if sample else None)
    data = reader = None
    if sample and sample.has_labels and writes_text(trainer.model):
        reader = TargetReader(sample.batched, trainer.model, tokenizer_of(trainer))
        data = describe_rows(trainer, sample, reader, ObservedLoss())
    can_go_on = learn(
        trainer=read_trainer(trainer, plan.updates, resumes),
        storage=survey_storage(Path(trainer.args.output_dir), host.runtime.name, probe=True),
        plan=plan,
        data=data,
    )
    if not can_go_on:
        no_trial = NoTrial(reason=f"{_NOT_RUN} It would crash.")
    elif sharded_by := own.distribution.sharded_by:
        no_trial = NoTrial(reason=f"{_NOT_RUN} What {sharded_by} does to a model cannot be undone.")
    elif plan.memory.by_component["trained"] > host_memory()[1] / 2:
        no_trial = NoTrial(reason=f"{_NOT_RUN} The host cannot hold a copy of the trained weights.")
    batch = sample.heaviest if sample else {}
    if method.samples and not no_trial:
        groups, no_trial = _look(trainer, tell, "sampling", sample_groups)
        if groups:
            sampled, batch = groups
            learn(sampled=sampled)
            if sampled.tied_groups == sampled.groups:
                no_trial = NoTrial(reason=f"{_NOT_RUN} No completion stood out to learn from.")
    if no_trial:
        learn(no_trial=no_trial)
        return

    if data:
        learn(embeddings=_embeddings(trainer.model, data.special_tokens))
    tell(Stage(name="trial", total=STEPS))
    read_loss = None
    if sample and own.is_supervised:
        read_loss = partial(observe_loss, sample.uneven, reader, own, trainer.args)
    try:
        with _quiet():
            observed = run_trial(
                trainer,
                batch,
                lambda n, of: tell(Stage(name="trial", done=n, total=of)),
                adapt=internals.take_batches_as_scored
                if method.samples
                else lambda trainer_copy: None,
                evaluate=partial(_loss_in_eval_mode, batch) if method.evaluates_in_trial else None,
                read_loss=read_loss,
            )
    except Exception as error:
        failure = explain_failure(error, in_recipe=False, load=load_of(trainer))
        learn(no_trial=NoTrial(reason="The trial step failed.", failure=failure))
    else:
        if sample and reader and observed.loss:  # which may read the labels in its own way
            data = describe_rows(trainer, sample, reader, observed.loss)
        learn(observed=observed, data=data)


def _look(
    trainer: "Trainer",
    tell: Callable[[Event], None],
    stage: StageName,
    look: Callable[[object, Callable[[int, int], None]], T],
) -> tuple[T | None, NoTrial | None]:
    try:
        with _quiet(), copied_trainer(trainer) as trainer_copy:
            return look(trainer_copy, lambda n, of: tell(Stage(name=stage, done=n, total=of))), None
    except NoBatches as reason:
        return None, NoTrial(reason=f"{_NOT_RUN} {reason}")
    except Exception as error:
        failure = explain_failure(error, in_recipe=False)
        return None, NoTrial(reason="The trainer could not make a batch.", failure=failure)


def _loss_in_eval_mode(batch: object, trainer_copy: "Trainer") -> float:
    return float(trainer_copy.prediction_step(trainer_copy.model.eval(), batch, True)[0])


def _embeddings(model: "PreTrainedModel", special_tokens: dict[int, str]) -> Embeddings:
    """Rows that are being trained may start from anything."""
    is_trained = any(p.requires_grad for p in architecture_of(model).embeddings.parameters())
    return inspect_embeddings(model, {} if is_trained else special_tokens)


@contextmanager
def _quiet() -> Iterator[None]:
    """The real run will say the same, once."""
    logger = logging.getLogger("transformers.trainer")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled
