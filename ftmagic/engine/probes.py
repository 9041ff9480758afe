"""Hooks that watch a model while it runs. They read; they change nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker
from transformers import PreTrainedModel, Trainer

from ftmagic.engine.fastpath.packing import Inputs
from ftmagic.engine.rng import rng_state_kept
from ftmagic.host import internals
from ftmagic.models.architecture import architecture_of
from ftmagic.models.device import dtype_name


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
