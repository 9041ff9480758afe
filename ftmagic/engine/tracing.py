"""What one layer holds in a step, from a pass over tensors that have shapes and no values.

The pass is over a prime number of tokens. Whether a tensor's size divides by it, or by its square,
then tells how that tensor grows, so that one pass serves every micro-batch.
"""

import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ftmagic.engine.fastpath.lora import fusable_layers, fused_forward
from ftmagic.engine.fastpath.norms import fuse_norms
from ftmagic.host import internals
from ftmagic.models.architecture import Architecture, architecture_of
from ftmagic.records.costs import LayerCost, Technique, Terms

_TOKENS = 251
_DispatchMode: Any = internals.dispatch_mode_class()

Sizes = tuple[int, int, int]


def trace_layer(
    empty: PreTrainedModel, dtype: torch.dtype, techniques: Collection[Technique]
) -> LayerCost | None:
    """`empty` has no weights, and is used up. None where shapes depend on values."""
    with suppress(Exception):
        parts = architecture_of(empty)
        layer = parts.layers[0]
        # Where the embeddings are trained, they and all that is added to them stay in fp32.
        stream = torch.float32 if parts.base is empty else dtype
        arguments, options = _what_a_layer_is_given(parts, layer, stream)
        if "fused_norms" in techniques:  # a CPU has no such kernel, but layer norm keeps as much
            fuse_norms(layer, torch.nn.functional.layer_norm)
        with internals.fake_tensors():
            _give_values(layer, dtype, torch.empty)
            for each in fusable_layers(layer) if "fused_lora" in techniques else ():
                each.forward = partial(fused_forward, each)
            kept, peaks = _step(layer.train(), arguments, options, dtype)
        return LayerCost(kept=_terms(kept), peaks=list(map(_terms, peaks)))
    return None


class _Reached(Exception):
    pass


def _what_a_layer_is_given(
    parts: Architecture, layer: torch.nn.Module, dtype: torch.dtype
) -> tuple[Any, Any]:
    def reach(module: object, arguments: object, options: object) -> None:
        raise _Reached(arguments, options)

    layers = {module for each in parts.layers for module in each.modules()}
    for module in (each for each in parts.base.modules() if each not in layers):
        _give_values(
            module,
            dtype,
            lambda shape, dtype: torch.zeros((), dtype=dtype).expand(shape),
            deep=False,
        )
    states = torch.zeros(1, _TOKENS, parts.text_config.hidden_size, dtype=dtype)
    # Without it, transformers 4 takes the row for a packed one, and gives the layer a mask.
    unpadded = torch.ones(1, _TOKENS, dtype=torch.long)
    try:
        with layer.register_forward_pre_hook(reach, with_kwargs=True), torch.no_grad():
            parts.base.base_model(inputs_embeds=states, attention_mask=unpadded, use_cache=False)
    except _Reached as reached:
        return reached.args[0], reached.args[1]
    raise LookupError


def _give_values(
    top: torch.nn.Module, dtype: torch.dtype, make: Callable[..., torch.Tensor], deep: bool = True
) -> None:
    for module in top.modules() if deep else [top]:
        for name, old in list(module.named_parameters(recurse=False)):
            values = make(old.shape, dtype=torch.float32 if old.requires_grad else dtype)
            setattr(module, name, torch.nn.Parameter(values, old.requires_grad))


def _step(
    layer: torch.nn.Module, arguments: Any, options: Any, dtype: torch.dtype
) -> tuple[Sizes, list[Sizes]]:
    first = torch.empty(arguments[0].shape, dtype=arguments[0].dtype, requires_grad=True)
    with _LiveBytes() as counter:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            result = layer(first.clone(), *arguments[1:], **options)
        # The result is the next layer's to keep.
        loss = (result[0] if isinstance(result, tuple) else result).sum()
        del result
        kept = counter.live
        upstream = torch.empty_like(first)  # what the sum's gradient would take, were it whole
        loss.backward()
        del upstream
    moments = counter.moments
    outdone = {a for a in moments for b in moments if a != b and all(map(int.__le__, a, b))}
    return kept, sorted(moments - outdone)


def _terms(sizes: Sizes) -> Terms:
    return Terms(fixed=sizes[0], per_token=sizes[1], per_pair=sizes[2])


class _LiveBytes(_DispatchMode):
    """Bytes that are alive, by the power of the number of tokens that they grow with."""

    def __init__(self) -> None:
        super().__init__()
        self._live = [0, 0, 0]
        self.moments: set[Sizes] = set()

    @property
    def live(self) -> Sizes:
        return self._live[0], self._live[1], self._live[2]

    def __torch_dispatch__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not internals.returns_an_alias(function) and "view" not in function.__name__:
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, torch.Tensor) and (size := tensor.untyped_storage().nbytes()):
                    power = sum(size % _TOKENS**power == 0 for power in (1, 2))
                    self._add(power, size // _TOKENS**power)
                    weakref.finalize(
                        tensor.untyped_storage(), self._add, power, -(size // _TOKENS**power)
                    )
            self.moments.add(self.live)
        return result

    def _add(self, power: int, size: int) -> None:
        self._live[power] += size
