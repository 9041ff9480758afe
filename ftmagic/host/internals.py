"""The private names of libraries that ftmagic uses. Importing this imports none of them."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ftmagic.host.variables import restored_environment

if TYPE_CHECKING:
    from accelerate import Accelerator
    from mlflow import MlflowClient
    from transformers import PretrainedConfig, PreTrainedModel, Trainer


# sacrebleu


def chrf_counts(chrf: Any, answers: list[str], references: list[str]) -> Any:
    return chrf._extract_corpus_statistics(answers, [references])


def chrf_of(chrf: Any, sums: list[float]) -> float:
    return float(chrf._compute_score_from_stats(sums).score)


# numpy

ARRAY_MAKERS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
"""numpy's makers of arrays, as pickles of versions 1 and 2 name it."""

# torch


def is_within_a_step(scaler: Any) -> bool:
    """Whether a loss scaler has begun to unscale gradients, and has not been updated since."""
    return bool(scaler._per_optimizer_states)


def fake_tensors() -> Any:
    """A context in which tensors have shapes and no values."""
    return import_module("torch._subclasses.fake_tensor").FakeTensorMode(allow_non_fake_inputs=True)


def dispatch_mode_class() -> Any:
    return import_module("torch.utils._python_dispatch").TorchDispatchMode


def returns_an_alias(operator: Any) -> bool:
    return any(each.alias_info for each in operator._schema.returns)


def profile_operators(is_on: bool) -> None:
    sys.modules["torch"]._C._autograd._enable_record_function(is_on)


def cpu_has_avx512_bf16() -> bool:
    """Whether the CPU has bf16 instructions, for a torch without `get_capabilities`."""
    return bool(sys.modules["torch"].cpu._is_avx512_bf16_supported())


def has_forward_hooks(module: Any) -> bool:
    return bool(module._forward_hooks)


def remove_ddp_hooks(wrapper: Any) -> None:
    wrapper._remove_autograd_hooks()


# accelerate


def accelerate_distribution() -> str:
    state = sys.modules.get("accelerate.state")
    kind = state and state.PartialState._shared_state.get("distributed_type")
    return str(kind.value) if kind else "NO"


def decide_accelerate_anew() -> None:
    """Arguments and trainers that exist all see it."""
    state = sys.modules["accelerate.state"]
    on_cpu, full = (
        state.PartialState._shared_state["_cpu"],
        {**state.AcceleratorState._shared_state},
    )
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.PartialState(cpu=on_cpu)
    if full:
        kept = full["_mixed_precision"], on_cpu, full["dynamo_plugin"]
        state.AcceleratorState(*kept, _from_accelerator=True)


def shared_precision(accelerator: "Accelerator") -> str | None:
    """None once newer arguments have emptied the state."""
    return vars(accelerator.state).get("_mixed_precision")  # type: ignore[no-any-return]


def unprepare(model: "PreTrainedModel") -> None:
    vars(model).pop("_is_accelerate_prepared", None)
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")


# transformers, PEFT, bitsandbytes


def attention_of(config: "PretrainedConfig") -> str | None:
    return getattr(config, "_attn_implementation", None)


def supports_sdpa(model: "PreTrainedModel") -> bool:
    return getattr(model, "_supports_sdpa", False)


def own_loss_function(model: "PreTrainedModel") -> Any:
    return getattr(model, "_loss_function", None)


@contextmanager
def loading_one_by_one() -> Iterator[None]:
    """Else transformers reserves room for all weights in 16 bits, and threads race to fill it."""
    loader: Any = import_module("transformers.modeling_utils")
    warm_up, loader.caching_allocator_warmup = loader.caching_allocator_warmup, lambda *_: None
    try:
        with restored_environment():
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            yield
    finally:
        loader.caching_allocator_warmup = warm_up


@contextmanager
def lora_targets_as_written() -> Iterator[None]:
    """Else PEFT takes a mixture's `gate_proj` that has an adapter already for its experts'."""
    module: Any = sys.modules.get("peft.utils.transformers_weight_conversion", SimpleNamespace())
    convert = getattr(module, "convert_peft_config_for_transformers", None)
    module.convert_peft_config_for_transformers = lambda *_, **__: None
    try:
        yield
    finally:
        module.convert_peft_config_for_transformers = convert


def kept_in_fp32(model: "PreTrainedModel") -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def ignored_on_loading(model: "PreTrainedModel") -> list[str]:
    """Patterns of published tensors for which transformers has no place."""
    parts = (getattr(each, "_keys_to_ignore_on_load_unexpected", None) for each in model.modules())
    return [pattern for part in parts for pattern in part or ()]


def forget_quantization(config: "PretrainedConfig") -> None:
    for name in ("quantization_config", "_pre_quantization_dtype"):
        vars(config).pop(name, None)
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        forget_quantization(part)


def checkpoint_function(module: object) -> Any:
    return getattr(module, "_gradient_checkpointing_func", None)


def set_checkpoint_function(module: Any, function: Callable[..., object]) -> None:
    module._gradient_checkpointing_func = function


def takes_fsdp_as_a_switch(arguments_class: type) -> bool:
    return hasattr(arguments_class, "_apply_legacy_fsdp_to_config")


def choose_devices_anew(arguments: Any, most_gpus: int) -> None:
    for name in ("_setup_devices", "__cached__setup_devices"):
        vars(arguments).pop(name, None)
    arguments.local_rank = -1
    arguments.device  # noqa: B018  # reading it makes the decision
    arguments._n_gpu = min(arguments._n_gpu, most_gpus)


def on_its_device(trainer: "Trainer", inputs: object) -> Any:
    return trainer._prepare_inputs(inputs)


def has_the_users_scheduler(trainer: "Trainer") -> bool:
    return trainer.lr_scheduler is not None and not trainer._created_lr_scheduler


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """The public switch also sets the Hub's."""
    switches: Any = import_module("transformers.utils.logging")
    was_on, switches._tqdm_active = switches._tqdm_active, False
    try:
        yield
    finally:
        switches._tqdm_active = was_on


def quieten_8bit_layers() -> None:
    """bitsandbytes' 8-bit layers warn of a cast at every product."""
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


def has_begun_logging(callback: Any) -> bool:
    return type(callback).__name__ == "MLflowCallback" and callback._initialized


def disown_mlflow_run(callback: Any) -> bool:
    """Whether it had opened the active run. Once collected, it would end whatever run is open."""
    had_opened, callback._auto_end_run = callback._auto_end_run, False
    return bool(had_opened)


# huggingface_hub


def forget_colab_secret() -> None:
    """huggingface_hub asks Colab for `HF_TOKEN` once in a kernel's life, and so misses one that is
    added."""
    if auth := sys.modules.get("huggingface_hub.utils._auth"):
        auth._IS_GOOGLE_COLAB_CHECKED = False  # type: ignore[attr-defined]


# TRL


def _trl_head() -> Any:
    return import_module("trl.kernels.chunked_logprob")


def trl_uses_triton(device: str) -> bool:
    return bool(_trl_head()._use_triton(sys.modules["torch"].device(device)))


def let_trl_use_triton(is_on: bool) -> None:
    _trl_head()._TRITON_AVAILABLE = is_on


def trl_log_probs(hidden: object, weight: Any, targets: object) -> Any:
    head = _trl_head().ChunkedLogProbFunction
    return head.apply(hidden, weight, None, targets, 1, len(weight))[0]


def running_metrics(trainer: "Trainer") -> Any:
    return trainer._metrics["train" if trainer.model.training else "eval"]


def logged_completions(trainer: "Trainer") -> Any:
    return trainer._logs


def sample_and_score(trainer: "Trainer", rows: object) -> Any:
    return trainer._generate_and_score_completions(rows)


@contextmanager
def before_rewards(trainer: "Trainer", call: Callable[..., None]) -> Iterator[None]:
    """`call` gets the rows, the prompts, the completions and their tokens."""
    calculate = trainer._calculate_rewards

    def calling(*arguments: object) -> Any:
        call(*arguments)
        return calculate(*arguments)

    trainer._calculate_rewards = calling
    try:
        yield
    finally:
        del trainer._calculate_rewards


def complete_once(trainer: "Trainer", prompt_ids: list[int]) -> Any:
    return trainer._generate_single_turn([prompt_ids], None, 1)[0]


def take_batches_as_scored(trainer: "Trainer") -> None:
    trainer._prepare_inputs = lambda batch: batch


class PreparedRows:
    """A mixin before one of TRL's preference trainers, which then leaves the rows as they are."""

    def _prepare_dataset(self, dataset: object, *others: object) -> Any:
        return dataset

    def _precompute_ref_logps(self, dataset: object, *others: object) -> Any:
        return dataset


class OwnSampling:
    """A mixin before `GRPOTrainer`, which then samples only when asked, and from `prompt_ids`."""

    prompt_ids: list[list[int]]

    def complete(self, prompt_ids: list[list[int]], generate: Callable[[object], object]) -> Any:
        raise NotImplementedError

    def completion_log_probs(self, model: object, compute: Callable[..., Any], *inputs: Any) -> Any:
        raise NotImplementedError

    def _get_per_token_logps_and_entropies(
        self, model: object, ids: object, mask: object, kept: int, *_: object, **options: object
    ) -> Any:
        options.pop("batch_size", None)
        compute = super()._get_per_token_logps_and_entropies  # type: ignore[misc]
        return self.completion_log_probs(model, partial(compute, **options), ids, mask, kept)

    def _prepare_inputs(self, inputs: object) -> Any:
        return sys.modules["transformers"].Trainer._prepare_inputs(self, inputs)

    def _tokenize_prompts(self, prompts: object) -> tuple[list[list[int]], None]:
        return self.prompt_ids, None

    def _generate_single_turn(self, prompt_ids: Any, *others: object, **options: object) -> Any:
        generate = super()._generate_single_turn  # type: ignore[misc]
        return self.complete(prompt_ids, lambda some: generate(some, *others, **options))


# MLflow


def is_autologging_suspended() -> bool:
    return bool(sys.modules["mlflow.utils.autologging_utils"]._AUTOLOGGING_GLOBALLY_DISABLED)


def store_of(client: "MlflowClient") -> Any:
    return client._tracking_client.store


def current_experiment() -> Any:
    """The one that `start_run` would take: set in code, by a variable, or the notebook's own."""
    return import_module("mlflow.tracking.fluent")._get_experiment_id()
