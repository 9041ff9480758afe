"""What a Trainer's loss does with a real batch, read from the gradients that it gives."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments

from ftmagic.doctor.batches import Row, TargetReader, rows_of
from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.host import internals
from ftmagic.records.data import NO_LOSS
from ftmagic.records.trainer import LossScale, ObservedLoss, OwnTrainer

_SHIFTS = (1, 0, 2, -1)
# Of the gradient. A loss that has a teacher too may pull some positions elsewhere.
_EXPLAINED_SHARE = 0.8
# The trial found its loss scale on more tokens, each of which had a smaller gradient.
_HEADROOM = 32


@dataclass
class _Pulls:
    """For each position of the batch: the token that the loss pulls it towards, and how hard."""

    tokens: torch.Tensor | None = None
    strengths: torch.Tensor | None = None


def observe_loss(
    batch: Inputs,
    reader: TargetReader | None,
    own: OwnTrainer,
    args: TrainingArguments,
    trainer_copy: Trainer,
) -> ObservedLoss:
    """`trainer_copy` has trained, so its model is wrapped and checkpointed as in a run."""
    seen, accumulation = ObservedLoss(), args.gradient_accumulation_steps
    if own.distribution.gpus > 1:  # DataParallel scales the loss for GPUs that few rows leave idle
        return seen
    if scaler := trainer_copy.accelerator.scaler:
        scaler.update(scaler.get_scale() / _HEADROOM)
    with suppress(Exception):  # in the user's code, or for memory. What is unknown is not checked
        rows = rows_of(batch) if reader else []
        with (
            _watching_logits(trainer_copy.model, batch) if rows else nullcontext(_Pulls()) as pulls
        ):
            loss, gradient = _step(trainer_copy, batch, accumulation)
        if reader:
            seen = _read_pulls(pulls, rows, reader)
        alone = _step(trainer_copy, batch, 1)[1] if accumulation > 1 else gradient
        if not all(0 < each < math.inf for each in (gradient, alone)):
            return seen
        scale = LossScale(accumulation=accumulation, by_accumulation=gradient / alone)
        seen = seen.model_copy(update={"scale": scale})
        if own.has_own_loss or not math.isclose(gradient, alone, rel_tol=0.1):
            aligned = [reader.read(row, seen)[0] for row in rows] if reader else []
            stock_loss, stock_gradient, tokens = _stock_step(trainer_copy, batch, aligned)
            ratios = {"gradient": gradient / stock_gradient, "loss": loss / stock_loss}
            if all(0 < each < math.inf for each in ratios.values()):
                scale = scale.model_copy(update=ratios | {"tokens": tokens})
                seen = seen.model_copy(update={"scale": scale})
    return seen


def _step(trainer_copy: Trainer, batch: Inputs, accumulation: int) -> tuple[float, float]:
    """The loss and the gradient's norm of an optimizer step whose micro-batches are all `batch`."""
    args = trainer_copy.args
    args.gradient_accumulation_steps = trainer_copy.current_gradient_accumulation_steps = (
        accumulation
    )
    copies = (copy.copy(batch) for _ in range(accumulation))
    (inputs, *_), items = trainer_copy.get_batch_samples(copies, accumulation, args.device)
    trainer_copy.model.zero_grad()
    with rng_state_kept(args.device, vars(trainer_copy).values()):  # the same dropout each time
        loss = trainer_copy.training_step(trainer_copy.model_wrapped, inputs, items)
    return float(loss) * accumulation, _gradient_norm(trainer_copy.model) * accumulation


def _stock_step(
    trainer_copy: Trainer, batch: Inputs, aligned: list[Row]
) -> tuple[float, float, int]:
    """The same for the mean cross-entropy, or the model's own loss; and the number of targets."""
    inputs, tokens = dict(internals.on_its_device(trainer_copy, batch)), 0
    trainer_copy.model.zero_grad()
    with rng_state_kept(trainer_copy.args.device):
        if aligned:
            inputs = {name: value for name, value in inputs.items() if "labels" not in name}
            logits = trainer_copy.model_wrapped(**inputs | {"use_cache": False})["logits"]
            labels = [[*(row.labels or [])[1:], NO_LOSS][: logits.shape[1]] for row in aligned]
            targets = torch.tensor(labels, device=logits.device).flatten()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets)
            tokens = int((targets != NO_LOSS).sum())
        else:
            loss = trainer_copy.model_wrapped(**inputs)["loss"]
        trainer_copy.accelerator.backward(loss)
    return loss.item(), _gradient_norm(trainer_copy.model), tokens


def _gradient_norm(model: torch.nn.Module) -> float:
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return float(torch.nn.utils.get_total_norm(gradients))


@contextmanager
def _watching_logits(model: PreTrainedModel, batch: Inputs) -> Iterator[_Pulls]:
    pulls, ids, is_of_the_batch = _Pulls(), batch["input_ids"], False

    def on_model(module: object, args: object, inputs: Inputs) -> None:
        # TRL's head keeps no logits, and trains on the labels that it is given.
        if inputs.get("fused_lm_head") and torch.is_grad_enabled() and pulls.tokens is None:
            given = inputs.get("shift_labels")
            pulls.tokens = (inputs["labels"][:, 1:] if given is None else given).cpu()
            pulls.strengths = (pulls.tokens != NO_LOSS).float()

    def on_tokens(module: object, inputs: tuple[torch.Tensor, ...]) -> None:
        nonlocal is_of_the_batch
        is_of_the_batch = torch.equal(inputs[0].cpu(), ids[:, : inputs[0].shape[-1]].cpu())

    def on_logits(module: object, inputs: object, logits: torch.Tensor) -> None:
        # A loss may leave out the last token. With fewer still, the positions are not known.
        if is_of_the_batch and logits.requires_grad and ids.shape[1] - logits.shape[1] in (0, 1):
            logits.register_hook(on_gradient)

    def on_gradient(gradient: torch.Tensor) -> None:
        lowest, tokens = gradient.min(-1)
        pulls.tokens, pulls.strengths = tokens.cpu(), gradient.amax(-1).maximum(-lowest).cpu()

    with (
        model.register_forward_pre_hook(on_model, with_kwargs=True),
        model.get_input_embeddings().register_forward_pre_hook(on_tokens),
        model.get_output_embeddings().register_forward_hook(on_logits),
    ):
        yield pulls


def _read_pulls(pulls: _Pulls, rows: list[Row], reader: TargetReader) -> ObservedLoss:
    if pulls.tokens is None or pulls.strengths is None:
        return ObservedLoss()
    # Keyed by the row, and the place of the token that is predicted.
    pulled = {
        (index, at + 1): (int(pulls.tokens[index, at]), float(pulls.strengths[index, at]))
        for index, at in pulls.strengths.nonzero().tolist()
    }

    def labelled(shift: int) -> dict[tuple[int, int], tuple[int, bool]]:
        """Each label, and whether it stands on padding."""
        read = enumerate(reader.read(row, ObservedLoss(shift=shift)) for row in rows)
        return {
            (index, at): (label, padding[at])
            for index, (row, padding) in read
            for at, label in enumerate(row.labels or [])
            if label != NO_LOSS
        }

    def explained(shift: int) -> float:
        labels = {place: label for place, (label, _) in labelled(shift).items()}
        return sum(size for place, (token, size) in pulled.items() if labels.get(place) == token)

    shift = max(_SHIFTS, key=explained)
    if not explained(shift) > _EXPLAINED_SHARE * sum(size for _, size in pulled.values()):
        return ObservedLoss()
    labels = labelled(shift)
    padding = [place for place, (_, pads) in labels.items() if pads]
    # As under `ignore_index=pad_token_id`, which drops that token wherever it stands.
    ignored = {labels[place][0] for place in padding} - {token for token, _ in pulled.values()}
    skips = 2 * sum(place in pulled for place in padding) <= len(padding) if padding else None
    return ObservedLoss(shift=shift, skips_padding=skips, ignored_label=min(ignored, default=None))
