"""TRL's supervised trainer, fed whole updates that it splits inside the step."""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch.utils.data import DataLoader, Sampler
from transformers import PrinterCallback
from trl import SFTTrainer

from ftmagic.data.prepare import Prepared
from ftmagic.fastpath import head
from ftmagic.fastpath.packing import pack
from ftmagic.fastpath.switch import use_techniques
from ftmagic.planning.updates import Row, Schedule, Splitter, shape_of
from ftmagic.records.costs import Technique
from ftmagic.records.facts import Plan, Template
from ftmagic.training.failures import is_out_of_memory
from ftmagic.training.loading import checkpoint_layers
from ftmagic.training.saving import save_adapter

Update = dict[str, Any]


class UpdateTrainer(SFTTrainer):
    """One batch is one update, and its loss is over all of that update's trained tokens."""

    def __init__(
        self, schedule: Schedule, template: Template, plan: Plan, **arguments: Any
    ) -> None:
        with _keeping_fp32(arguments["model"]):
            super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        # TRL's loss is already divided by the count that it is given, whatever the model.
        self.model_accepts_loss_kwargs = True
        # TRL divides a mixture's router loss by this, also in an evaluation before any step.
        self.current_gradient_accumulation_steps = 1
        self.schedule, self.template = schedule, template
        # Kept here because older trainers log the loss rounded to four places.
        self.last_loss = 0.0
        self.tokens_seen = 0
        self.recover: Callable[[], bool] = lambda: False
        """Called when memory has run out. It says whether a leaner plan is now followed."""
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        self.use(plan.techniques)
        checkpoint_layers(self.model.get_base_model(), plan.checkpointed, offload=plan.offload)
        packs = "packing" in plan.techniques
        self.splitter = Splitter(plan.micro_batch_tokens, plan.micro_batch_rows, packs)

    def use(self, techniques: Collection[Technique]) -> None:
        self.techniques = techniques
        use_techniques(self.model, techniques)

    def collate(self, rows: Sequence[Row]) -> Update:
        shape = shape_of(rows)
        return {
            "rows": rows,
            "prefix": shape.prefix,
            "lengths": shape.lengths,
            "trained_tokens": sum(shape.trained),
        }

    def summed_loss(self, rows: Sequence[Row], prefix: int) -> torch.Tensor:
        inputs = self._prepare_inputs(self._micro_batch(rows, prefix))
        with self.accelerator.autocast():
            return self.compute_loss(self.model, inputs, num_items_in_batch=1)

    def compute_loss(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        if "labelled_head" not in self.techniques:
            loss: torch.Tensor = super().compute_loss(
                model, inputs, num_items_in_batch=num_items_in_batch
            )
            return loss
        with self.accelerator.autocast():
            return head.summed_loss(self.model.get_base_model(), inputs) / max(
                int(num_items_in_batch), 1
            )

    def release_memory(self) -> None:
        self.model.zero_grad()
        gc.collect()
        clear_device_cache()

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
        stock_step = super().training_step

        def whole_update() -> torch.Tensor:
            parts, prefix = self._split(inputs)
            self.current_gradient_accumulation_steps = len(parts)
            batches = (self._micro_batch(rows, prefix) for rows in parts)
            return torch.stack(
                [stock_step(model, b, inputs["trained_tokens"]) for b in batches]
            ).sum()

        loss = self._within_memory(whole_update)
        self.last_loss = loss.item()
        self.tokens_seen += sum(inputs["lengths"])
        return loss

    @torch.no_grad()
    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """The loss per trained token. The stock mean of batch means depends on the split."""

        def summed(update: Update) -> torch.Tensor:
            parts, prefix = self._split(update)
            return torch.stack([self.summed_loss(rows, prefix) for rows in parts]).sum()

        self.model.eval()
        total, count = 0.0, 0
        for columns in self.eval_dataset.iter(self.schedule.batch_size):
            rows = zip(*columns.values(), strict=True)
            update = self.collate([dict(zip(columns, row, strict=True)) for row in rows])
            count += update["trained_tokens"]
            total += self._within_memory(partial(summed, update)).item()
        metrics = {"eval_loss": total / count}
        self.log(metrics)
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _split(self, update: Update) -> tuple[list[list[Row]], int]:
        prefix = update["prefix"] * ("shared_prefix" in self.techniques)
        groups = self.splitter.split(update["lengths"], prefix)
        return [[update["rows"][position] for position in group] for group in groups], prefix

    def _micro_batch(self, rows: Sequence[Row], prefix: int) -> dict[str, Any]:
        return (
            pack((rows, prefix)) if "packing" in self.techniques else dict(self.data_collator(rows))
        )

    def _within_memory(self, compute: Callable[[], torch.Tensor]) -> torch.Tensor:
        """The weights have not changed yet, so an update that runs out can simply start again."""
        while True:
            try:
                return compute()
            except Exception as error:
                if not is_out_of_memory(error) or not self.recover():
                    raise
            self.release_memory()  # only here has the traceback let go of the failed pass


def build_trainer(
    model: Any, tokenizer: Any, config: Any, rows: Prepared, schedule: Schedule, plan: Plan
) -> UpdateTrainer:
    dataset = Dataset.from_file(str(rows.path))
    held_out = dataset.select(rows.held_out, keep_in_memory=True) if len(rows.held_out) else None
    return UpdateTrainer(
        schedule,
        rows.facts.template,
        plan,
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
