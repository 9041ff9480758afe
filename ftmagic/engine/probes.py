"""Watching a model while it runs: hooks that change nothing, and the peak of memory."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import TracebackType
from typing import Any, Self

import torch
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel, Trainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.restoring import rng_state_kept
from ftmagic.host import internals
from ftmagic.host.tensor_memory import storages_under
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import dtype_name, memory_in_use


class PeakMemory:
    """CUDA's allocator counts its own peak. Elsewhere a thread samples it."""

    _SAMPLE_SECONDS = 0.005

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._sample, daemon=True)
        self.bytes = 0
        self.method = {"cuda": "tensors", "mps": "Metal's allocations"}.get(
            device.type, "the whole process"
        )

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._sampler.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._device.type == "cuda":
            self.bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            self._finished.set()
            self._sampler.join()

    def _sample(self) -> None:
        while True:
            self.bytes = max(self.bytes, memory_in_use(self._device))
            if self._finished.wait(self._SAMPLE_SECONDS):
                return


class ProfiledPeak:
    """Tensors on a CPU, whose allocator tells only the profiler. It starts from the model's own."""

    method = "tensors"

    def __init__(self, model: torch.nn.Module) -> None:
        self.bytes = sum(storages_under([model]).values())
        self._profile: Any = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)

    def __enter__(self) -> Self:
        self._profile.__enter__()
        # Allocations alone: a record of each operator would slow the step that is being timed.
        internals.profile_operators(False)
        return self

    def __exit__(self, *error: object) -> None:
        internals.profile_operators(True)
        self._profile.__exit__(*error)
        events = sorted(_allocations(self._profile.kineto_results.experimental_event_tree()))
        # By address, since it also reports the freeing of what an earlier profile saw allocated.
        sizes: dict[int, int] = {}
        held = self.bytes
        for _, address, size in events:
            held += max(size, 0) - sizes.pop(address, 0)
            sizes |= {address: size} if size > 0 else {}
            self.bytes = max(self.bytes, held)


def _allocations(events: Any) -> Iterator[tuple[int, int, int]]:
    for event in events:
        if size := getattr(event.extra_fields, "alloc_size", 0):
            yield event.start_time_ns, event.extra_fields.ptr, size
        yield from _allocations(event.children)


@dataclass
class Observations:
    layers: int
    recomputed: set[int] = field(default_factory=set)
    reentrant: bool = False
    compute_dtypes: set[str] = field(default_factory=set)
    autocast: str | None = None
    input_shape: tuple[int, ...] = (0, 0)
    has_graph: bool = False
    """Whether the present pass through the model will be followed by a backward one."""


@contextmanager
def watching(model: PreTrainedModel) -> Iterator[Observations]:
    parts = architecture_of(model)
    layers = parts.layers
    seen = Observations(len(layers))

    tracker = ModuleTracker()

    def on_model(*_: object) -> None:
        seen.has_graph = torch.is_grad_enabled()

    def after_model(*_: object) -> None:
        seen.has_graph = False

    # A layer recomputes if one of its children runs within the backward pass.
    # A hook on the layer itself would miss it: transformers 5 checkpoints inside that call.
    def on_child(index: int, *_: object) -> None:
        if tracker.is_bw:
            seen.recomputed.add(index)
        elif seen.has_graph and not torch.is_grad_enabled():
            seen.reentrant = True  # only that kind runs its first pass without a graph

    def on_linear(module: object, inputs: object, output: torch.Tensor) -> None:
        # A 4-bit layer multiplies in its own dtype, then casts back to its input's.
        computed = dtype_name(getattr(module, "compute_dtype", None) or output.dtype)
        if torch.is_autocast_enabled(output.device.type):
            seen.autocast = dtype_name(torch.get_autocast_dtype(output.device.type))
            # An 8-bit one gives its input's too, which after CUDA's layer norm is fp32.
            computed = seen.autocast if type(module).__name__ == "Linear8bitLt" else computed
        seen.compute_dtypes.add(computed)

    def on_tokens(module: object, inputs: tuple[torch.Tensor, ...]) -> None:
        seen.input_shape = tuple(inputs[0].shape) if inputs else seen.input_shape

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(on_model))
        hooks.enter_context(model.register_forward_hook(after_model))
        if embeddings := parts.embeddings:
            hooks.enter_context(embeddings.register_forward_pre_hook(on_tokens))
        for index, layer in enumerate(layers):
            # T5 keeps a layer's parts in a list, which is itself never called.
            groups = (c if isinstance(c, torch.nn.ModuleList) else [c] for c in layer.children())
            for child in chain.from_iterable(groups):
                hooks.enter_context(child.register_forward_pre_hook(partial(on_child, index)))
        for name, linear in parts.linears.items():
            # A mixture's router computes in fp32 by design.
            if not name.endswith((".gate", ".router")):
                # A fused adapter multiplies for its frozen layer, which is then never called.
                outer = model.get_submodule(name)
                called = outer if "forward" in vars(outer) else linear
                hooks.enter_context(called.register_forward_hook(on_linear))
        yield seen


@torch.no_grad()
def packed_rows_leak(trainer: Trainer, batch: Inputs) -> bool | None:
    """Change the first of the rows that are packed together, and see whether the rest changes."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    layers = architecture_of(trainer.model).layers
    if positions is None or positions.dim() != 2 or not layers:
        return None
    if len(starts := (positions[0] == 0).nonzero().flatten().tolist()) < 2:
        return None
    changed = batch["input_ids"].clone()
    changed[0, : starts[1]] = (changed[0, : starts[1]] - 1).abs()
    states: list[torch.Tensor] = []

    def keep(module: object, inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        states.append(hidden[0, starts[1] :].float())

    with layers[-1].register_forward_hook(keep):
        for ids in (batch["input_ids"], changed):
            with rng_state_kept(trainer.args.device):  # so that dropout is the same in both
                inputs = internals.on_its_device(trainer, {**batch, "input_ids": ids})
                trainer.compute_loss(trainer.model, inputs)
    # Not exactly: a mixture's experts multiply in batches that depend on every token.
    return bool((states[0] - states[-1]).abs().max() > 0.01 * states[0].abs().max())


def stored_bytes(model: torch.nn.Module) -> dict[str, int]:
    """The frozen weights' bytes, by storage type."""
    totals: Counter[str] = Counter()
    for parameter in model.parameters():
        if not parameter.requires_grad:
            kind = getattr(parameter, "quant_type", None) or dtype_name(parameter.dtype)
            totals[kind] += parameter.numel() * parameter.element_size()
    return dict(totals.most_common())
