"""What a guard changes in a Trainer. Each change leaves what is learnt as it was."""

import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ftmagic.doctor.trainer import read_trainer
from ftmagic.engine.switches import enable_checkpointing
from ftmagic.host import internals
from ftmagic.host.autologging import configured_integrations
from ftmagic.host.distributed_state import hooked_wrappers, real_launcher, unhook
from ftmagic.messages import Finding, fixed, listing
from ftmagic.models import libraries
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import describe_device
from ftmagic.preflight.checks.devices import marks_twice
from ftmagic.preflight.checks.precision import unscalable
from ftmagic.records.trainer import OwnTrainer

if TYPE_CHECKING:
    from transformers import Trainer


def cure(trainer: "Trainer") -> Iterator[Finding]:
    own = read_trainer(trainer)
    if own.distribution.sharded_by:
        return
    is_stray = own.distribution.is_distributed and not real_launcher()
    if is_stray or own.distribution.state_is_lost:
        _rebuild_accelerator(trainer, own)
        yield (
            fixed("stray-distributed-env", "Took the trainer out of DDP: it is one process.")
            if is_stray
            else fixed("accelerator-state-reset", "Gave the trainer its accelerate state back.")
        )
        own = read_trainer(trainer)
    if own.distribution.old_wrappers:
        unhook(each for each in hooked_wrappers() if each is not trainer.model_wrapped)
        yield fixed("leftover-ddp-hooks", "Removed the DDP hooks of an earlier attempt.")
    if marks_twice(own):
        _stop_reentering(trainer, own)
        yield fixed(
            "gc-reentrant-ddp",
            "Made checkpointing non-reentrant, which gives the same gradients and works under DDP.",
        )
    elif _cuts_the_graph(trainer, own):
        _stop_reentering(trainer, own)
        yield fixed("gc-no-grads", "Made checkpointing non-reentrant, so that gradients pass it.")
    if unscalable(own, describe_device(trainer.args.device)):
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.grad = None  # a failed attempt's, in the narrower type
                parameter.data = parameter.data.float()
        kinds = listing(own.trainable_dtypes)
        yield fixed("fp16-scaler-dtype", f"Widened trained weights from {kinds} for the scaler.")
    if own.will_repack:
        libraries.keep_4bit_layout(trainer.model)
        if own.evaluation:
            yield fixed("4bit-repacked", "Kept evaluation from repacking the 4-bit weights.")
    if hosts := [each.name for each in own.wrappers if each.can_be_bypassed]:
        yield fixed("train-wrapped", f"Called `Trainer.train` itself, past {listing(hosts)}.")
    yield from _drop_autologged_callback(trainer)


def _rebuild_accelerator(trainer: "Trainer", own: OwnTrainer) -> None:
    """Decide anew what the arguments and the trainer decided as they were built."""
    args, model = trainer.args, trainer.model
    # A rank has one GPU. With more, the batch would be multiplied by their number.
    internals.choose_devices_anew(args, own.distribution.gpus)
    if not hasattr(args, "mixed_precision"):  # transformers 4 hands it over in a variable
        os.environ["ACCELERATE_MIXED_PRECISION"] = own.flagged_precision or "no"
    trainer.create_accelerator_and_postprocess()

    trainer.model_wrapped = model
    internals.unprepare(model)
    trainer.optimizer = libraries.bare_optimizer(trainer.optimizer)


def _cuts_the_graph(trainer: "Trainer", own: OwnTrainer) -> bool:
    """Reentrant checkpointing passes no gradient where its input needs none."""
    state, embeddings = own.checkpointing, architecture_of(trainer.model).embeddings
    if not (state.is_active and state.reentrant and embeddings):
        return False
    is_fed = internals.has_forward_hooks(embeddings) or any(
        p.requires_grad for p in embeddings.parameters()
    )
    # transformers 5 adds that hook itself, as it switches checkpointing on.
    return not is_fed and not (state.will_enable and not libraries.is_reentrant(None))


def _stop_reentering(trainer: "Trainer", own: OwnTrainer) -> None:
    if not own.checkpointing.will_enable:
        enable_checkpointing(trainer.model)
        return
    options = libraries.checkpointing_options(trainer.args) | {"use_reentrant": False}
    for field in {own.checkpointing.field, "gradient_checkpointing"}:
        setattr(trainer.args, f"{field}_kwargs", options)


def _drop_autologged_callback(trainer: "Trainer") -> Iterator[Finding]:
    """Autologging adds it at the first `train()`, and it would go on logging while suspended."""
    if not configured_integrations() or "mlflow" in trainer.args.report_to:
        return
    for callback in list(trainer.callback_handler.callbacks):
        if internals.has_begun_logging(callback):
            trainer.remove_callback(callback)
            message = "Removed the callback that autologging added to this trainer"
            if internals.disown_mlflow_run(callback) and sys.modules["mlflow"].active_run():
                sys.modules["mlflow"].end_run("FAILED")
                message += ", and ended the MLflow run that its failed attempt had left open"
            yield fixed("mlflow-autologging", f"{message}.")
