"""Where library versions differ."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
import transformers
from transformers import TrainingArguments, modeling_utils
from transformers.integrations import hub_kernels
from transformers.utils import logging as transformers_logging

from ftmagic.host import internals, operators

# oneDNN compiles a kernel for each shape, which a smaller weight does not repay.
_LEAST_FOR_ONEDNN = 2**16


@contextmanager
def silenced(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def without_initializing() -> AbstractContextManager[object]:
    """Under transformers 4, some families put real tensors into weights that have no storage."""
    return getattr(modeling_utils, "no_init_weights", ExitStack)()


@cache
def import_bitsandbytes() -> Any:
    # On AVX512-BF16 CPUs the import asks the Hub for an inference kernel, and warns when it is
    # refused. `keep_4bit_layout` means that the kernel would never be called.
    with without_hub_kernels(), silenced("bitsandbytes.backends.cpu.ops"):
        import bitsandbytes
    internals.quieten_8bit_layers()
    return bitsandbytes


class HubKernelRefused(FileNotFoundError):
    """transformers does without a kernel that is not found, where it can."""


@contextmanager
def without_hub_kernels(is_trusted: bool = False) -> Iterator[None]:
    """A model may fetch a kernel itself, as RWKV does, or name one as its attention.

    A kernel is downloaded code, so that takes `trust_remote_code`.
    """

    def refuse(repository: str, *arguments: object, **options: object) -> None:
        raise HubKernelRefused(f"The kernel `{repository}` needs `trust_remote_code`.")

    with ExitStack() as stack:
        if not is_trusted and find_spec("kernels"):
            stack.enter_context(mock.patch("kernels.get_kernel", refuse))
            stack.enter_context(mock.patch.object(hub_kernels, "get_kernel", refuse, create=True))
        yield


def from_pretrained(auto_class: Any, folder: Path, is_trusted: bool, **options: object) -> Any:
    """How ftmagic loads any model. On a GPU, transformers 5 would swap layers for the Hub's."""
    with without_hub_kernels(is_trusted):
        loaded = auto_class.from_pretrained(
            folder, trust_remote_code=is_trusted, use_kernels=False, **options
        )
    if chooses_experts_by_device(model := loaded[0] if isinstance(loaded, tuple) else loaded):
        chosen = model.get_experts_implementation()
        model.set_experts_implementation(
            {part: "grouped_mm" if each == "auto" else each for part, each in chosen.items()}
        )
    return loaded


def chooses_experts_by_device(model: transformers.PreTrainedModel) -> bool:
    """Whether a mixture is on transformers' `auto`, which on a CPU is always `grouped_mm`.

    On CUDA it reads the card's memory clock, which older releases of torch do not tell. And it may
    copy an expert for each token, for which no memory is planned.
    """
    return "auto" in getattr(model, "get_experts_implementation", dict)().values()


def keep_4bit_layout(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking weights at the first forward pass in eval mode.

    It does so on AVX512-BF16 CPUs, for a kernel without a backward pass. After one evaluation,
    gradients would no longer flow through the frozen layers, and nothing would say so.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


@cache
def cpu_misreads_4bit(width: int) -> bool:
    """Whether this width is misread.

    With AVX-512, bitsandbytes 0.50 takes each row of a weight to begin a block of 64.
    """
    if width % 64 == 0:
        return False
    functional = import_bitsandbytes().functional
    weight = torch.randn(64, width, generator=torch.Generator().manual_seed(0))
    weight *= torch.arange(1, 65)[:, None] % 8 + 1  # so that another block's scale is far off
    unpacked = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
    return bool((unpacked.view_as(weight) - weight).norm() > 0.15 * weight.norm())  # NF4's is 0.1


def cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        flags = torch.cpu.get_capabilities()
        has_instructions = any(flags.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    else:
        has_instructions = internals.cpu_has_avx512_bf16()
    # Without oneDNN, as on a Mac, torch does not use the instructions.
    return has_instructions and torch.backends.mkldnn.is_available()


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Outside autograd. In fp32 torch takes MKL, which has half of oneDNN's speed on AMD's CPUs."""
    is_plain = type(x) is torch.Tensor and x.is_cpu and x.dtype == weight.dtype == torch.float32
    is_worthwhile = is_plain and weight.numel() >= _LEAST_FOR_ONEDNN and len(x) and _has_onednn()
    if is_worthwhile or weight.is_mkldnn:
        return operators.onednn_linear(x, weight, bias)  # type: ignore[no-any-return]
    return torch.nn.functional.linear(x, weight, bias)


def laid_out_for_products(weight: torch.Tensor) -> torch.Tensor:
    """The weight laid out for `linear`. oneDNN would else reorder it at each call, which for few
    rows is half of it."""
    is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and cpu_has_bf16())
    if weight.is_cpu and weight.numel() >= _LEAST_FOR_ONEDNN and _has_onednn() and is_native:
        return operators.onednn_weight(weight)  # type: ignore[no-any-return]
    return weight


@cache
def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available()


def will_repack(model: torch.nn.Module) -> bool:
    modules = (m for m in model.modules() if getattr(m, "support_avx512bf16_for_cpu", False))
    return any(p.device.type == "cpu" for module in modules for p in module.parameters())


def checkpointing_field() -> str:
    """The config's switch, under the name that this transformers reads."""
    renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
    return "activation_checkpointing" if renamed else "gradient_checkpointing"


def checkpointing_options(args: TrainingArguments) -> dict[str, Any]:
    return dict(getattr(args, f"{checkpointing_field()}_kwargs") or {})


def with_warmup_as_read(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 4 has a field of its own for a share of the run."""
    is_a_share = 0 < fields.get("warmup_steps", 0) < 1
    if not is_a_share or not str(transformers.__version__).startswith("4."):
        return fields
    return {name.replace("warmup_steps", "warmup_ratio"): each for name, each in fields.items()}


def forget_mixed_precision() -> None:
    """Version 4 leaves it in a variable, from which the next arguments without one take theirs."""
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def fsdp_switch() -> bool | str:
    """Newer arguments take True and warn of words, and older ones take only words."""
    takes_true = internals.takes_fsdp_as_a_switch(transformers.TrainingArguments)
    return True if takes_true else "full_shard auto_wrap"


def bare_optimizer(optimizer: object) -> Any:
    """The optimizer without accelerate's wrappers, of which each `train()` may add one."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def is_reentrant(options: Mapping[str, object] | None) -> bool:
    """Whether checkpointing is reentrant.

    Without options transformers chooses, and without that key among them torch does.
    """
    if options:
        return options.get("use_reentrant") is not False
    return str(transformers.__version__).startswith("4.")


def smooths_labels_by_update() -> bool:
    """Before 5.15, label smoothing divides by a micro-batch's tokens, and not the step's."""
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 15)


@contextmanager
def loading_progress(report: Callable[[int, int], None]) -> Iterator[None]:
    """Take the place of the bar that transformers draws. Version 4 has no hook, and no bar."""
    if not hasattr(transformers_logging, "set_tqdm_hook"):
        yield
        return

    def reporting(items: Any) -> Iterable[Any]:
        for done, item in enumerate(items):
            report(done, len(items))
            yield item

    def hook(
        make_bar: Callable[..., object], args: tuple[object, ...], options: dict[str, object]
    ) -> Any:
        if args and options.get("desc") == "Loading weights":
            return reporting(args[0])
        return make_bar(*args, **options)

    previous = transformers_logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


def reading_any_numpy() -> AbstractContextManager[None]:
    """A checkpoint names numpy's array maker as its own numpy does, and Trainer allows one name."""
    make_array: Any = numpy.empty(0).__reduce__()[0]
    return torch.serialization.safe_globals([(make_array, n) for n in internals.ARRAY_MAKERS])
