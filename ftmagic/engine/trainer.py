"""What every method's trainer has in common: it is fed whole steps, and splits them itself."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, Trainer

from ftmagic.engine.batches import (
    Outputs,
    epoch_loader,
    images_of,
    labelled_pass,
    padded,
    steps_in,
    stock_pass,
)
from ftmagic.engine.distributed import SINGLE_PROCESS, ProcessGroup
from ftmagic.engine.fastpath.packing import Inputs, PrefixGroup, pack
from ftmagic.engine.image_features import ImageFeatures
from ftmagic.engine.schedule import MicroBatcher, Schedule, shape_of, share_of
from ftmagic.engine.switches import checkpoint_layers, use_techniques
from ftmagic.host import internals
from ftmagic.host.diagnosis.explain import is_out_of_memory
from ftmagic.models.adapters import second_adapter_alike
from ftmagic.models.architecture import architecture_of
from ftmagic.models.embeddings import hasten_token_rows
from ftmagic.models.saving import greedy_config, save_adapter
from ftmagic.records.costs import StepShape, Technique
from ftmagic.records.data import Data, TokenRow
from ftmagic.records.events import loss_of_source
from ftmagic.records.facts import Completion, Plan, Sampled
from ftmagic.serving.chat import Encoded
from ftmagic.serving.images import RowImage

StepBatch = dict[str, Any]
"""A step's `rows`. The trial's also has `prefix`, and is computed whole by each rank."""

T = TypeVar("T")


@dataclass(frozen=True)
class Setup:
    plan: Plan
    schedule: Schedule
    data: Data
    system: str | None
    group: ProcessGroup
    scratch: Path
    load_again: Callable[[], PreTrainedModel]
    """The model as the run starts, for a reference of its own."""
    image_features: ImageFeatures | None
    image_of: Callable[[str], RowImage]
    eval_sources: Sequence[int] = ()
    """For each evaluation row its source's number, where each source gets a loss of its own."""
    test_dataset: Dataset | None = None
    """Evaluation rows that choose nothing, where the method's own score closes the run."""


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    rows: Sequence[Any]
    shape: Callable[[], StepShape]
    """The share's shape as the techniques then in use compute it."""
    count: int
    """What the whole step's loss is a mean over."""
    tokens: int
    """The tokens in this part."""


class BaseTrainer(Trainer):
    """A method subclasses this and TRL's trainer, and says how rows become a loss.

    `compute_loss` gives a micro-batch's sum over `num_items_in_batch`, and may add to `sums`.
    """

    temperature = 1.0
    """The number by which a method that samples divides the logits."""

    def micro_batch(self, rows: Sequence[Any], prefix: int) -> Inputs:
        raise NotImplementedError

    def count_of(self, shape: StepShape) -> int:
        return len(shape.lengths)

    def before_trial(self, progress: Callable[[int, int], None]) -> Sampled | None:
        """A method that samples tries its rewards here."""
        return None

    def before_training(self, progress: Callable[[int, int], None]) -> None:
        """A hook that runs with the weights as the run began, also when it resumes."""

    def trial_batch(self, rows: Sequence[TokenRow], positions: list[int], prefix: int) -> StepBatch:
        """The micro-batch at these positions of the step, as it is computed."""
        return {"rows": [rows[position] for position in positions], "prefix": prefix}

    def __init__(self, setup: Setup, **arguments: Any) -> None:
        with _keeping_fp32(arguments["model"]), second_adapter_alike(arguments["model"]):
            super().__init__(**arguments)
        self.remove_callback(PrinterCallback)
        # The loss is already divided by its count. Older trainers are told so by the second name.
        self.loss_is_scaled_for_ga = self.model_accepts_loss_kwargs = True
        # TRL divides a mixture's router loss by this, also in an evaluation before any step.
        self.current_gradient_accumulation_steps = 1
        self.architecture = architecture_of(self.model)
        self.architecture.add_what_trl_reads()
        self._own_attention = internals.attention_of(self.architecture.text_config)
        self.setup, self.is_sharded = setup, setup.plan.strategy != "ddp"
        if setup.plan.reference == "base" and "ref" in getattr(self.model, "peft_config", ()):
            self.model.delete_adapter("ref")  # TRL's copy of an adapter that is still zero
        self.sums: dict[str, float] = defaultdict(float)
        self.last_metrics: dict[str, float] = {}
        self.last_samples: list[Completion] = []
        self.last_rewards: list[float] = []
        self.greedy_answers: dict[Encoded, tuple[list[int], float]] = {}
        """For each prompt, the answers that the last evaluation has shown to be certain."""
        self.more_scores: Callable[[], dict[str, float]] = dict
        self.tokens_seen = 0
        self.replan: Callable[[], Plan | None] = lambda: None
        """Called when memory has run out, for a leaner plan."""
        self.with_fallback: Callable[[Callable[[], Any]], Any] = lambda compute: compute()
        """Runs a pass, and where a speed-up fails, runs it again without that one."""
        # The techniques wait for `follow`, where a failure to set one up is caught.
        self.techniques: Collection[Technique] = ()
        self._arrange(setup.plan)

    def follow(self, plan: Plan) -> None:
        self._arrange(plan)
        self.use(plan.techniques)

    def _arrange(self, plan: Plan) -> None:
        self.plan = plan
        checkpoint_layers(self.architecture.base, plan.checkpointed, offload=plan.offload)
        packs = "packing" in plan.techniques
        self.batcher = MicroBatcher(
            plan.micro_batch_tokens, plan.micro_batch_rows, packs, plan.micro_batch_padding
        )

    def use(self, techniques: Collection[Technique]) -> None:
        self.techniques = techniques
        use_techniques(self.architecture.base, techniques, self._own_attention)

    @contextmanager
    def decoding(self, techniques: Collection[Technique] = ()) -> Iterator[None]:
        """The model in eval mode, with the model's own attention, and none of its own sampling
        settings."""
        base, before, was_training = self.architecture.base, self.techniques, self.model.training
        own = base.generation_config
        base.generation_config = greedy_config(self.processing_class, self.setup.data.template)
        self.use([each for each in techniques if each != "packing"])
        self.model.eval()
        try:
            yield
        finally:
            base.generation_config = own
            self.use(before)
            self.model.train(was_training)

    def create_optimizer(self, *args: object, **kwargs: object) -> torch.optim.Optimizer:
        is_new = self.optimizer is None
        optimizer: torch.optim.Optimizer = super().create_optimizer(*args, **kwargs)
        if is_new:
            hasten_token_rows(optimizer, self.model)
        return optimizer

    def start_at_loss_scale(self, scale: float) -> None:
        """Ranks sum scaled gradients, so all take one scale. A checkpoint's own replaces it."""
        scaler, least = self.accelerator.scaler, min(self.setup.group.all_gather(scale))
        scaler.load_state_dict(scaler.state_dict() | {"scale": least})

    def share(self, update: StepBatch, group: ProcessGroup) -> Share:
        rows, whole = update["rows"], shape_of(update["rows"])
        own = [rows[position] for position in share_of(whole.lengths, group.rank, group.size)]
        shape = whole if group.size == 1 else shape_of(own)
        shape = shape.model_copy(update={"prefix": update.get("prefix", shape.prefix)})
        return Share(
            own,
            lambda: shape.as_computed(self.techniques),
            self.count_of(whole),
            sum(shape.lengths),
        )

    def collate(self, *prefix_groups: PrefixGroup) -> Inputs:
        rows = [row for each, _ in prefix_groups for row in each]
        if "packing" in self.techniques:
            inputs = pack(*prefix_groups, is_varlen="varlen_attention" in self.techniques)
        else:
            inputs = padded(rows, self.processing_class.pad_token_id, self.args.pad_to_multiple_of)
        return inputs | images_of(rows)

    @contextmanager
    def with_images(self, inputs: Inputs) -> Iterator[Inputs]:
        """The inputs with their images in the place of their names."""
        inputs, image_features = dict(inputs), self.setup.image_features
        if not (names := inputs.pop("pictures", None)) or not image_features:
            yield inputs
            return
        images = [n if isinstance(n, RowImage) else self.setup.image_of(n) for n in names]
        once = "image_features" in self.techniques
        with image_features.shown(self.model, inputs["input_ids"], images, once) as shown:
            yield inputs | shown

    def log_probs(self, inputs: Inputs) -> torch.Tensor:
        """The log-probability of each labelled token of rows from `collate`, by the fastest path
        that is exact."""
        return self.forward_pass(inputs).log_probs

    def forward_pass(self, inputs: Inputs) -> Outputs:
        """The log-probabilities, with a mixture's balancing loss, where TRL would add it."""
        inputs = internals.on_its_device(self, inputs)
        inputs |= {"output_router_logits": True} if self.aux_loss_enabled else {}
        with self.accelerator.autocast(), self.with_images(inputs) as inputs:
            if "labelled_head" in self.techniques:
                return labelled_pass(self.architecture, inputs, self.temperature)
            return stock_pass(self.called, inputs)

    @property
    def called(self) -> PreTrainedModel:
        """The model, in DeepSpeed's engine if it has one."""
        return self.model_wrapped if self.is_sharded else self.model

    def training_step(
        self, model: torch.nn.Module, inputs: StepBatch, num_items_in_batch: object = None
    ) -> torch.Tensor:
        group = SINGLE_PROCESS if "prefix" in inputs else self.setup.group
        if group.size > 1 or self.plan.sampled_at_once:
            # A checkpoint has one rank's stream alone.
            torch.manual_seed(hash((self.args.seed, self.state.global_step, group.rank)) % 2**32)
        if scaler := self.accelerator.scaler:  # it starts at its first use, and a rank may be idle
            scaler.scale(torch.zeros((), device=self.args.device))
        if not model.training:  # a walk over all modules takes a twentieth of a step on a fast GPU
            model.train()
        share = self.share(inputs, group)
        step = partial(Trainer.training_step, self, model)
        self.last_metrics, tokens = self._totals([self._sums_over(share, group, step)], group)
        self.tokens_seen += tokens
        if group.size > 1 and not self.is_sharded:
            group.sum_gradients([each for each in model.parameters() if each.requires_grad])
        return torch.tensor(self.last_metrics["loss"], device=self.args.device)

    def evaluate(self, *args: object, **kwargs: object) -> dict[str, float]:
        self.greedy_answers = {}
        if self.setup.eval_sources:
            means = self._score_by_source()
        else:
            means = self.score(steps_in(self.eval_dataset, self.plan.batch_size))
        metrics = {f"eval_{name}": value for name, value in (means | self.more_scores()).items()}
        self.log(dict(metrics))
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    @property
    def evaluated_datasets(self) -> list[Dataset]:
        return list(filter(None, [self.eval_dataset, self.setup.test_dataset]))

    def _score_by_source(self) -> dict[str, float]:
        group, sources = self.setup.group, self.setup.eval_sources
        every, losses = [], {}
        for source in sorted(set(sources)):
            own = [row for row, each in enumerate(sources) if each == source]
            rows = self.eval_dataset.select(own, keep_in_memory=True)
            every += (parts := self._scored(steps_in(rows, self.plan.batch_size), group))
            losses[loss_of_source(source)] = self._totals(parts, group)[0]["loss"]
        return self._totals(every, group)[0] | losses

    def score(
        self, updates: Iterable[StepBatch], group: ProcessGroup | None = None
    ) -> dict[str, float]:
        """Means over all of them. The stock mean of batch means depends on the split."""
        group = group or self.setup.group
        return self._totals(self._scored(updates, group), group)[0]

    @torch.no_grad()
    def _scored(
        self, updates: Iterable[StepBatch], group: ProcessGroup
    ) -> list[tuple[dict[str, float], int, int]]:
        def step(inputs: object, count: float) -> torch.Tensor:
            with self.accelerator.autocast():
                prepared = internals.on_its_device(self, inputs)
                loss: torch.Tensor = self.compute_loss(
                    self.model_wrapped, prepared, num_items_in_batch=count
                )
                return loss

        self.model.eval()
        return [self._sums_over(self.share(each, group), group, step) for each in updates]

    def _sums_over(
        self, share: Share, group: ProcessGroup, step: Callable[[object, float], torch.Tensor]
    ) -> tuple[dict[str, float], int, int]:
        def attempt() -> tuple[dict[str, float], int, int]:
            self.sums = sums = defaultdict[str, float](float)
            parts = self.as_many_as_any_rank(self.batcher.split(shape := share.shape()), group)
            self.current_gradient_accumulation_steps, losses = len(parts), []
            for index, part in enumerate(parts, 1):
                rows = [share.rows[position] for position in part] or [self.train_dataset[0]]
                count, self.sums = (share.count, sums) if part else (math.inf, defaultdict(float))
                # DeepSpeed steps within the backward pass that this marks.
                self.accelerator.sync_gradients = index == len(parts) or not self.is_sharded
                losses.append(step(self.micro_batch(rows, shape.prefix), count))
            # Sharding averages gradients, for which the loss has been multiplied.
            loss = float(sum(losses)) * share.count / (group.size if self.is_sharded else 1)
            return sums | {"loss": loss}, share.count, share.tokens

        return self.retrying(attempt)

    def as_many_as_any_rank(self, parts: list[list[T]], group: ProcessGroup) -> list[list[T]]:
        """Filled up with empty ones, since each pass of a sharded model gathers from all ranks."""
        most = max(group.all_gather(len(parts))) if self.is_sharded else 0
        return parts + [[]] * (most - len(parts))

    def _totals(
        self, parts: list[tuple[dict[str, float], int, int]], group: ProcessGroup
    ) -> tuple[dict[str, float], int]:
        """The means and the tokens, over all ranks."""
        every = [part for each in group.all_gather(parts) for part in each]
        count = max(sum(count for _, count, _ in parts), 1)
        names = dict.fromkeys(name for sums, _, _ in every for name in sums)
        means = {name: sum(sums.get(name, 0) for sums, _, _ in every) / count for name in names}
        return means, sum(tokens for _, _, tokens in every)

    def retrying(self, compute: Callable[[], T]) -> T:
        """The weights have not changed yet, so a pass that fails or runs out can start again."""
        while True:
            try:
                result: T = self.with_fallback(compute)
                return result
            except Exception as error:
                if self.is_sharded or not is_out_of_memory(error) or not (plan := self.replan()):
                    raise
            self.follow(plan)
            self.release_memory()  # only here has the traceback let go of the failed pass

    def release_memory(self) -> None:
        self.model.zero_grad()
        gc.collect()
        clear_device_cache()

    def without_adapters(self) -> torch.nn.Module:
        """The base as it was loaded."""
        self.follow(
            self.plan.model_copy(update={"techniques": [], "checkpointed": [], "offload": False})
        )
        base: torch.nn.Module = self.model.unload()
        vars(base).pop("peft_config", None)
        vars(base).pop("forward", None)  # TRL's, which gives log-probabilities
        return base

    def dismantle(self) -> None:
        """Whoever still holds this trainer then holds no weights."""
        self.accelerator.free_memory()
        self.__dict__.clear()

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """Save so that a checkpoint is also an adapter that can be used, and holds no pickled
        arguments."""
        gathered = self.accelerator.get_state_dict(self.model_wrapped) if self.is_sharded else None
        if self.setup.group.rank == 0:
            parts = self.processing_class, self.setup.data.template, Path(output_dir)
            save_adapter(self.model, *parts, gathered)

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """TRL writes one at each checkpoint. An export gets one of ftmagic's."""

    def get_train_dataloader(self) -> DataLoader[TokenRow]:
        return epoch_loader(self.train_dataset, self.setup.schedule)


@contextmanager
def _keeping_fp32(model: torch.nn.Module) -> Iterator[None]:
    """Under 4 bits and bf16, TRL casts the adapters to bf16, where small updates round away."""
    has_adapters = hasattr(model, "peft_config")
    adapters = {p: p.data for p in model.parameters() if has_adapters and p.requires_grad}
    yield
    for parameter, data in adapters.items():
        parameter.data = data.to(parameter.device, torch.float32)
