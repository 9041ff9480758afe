"""TRL's supervised trainer, fed whole updates that it splits inside the step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler
from transformers import PrinterCallback
from trl import SFTTrainer

from ftmagic.data.prepare import Prepared
from ftmagic.data.tokens import NO_LOSS
from ftmagic.planning.updates import Schedule, Splitter
from ftmagic.records.facts import Template
from ftmagic.training.saving import save_adapter

Update = dict[str, Any]


class UpdateTrainer(SFTTrainer):
    """One batch is one update, and its loss is over all of that update's trained tokens."""

    def __init__(
        self, schedule: Schedule, splitter: Splitter, template: Template, **arguments: Any
    ) -> None:
        with _keeping_fp32(arguments["model"]):
            super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        # TRL's loss is already divided by the count that it is given, whatever the model.
        self.model_accepts_loss_kwargs = True
        # TRL divides a mixture's router loss by this, also in an evaluation before any step.
        self.current_gradient_accumulation_steps = 1
        self.schedule, self.splitter, self.template = schedule, splitter, template
        # Kept here because older trainers log the loss rounded to four places.
        self.last_loss = 0.0
        self.tokens_seen = 0

    def collate(self, rows: Sequence[dict[str, list[int]]]) -> Update:
        lengths = [len(row["input_ids"]) for row in rows]
        groups = self.splitter.split(lengths)
        return {
            "micro_batches": [self.data_collator([rows[i] for i in group]) for group in groups],
            "tokens": sum(lengths),
            "trained_tokens": sum(lengths) - sum(row["labels"].count(NO_LOSS) for row in rows),
        }

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """So a checkpoint is also an adapter that can be used, and holds no pickled arguments."""
        save_adapter(self.model, self.processing_class, self.template, Path(output_dir))

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL writes one at each checkpoint. An export gets one of ftmagic's."""

    def get_train_dataloader(self) -> DataLoader[Any]:
        return _EpochLoader(
            self.train_dataset,
            batch_sampler=_EpochSampler(self.schedule),
            collate_fn=self.collate,
            generator=torch.Generator(),  # or each epoch would draw from dropout's stream
        )

    def training_step(
        self, model: torch.nn.Module, inputs: Update, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        micro_batches = inputs["micro_batches"]
        self.current_gradient_accumulation_steps = len(micro_batches)
        step = super().training_step
        losses = [step(model, dict(batch), inputs["trained_tokens"]) for batch in micro_batches]
        loss = torch.stack(losses).sum()
        self.last_loss = loss.item()
        self.tokens_seen += inputs["tokens"]
        return loss

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The loss per trained token. The stock mean of batch means depends on the split."""
        self.model.eval()
        total, count = 0.0, 0
        for columns in self.eval_dataset.iter(self.schedule.batch_size):
            rows = [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
            update = self.collate(rows)
            count += update["trained_tokens"]
            for batch in update["micro_batches"]:
                inputs = {name: _moved(value, self.args.device) for name, value in batch.items()}
                total += self.compute_loss(self.model, inputs, num_items_in_batch=1).item()
        metrics = {"eval_loss": total / count}
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def build_trainer(
    model: Any, tokenizer: Any, config: Any, rows: Prepared, schedule: Schedule, splitter: Splitter
) -> UpdateTrainer:
    dataset = Dataset.from_file(str(rows.path))
    held_out = dataset.select(rows.held_out, keep_in_memory=True) if len(rows.held_out) else None
    return UpdateTrainer(
        schedule,
        splitter,
        rows.facts.template,
        model=model,
        args=config,
        processing_class=tokenizer,
        train_dataset=dataset.select(rows.train, keep_in_memory=True),
        eval_dataset=held_out,
    )


@contextmanager
def _keeping_fp32(model: torch.nn.Module) -> Iterator[None]:
    """Under 4 bits and bf16, TRL casts the adapters to bf16, where small updates round away."""
    adapters = {p: p.data for p in model.parameters() if p.requires_grad}
    yield
    for parameter, data in adapters.items():
        parameter.data = data.float()


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


class _EpochSampler(Sampler[list[int]]):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._epoch = schedule, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._schedule.updates_per_epoch

    def __iter__(self) -> Iterator[list[int]]:
        return self._schedule.epoch(self._epoch)


class _EpochLoader(DataLoader[Any]):
    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, _EpochSampler)
        self.batch_sampler.set_epoch(epoch)
